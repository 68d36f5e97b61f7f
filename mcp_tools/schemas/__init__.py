"""Python types and forms as JSON Schema, reading arguments by it, and encoding results."""
