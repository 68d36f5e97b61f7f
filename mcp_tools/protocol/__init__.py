"""MCP's messages and what differs by revision. No Django and no I/O."""

from typing import Any

JSON = dict[str, Any]
