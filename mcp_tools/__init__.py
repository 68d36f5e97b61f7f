"""Open a Django site to AI agents over the Model Context Protocol."""

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.questions import Answer
from mcp_tools.declarations.registry import Registry, registry
from mcp_tools.declarations.tools import Hint
from mcp_tools.exceptions import ToolError

tool = registry.tool
resource = registry.resource
prompt = registry.prompt

__all__ = [
    "Answer",
    "Context",
    "Hint",
    "Registry",
    "ToolError",
    "prompt",
    "registry",
    "resource",
    "tool",
]
