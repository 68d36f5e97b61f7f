"""The search listing: four tools through which a model finds, reads about and calls the rest.

call_read_tool and call_write_tool lead to the run of the tool that they name, so nothing can apply
to that tool when it is called by name and not when it is called through them.
"""

from collections import defaultdict
from functools import cache, partial
from itertools import islice
from typing import Annotated, Any

from pydantic import Field

from mcp_tools.builtin.compact import compact, in_full, shortened
from mcp_tools.builtin.index import FILLERS, VERBS, index_of, text_of, words_in
from mcp_tools.calls.access import BuiltIn, Gate, Refused
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.pipeline import ToolRun, find_run
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.functions import Function, FunctionWithOwnPass
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Hint
from mcp_tools.exceptions import ToolError
from mcp_tools.models.audit import Outcome
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import quoted
from mcp_tools.protocol.numbers import decode
from mcp_tools.protocol.revisions import LATEST, REVISIONS
from mcp_tools.schemas.errors import refuse, unknown_argument
from mcp_tools.schemas.results import error_result
from mcp_tools.sources.relations import caller_of

MAX_QUERY, MAX_RESULTS = 500, 25
MAX_SUMMARY = 300
MAX_OUTLINE = 1_600  # Characters. Some clients cut a description at 2,048.


def search_tools(
    ctx: Context,
    query: Annotated[str, Field(max_length=MAX_QUERY)],
    limit: Annotated[int, Field(ge=1, le=MAX_RESULTS)] = 5,
) -> JSON:
    """
    Args:
        query: One action and the kind of thing that it acts on, such as "list orders".
        limit: The most tools to return.
    """
    gate = _gate_of(ctx)
    ranked = index_of(_searchable(gate.caller)).rank(query)
    # The gate is asked about no more tools than it has to be, as each may cost a query.
    found = islice(filter(partial(_may_find, gate), ranked), limit)
    return {
        "tools": [
            {
                "name": entry.tool.name,
                "description": _noted(shortened(text_of(entry), MAX_SUMMARY), gate, entry),
                "read_only": entry.read_only,
            }
            for entry in found
        ]
    }


def describe_tool(ctx: Context, name: str, argument: str | None = None) -> JSON:
    """
    Args:
        name: The tool's name.
        argument: Give only this argument, with its whole schema and all of its choices.
    """
    caller = (gate := _gate_of(ctx)).caller
    entry = caller.catalog.find(caller.registry, name)
    if not (entry and _may_find(gate, entry) and entry.is_offered_on(caller.revision)):
        raise ToolError(_unknown(caller.registry, name))
    definition = entry.definition(LATEST)
    assert definition is not None
    if not argument:
        definition["description"] = _noted(definition.get("description", ""), gate, entry)
        return compact(definition, read_only=entry.read_only)
    if argument not in (names := definition["inputSchema"].get("properties", {})):
        raise refuse([unknown_argument((argument,), names)])
    return in_full(definition, argument)


def _noted(description: str, gate: Gate, entry: Entry) -> str:
    return f"{description} {gate.note_on(entry)}".strip()


def call_tool(name: str, arguments: dict[str, Any] | None = None) -> Any:
    """
    Args:
        name: The tool's name.
        arguments: The tool's own arguments.
    """
    return partial(_named_run, name, bool(arguments))


def _named_run(name: str, has_arguments: bool, through: ToolRun) -> ToolRun | JSON:
    """Refusals are results: the tool that the client called exists, and the model has to know."""
    # As they were sent, or a number would lose digits before the tool's own schema has read it.
    sent = through.arguments["arguments"] if has_arguments else {}
    arguments = decode(sent.encode()) if isinstance(sent, str) else sent
    registry = through.caller.registry
    try:
        run = find_run(through.state, name, arguments)
    except Refused:
        return error_result(_unknown(registry, name))
    try:
        run.authorize()
    except Refused as refusal:
        return _deny(run, _unknown(registry, name), refusal.reason)
    if run.tool.handler is through.tool.handler:
        return _deny(run, _unknown(registry, name), "It cannot be called through another tool.")
    if through.tool.read_only and not run.entry.read_only:
        other = registry.built_in_name("call_write_tool")
        return _deny(run, f"{name} is not read-only, so it was not run. Use {other}.")
    return run


def _deny(run: ToolRun, message: str, reason: str = "") -> JSON:
    result = error_result(message)
    run.record.finish(Outcome.DENIED, result, reason or message)
    return result


def _unknown(registry: Registry, name: str) -> str:
    """The same words for a hidden tool as for a missing one."""
    search = registry.built_in_name("search_tools")
    return f"Unknown tool: {quoted(name)}. Find those you can use with {search}."


def _gate_of(ctx: Context) -> Gate:
    return Gate(caller_of(ctx))


def _searchable(caller: Caller) -> tuple[Entry, ...]:
    unlisted = (entry for entry in caller.catalog.built_ins(caller.registry) if not entry.pinned)
    return (*caller.catalog.entries(caller.registry), *unlisted)


def _may_find(gate: Gate, entry: Entry) -> bool:
    tool, revision = entry.tool, gate.caller.revision
    if tool.handler.is_lazy:  # To know for certain would take its contract.
        is_offered = revision.is_at_least(REVISIONS[tool.min_revision])
    else:
        is_offered = entry.is_offered_on(revision)
    return (
        is_offered
        and not tool.is_unlisted
        and not tool.is_only_for_views
        and not gate.refusal(entry)
    )


def _outline(gate: Gate) -> str:
    """The words in the tools' names. If not all fit, shared and short ones come first."""
    named_by: dict[str, list[Entry]] = defaultdict(list)
    for entry in _searchable(gate.caller):
        for word in set(words_in(entry.tool.name)) - FILLERS - VERBS:
            named_by[word].append(entry)
    may_find, room = cache(partial(_may_find, gate)), MAX_OUTLINE
    shown: list[str] = []
    for word in sorted(named_by, key=lambda word: (len(named_by[word]) < 2, len(word), word)):
        if any(map(may_find, named_by[word])):
            room -= len(word) + 1
            if room < 0:
                break
            shown.append(word)
    words = " ".join(sorted(shown) + ["(and more)"] * (room < 0))
    return words and f"Their names have these words: {words}"


_declare = partial(BuiltIn, exists_on=lambda registry: registry.listing == "search")
_call = Function(call_tool)

TOOLS = [
    _declare(
        handler=FunctionWithOwnPass(search_tools),
        name="search_tools",
        title="Search for tools",
        description="Find this site's tools, most of which are not listed. Gives the best matches "
        "first. Then get a tool's arguments from {describe_tool}, and run it with "
        "{call_read_tool} or {call_write_tool}.",
        annotations=Hint.READ_ONLY | ~Hint.OPEN_WORLD,
        note_for=_outline,
    ),
    _declare(
        handler=FunctionWithOwnPass(describe_tool),
        name="describe_tool",
        title="Describe a tool",
        description="Get the description and arguments of a tool that {search_tools} found.",
        annotations=Hint.READ_ONLY | ~Hint.OPEN_WORLD,
    ),
    _declare(
        handler=_call,
        name="call_read_tool",
        title="Call a read-only tool",
        description="Run a tool that {search_tools} marks as read_only.",
        annotations=Hint.READ_ONLY,
        is_relay=True,
    ),
    _declare(
        handler=_call,
        name="call_write_tool",
        title="Call a tool that may write",
        description="Run a tool that may change something. For the others, use {call_read_tool}.",
        annotations=~Hint.READ_ONLY | Hint.DESTRUCTIVE,
        is_relay=True,
    ),
]
