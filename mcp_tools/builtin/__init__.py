"""The tools that the package itself offers. To add one, declare it, and name it in _declared().

Each has a switch like any tool, and gives no right that its caller lacks without it. Under
the search listing they are pinned.
"""

from dataclasses import replace
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from mcp_tools.declarations.registry import Registry, built_in_sources
from mcp_tools.declarations.tools import Tool

if TYPE_CHECKING:
    from mcp_tools.calls.access import BuiltIn


@cache
def _declared() -> "list[BuiltIn]":
    # Not at start-up, as they import the server.
    from mcp_tools.builtin import batch, history, query, search, stored, uploads

    modules = [search, stored, query, batch, history, uploads]
    return [tool for module in modules for tool in module.TOOLS]


def _tools_of(registry: Registry) -> list[Tool]:
    return _beside(registry, tuple(registry.tools.values()), registry.listing)


@lru_cache(maxsize=32)
def _beside(registry: Registry, own: tuple[Tool, ...], listing: str) -> list[Tool]:
    """Kept, as it looks at each of the project's tools, and one listing asks several times."""
    names = tuple(registry.built_in_name(tool.name) for tool in _declared())
    has_site_tools = any(tool.handler.is_from_site for tool in own)
    named = _named(names, listing == "search", has_site_tools)
    pairs = zip(_declared(), named, strict=True)
    return [tool for declared, tool in pairs if declared.exists_on(registry)]


@cache
def _named(names: tuple[str, ...], pinned: bool, has_site_tools: bool) -> list[Tool]:
    """A description writes another built-in tool as {its_name}, which may have taken a prefix."""
    given = {tool.name: name for tool, name in zip(_declared(), names, strict=True)}
    return [
        replace(
            tool,
            name=name,
            description=str(tool.description).format_map(given),
            pinned=pinned,
            enabled=tool.enabled and (has_site_tools or not tool.needs_site_tools),
        )
        for tool, name in zip(_declared(), names, strict=True)
    ]


built_in_sources.append(_tools_of)
