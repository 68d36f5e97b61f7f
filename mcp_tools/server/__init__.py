"""Answers MCP requests for a known caller. Every way in ends up here, and none of it is HTTP."""
