"""Ranking a registry's tools for a query, with SQLite's full-text search. It builds no contract."""

import sqlite3
import threading
import weakref
from functools import lru_cache
from itertools import pairwise, takewhile

from django.utils.translation import get_language

from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Entry
from mcp_tools.server.search.words import (
    FILLERS,
    PREPOSITIONS,
    READING_VERB,
    verbs_for,
    words_in,
)

_CREATE = "CREATE VIRTUAL TABLE tools USING fts5(name, headline, body, tokenize='porter unicode61')"
_INSERT = "INSERT INTO tools (rowid, name, headline, body) VALUES (?, ?, ?, ?)"
_SELECT = "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 3, 3, 1), rowid"


class Index:
    """It holds every tool, whoever may use it. The caller of rank() must ask the gate."""

    def __init__(self, entries: tuple[Entry, ...]) -> None:
        self._entries = entries
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._lock = threading.Lock()
        weakref.finalize(self, self._database.close)
        with self._database:
            self._database.execute(_CREATE)
            rows = ((number, *_columns(entry)) for number, entry in enumerate(entries))
            self._database.executemany(_INSERT, rows)

    def rank(self, query: str) -> list[Entry]:
        """The tools that match any word of the query, best first."""
        if not (words := words_in(query)):
            return []
        with self._lock:
            rows = self._database.execute(_SELECT, [_expression(words)]).fetchall()
        ranked = [self._entries[number] for (number,) in rows]
        return sorted(ranked, key=lambda entry: entry.tool.name != query.strip())


def index_for(caller: Caller) -> Index:
    return _index(tuple(caller.catalog.entries(caller.registry)), get_language())


@lru_cache(maxsize=32)
def _index(entries: tuple[Entry, ...], language: str | None) -> Index:
    """Entries are replaced when staff change a setting, so an index is never out of date."""
    return Index(entries)


def text_of(entry: Entry) -> str:
    description = entry.tool.description or entry.tool.handler.summary
    return f"{description}\n\n{entry.overrides['guidance']}".replace("\r\n", "\n").strip()


def _columns(entry: Entry) -> list[str]:
    headline, _, body = text_of(entry).partition("\n\n")
    texts = (
        entry.tool.name,
        f"{entry.overrides['title']} {entry.tool.title or ''} {headline}",
        body,
    )
    return [" ".join(words_in(text)) for text in texts]


def _expression(words: list[str]) -> str:
    """An FTS5 query. Each term adds to the score of a tool that has it, as often as it is there."""
    subject = list(takewhile(lambda word: word not in PREPOSITIONS, words))
    verbs = [verb for word in subject for verb in verbs_for(word)]
    telling = [word for word in words if word not in FILLERS] or words
    # Django writes a model's name as one word, so "order line" also looks for "orderline".
    terms = dict.fromkeys([*telling, *map("".join, pairwise(words)), *verbs])
    things = dict.fromkeys(word for word in subject if word in telling and not verbs_for(word))
    wanted = _any_of([*terms, *things])
    # With no verb, a list is the best guess, but only among the tools that the words find.
    return wanted if verbs else f"({wanted}) AND ({_any_of([READING_VERB, *terms])})"


def _any_of(terms: list[str]) -> str:
    return " OR ".join(f'"{term}"' for term in terms)
