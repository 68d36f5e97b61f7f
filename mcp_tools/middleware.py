"""What a project needs for MCP_TOOLS["CALL_MIDDLEWARE"]."""

from typing import TypeVar

from mcp_tools.calls.invocation import Call

__all__ = ["Call", "run_in_site"]

T = TypeVar("T")


def run_in_site(call_next: T) -> T:
    """Listing this asks for tools to run inside MIDDLEWARE, even if all of that is Django's own."""
    return call_next
