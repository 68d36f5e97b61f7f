"""What the tools that the server itself offers have in common."""

from mcp_tools.calls.catalog import Entry
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Tool
from mcp_tools.models.tool_settings import INHERITED


def name_in(registry: Registry, name: str) -> str:
    """A project's own tool keeps its name, and ours takes a prefix."""
    while name in registry.tools:
        name = f"mcp_{name}"
    return name


def entry_for(registry_key: str, tool: Tool) -> Entry:
    """Staff have no switches for these."""
    return Entry(registry_key, tool, INHERITED, is_built_in=True)
