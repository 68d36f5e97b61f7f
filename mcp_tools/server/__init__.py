"""The MCP methods, and the life of one request. It knows nothing of any transport."""
