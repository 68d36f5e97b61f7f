"""What one caller can find. Whatever the search listing tells of a tool comes through here."""

from collections import defaultdict
from functools import cache
from itertools import islice

from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Entry
from mcp_tools.protocol.revisions import REVISIONS
from mcp_tools.server.search.index import FILLERS, VERBS, index_for, words_in

MAX_OUTLINE = 1_600  # Characters. Some clients cut a description at 2,048.


class Finder:
    """It asks the gate about no more tools than it has to, as each may cost a query."""

    def __init__(self, caller: Caller) -> None:
        self._caller, self._gate = caller, Gate(caller)

    def search(self, query: str, limit: int) -> list[Entry]:
        ranked = index_for(self._caller).rank(query)
        return list(islice(filter(self._may_find, ranked), limit))

    def named(self, name: str) -> Entry | None:
        caller = self._caller
        if (tool := caller.registry.tools.get(name)) is None:
            return None
        entry = caller.catalog.entry(caller.registry, tool)
        return entry if self._may_find(entry) and entry.is_offered_on(caller.revision) else None

    def outline(self) -> str:
        """The words in the tools' names. If not all fit, shared and short ones come first."""
        named_by: dict[str, list[Entry]] = defaultdict(list)
        for entry in self._caller.catalog.entries(self._caller.registry):
            for word in set(words_in(entry.tool.name)) - FILLERS - VERBS:
                named_by[word].append(entry)
        may_find, room = cache(self._may_find), MAX_OUTLINE
        shown: list[str] = []
        for word in sorted(named_by, key=lambda word: (len(named_by[word]) < 2, len(word), word)):
            if any(map(may_find, named_by[word])):
                room -= len(word) + 1
                if room < 0:
                    return " ".join([*sorted(shown), "(and more)"])
                shown.append(word)
        return " ".join(sorted(shown))

    def _may_find(self, entry: Entry) -> bool:
        tool, revision = entry.tool, self._caller.revision
        if tool.handler.is_lazy:  # To know for certain would take its contract.
            is_offered = revision.is_at_least(REVISIONS[tool.min_revision])
        else:
            is_offered = entry.is_offered_on(revision)
        return is_offered and not self._gate.refusal(entry)
