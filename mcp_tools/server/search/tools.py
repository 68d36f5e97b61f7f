"""The four tools of the search listing."""

from functools import cache
from typing import Annotated, Any, NamedTuple, cast

from pydantic import Field

from mcp_tools.calls.state import CallState
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Function
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Hint, Tool
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import quoted
from mcp_tools.protocol.revisions import LATEST
from mcp_tools.schemas.errors import refuse, unknown_argument
from mcp_tools.server.own_tools import name_in
from mcp_tools.server.search.compact import compact, in_full, shortened
from mcp_tools.server.search.finding import Finder
from mcp_tools.server.search.index import text_of

MAX_QUERY, MAX_RESULTS = 500, 25
MAX_SUMMARY = 300


class SearchTools(NamedTuple):
    search: Tool
    describe: Tool
    read: Tool
    write: Tool

    def unknown(self, name: str) -> str:
        """The same words for a hidden tool as for a missing one."""
        return f"Unknown tool: {quoted(name)}. Find those you can use with {self.search.name}."


def tools_for(registry: Registry) -> SearchTools:
    names = ("search_tools", "describe_tool", "call_read_tool", "call_write_tool")
    return _declare(*(name_in(registry, name) for name in names))


@cache
def _declare(search: str, describe: str, read: str, write: str) -> SearchTools:
    looks = Hint.READ_ONLY | ~Hint.OPEN_WORLD
    return SearchTools(
        Tool(
            handler=Function(_search),
            name=search,
            title="Search for tools",
            description="Find this site's tools, most of which are not listed. Gives the best "
            f"matches first. Then get a tool's arguments from {describe}, and run it with {read} "
            f"or {write}.",
            annotations=looks,
        ),
        Tool(
            handler=Function(_describe),
            name=describe,
            title="Describe a tool",
            description=f"Get the description and arguments of a tool that {search} found.",
            annotations=looks,
        ),
        Tool(
            handler=Function(_call),
            name=read,
            title="Call a read-only tool",
            description=f"Run a tool that {search} marks as read_only.",
            annotations=Hint.READ_ONLY,
        ),
        Tool(
            handler=Function(_call),
            name=write,
            title="Call a tool that may write",
            description=f"Run a tool that may change something. For the others, use {read}.",
            annotations=~Hint.READ_ONLY | Hint.DESTRUCTIVE,
        ),
    )


def _search(
    ctx: Context,
    query: Annotated[str, Field(max_length=MAX_QUERY)],
    limit: Annotated[int, Field(ge=1, le=MAX_RESULTS)] = 5,
) -> JSON:
    """
    Args:
        query: One action and the kind of thing that it acts on, such as "list orders".
        limit: The most tools to return.
    """
    found = _finder(ctx).search(query, limit)
    return {
        "tools": [
            {
                "name": entry.tool.name,
                "description": shortened(text_of(entry), MAX_SUMMARY),
                "read_only": entry.read_only,
            }
            for entry in found
        ]
    }


def _describe(ctx: Context, name: str, argument: str | None = None) -> JSON:
    """
    Args:
        name: The tool's name.
        argument: Give only this argument, with its whole schema and all of its choices.
    """
    if (entry := _finder(ctx).named(name)) is None:
        raise ToolError(tools_for(_state(ctx).caller.registry).unknown(name))
    definition = entry.definition(LATEST)
    assert definition is not None
    if not argument:
        return compact(definition, read_only=entry.read_only)
    if argument not in (names := definition["inputSchema"].get("properties", {})):
        raise refuse([unknown_argument((argument,), names)])
    return in_full(definition, argument)


def _call(name: str, arguments: dict[str, Any] | None = None) -> None:
    """
    Args:
        name: The tool's name.
        arguments: The tool's own arguments.
    """
    raise AssertionError("Only the signature is used: the tool that is named runs in its place.")


def _state(ctx: Context) -> CallState:
    return cast(CallState, ctx._link)


def _finder(ctx: Context) -> Finder:
    return Finder(_state(ctx).caller)
