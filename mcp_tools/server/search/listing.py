"""What tools/list gives where the other tools are searched for."""

from django.utils.translation import get_language
from pydantic_core import to_json

from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Entry
from mcp_tools.server import call_tools
from mcp_tools.server.own_tools import entry_for
from mcp_tools.server.search.finding import Finder
from mcp_tools.server.search.tools import tools_for


def listed_tools(caller: Caller) -> list[bytes]:
    registry, revision, gate = caller.registry, caller.revision, Gate(caller)
    search, *others = (
        entry_for(registry.key, tool).definition(revision) or {} for tool in tools_for(registry)
    )
    if outline := Finder(caller).outline():
        search["description"] += f"\n\nTheir names have these words: {outline}"
    entries = caller.catalog.entries(registry)
    listed = [entry for entry in entries if _is_listed(entry) and not gate.refusal(entry)]
    if any(entry.is_deferrable and not gate.refusal(entry) for entry in entries):
        listed += call_tools.entries(registry)
    definitions = (entry.encoded(revision, get_language()) for entry in listed)
    return [*map(to_json, (search, *others)), *filter(None, definitions)]


def _is_listed(entry: Entry) -> bool:
    # A client sends the headers that mirror a tool's arguments only if it has seen the tool listed.
    return entry.pinned or (not entry.tool.handler.is_lazy and bool(entry.tool.mirrors))
