"""MCP's Streamable HTTP transport, shared by the Django view and MCPRouter."""
