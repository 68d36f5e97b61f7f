"""A django-ninja API as tools."""

from importlib.util import find_spec

if find_spec("ninja") is None:
    raise ImportError(
        "mcp_tools.ninja needs django-ninja. Install django-mcp-tools with its extra: [ninja]."
    )

from mcp_tools.ninja.api import register_ninja

__all__ = ["register_ninja"]
