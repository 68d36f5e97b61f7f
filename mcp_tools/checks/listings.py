"""Checks for a list of tools that would take up too much of a model's context."""

from contextlib import suppress
from typing import Any

from django.core.checks import CheckMessage, Warning

from mcp_tools.declarations.advice import estimate_tokens
from mcp_tools.declarations.registry import DEFAULT_KEY, Registry
from mcp_tools.exceptions import DeclarationError
from mcp_tools.http.routes import registries

MAX_TOOLS, MAX_TOKENS = 100, 25_000


def check_listings(**kwargs: Any) -> list[CheckMessage]:
    """This runs before most commands, so it describes no tool that is not described already."""
    return [each for server in registries().values() for each in _check(server, with_lazy=False)]


def check_deployed_listings(**kwargs: Any) -> list[CheckMessage]:
    unwarned = [each for each in registries().values() if not _check(each, with_lazy=False)]
    return [each for server in unwarned for each in _check(server, with_lazy=True)]


def _check(registry: Registry, *, with_lazy: bool) -> list[CheckMessage]:
    if registry.listing == "search":
        return []
    tools = [tool for tool in registry.tools.values() if tool.enabled]
    if len(tools) > MAX_TOOLS:
        return [_warning(registry, f"has {len(tools):,} tools")]
    tokens = 0
    for tool in tools:
        if with_lazy or not tool.handler.is_lazy:
            with suppress(DeclarationError):  # Another check reports it.
                tokens += estimate_tokens(tool.definition())
        if tokens > MAX_TOKENS:
            return [_warning(registry, f"takes over {MAX_TOKENS:,} tokens")]
    return []


def _warning(registry: Registry, size: str) -> Warning:
    is_default = registry.key == DEFAULT_KEY
    fix = "Set MCP_TOOLS['LISTING'] = 'search'" if is_default else "Give it listing='search'"
    return Warning(
        f"The list of tools {size}, which many clients put into every conversation.",
        f"{fix}, so that the model looks up the tools that it needs.",
        registry,
        "mcp_tools.W016",
    )
