"""What tools/list gives where the other tools are searched for."""

from django.utils.translation import get_language
from pydantic_core import to_json

from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Entry
from mcp_tools.models.tool_settings import INHERITED
from mcp_tools.server.search.finding import Finder
from mcp_tools.server.search.tools import tools_for


def listed_tools(caller: Caller) -> list[bytes]:
    registry, revision, gate = caller.registry, caller.revision, Gate(caller)
    search, *others = (
        Entry(registry.key, tool, INHERITED).definition(revision) or {}
        for tool in tools_for(registry)
    )
    if outline := Finder(caller).outline():
        search["description"] += f"\n\nTheir names have these words: {outline}"
    pinned = [
        entry.encoded(revision, get_language())
        for entry in caller.catalog.entries(registry)
        if _is_listed(entry) and not gate.refusal(entry)
    ]
    return [*map(to_json, (search, *others)), *filter(None, pinned)]


def _is_listed(entry: Entry) -> bool:
    # A client sends the headers that mirror a tool's arguments only if it has seen the tool listed.
    return entry.pinned or (not entry.tool.handler.is_lazy and bool(entry.tool.mirrors))
