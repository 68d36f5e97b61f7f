"""register_pages(), and the tools that it declares."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.registry import registry as default_registry
from mcp_tools.declarations.tools import Tool, ToolOptions
from mcp_tools.exceptions import DeclarationError
from mcp_tools.pages.rules import Selection, selections
from mcp_tools.sources.bulk import Bulk


def register_pages(
    include: Iterable[str],
    *,
    writes: bool = False,
    exclude: Iterable[str] = (),
    options: Mapping[str, Mapping[str, Any]] | None = None,
    registry: Registry = default_registry,
) -> None:
    """Declare open_page and submit_form, for the pages whose URL names match `include`.

    `include` and `exclude` take patterns such as "shop:*". Those of `options` are for tools' names.
    """
    if find_spec("html_to_markdown") is None:
        raise DeclarationError(
            "register_pages() needs html-to-markdown. "
            "Install django-mcp-tools with its extra: [pages]."
        )
    patterns = [include] if isinstance(include, str) else list(include)
    if not all(isinstance(each, str) and "/" not in each for each in patterns):
        raise DeclarationError("register_pages() takes URL names, such as 'shop:*', and not paths.")
    bulk = Bulk(writes, exclude, options, ToolOptions.__annotations__.keys() - {"name"})
    if registry not in selections:
        registry.add_source(partial(_tools, registry))
    selections.setdefault(registry, []).append(Selection(patterns, bulk))


def _tools(registry: Registry) -> Iterator[Tool]:
    from mcp_tools.pages.handlers import Pages  # Not at start-up, as it imports the server.

    return Pages(registry).tools()
