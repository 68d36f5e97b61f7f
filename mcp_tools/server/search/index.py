"""Ranking a registry's tools for a query, with SQLite's full-text search. It builds no contract."""

import re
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

# BM25 marks a long row down, so a tool's details must not be in the same row as its name.
_SCHEMA = """
    CREATE VIRTUAL TABLE heads USING fts5(name, headline, tokenize = 'porter unicode61');
    CREATE VIRTUAL TABLE details USING fts5(text, tokenize = 'porter unicode61');
"""
# bm25() is negative, and lower for a better match.
_RANK = """
    SELECT number FROM (
        SELECT rowid AS number, bm25(heads) AS score FROM heads WHERE heads MATCH :terms
        UNION ALL
        SELECT rowid, bm25(details) / 2 FROM details WHERE details MATCH :terms
    )
    GROUP BY number
    ORDER BY
        sum(score) * CASE
            WHEN number IN (SELECT rowid FROM heads WHERE name MATCH :verbs) THEN 1.5 ELSE 1
        END,
        number
"""
# Its "list" is from the name of a URL, and is not what the tool does.
_WRITE_TO_LIST = re.compile(r"^((?:post|put|patch|delete)_.+)_list$")


class Index:
    """It holds every tool, whoever may use it. The caller of rank() must ask the gate."""

    def __init__(self, entries: tuple[Entry, ...]) -> None:
        self._entries = entries
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._lock = threading.Lock()
        weakref.finalize(self, self._database.close)
        self._database.executescript(_SCHEMA)
        with self._database:
            for number, entry in enumerate(entries):
                self._add(number, entry)

    def rank(self, query: str) -> list[Entry]:
        """The tools that match any word of the query, best first."""
        if not (words := words_in(query)):
            return []
        with self._lock:
            rows = self._database.execute(_RANK, _parameters(words)).fetchall()
        ranked = [self._entries[number] for (number,) in rows]
        return sorted(ranked, key=lambda entry: entry.tool.name != query.strip())

    def _add(self, number: int, entry: Entry) -> None:
        first_sentence, *rest = re.split(r"\.\s|\n\n", text_of(entry))
        headline = f"{entry.overrides['title']} {entry.tool.title or ''} {first_sentence}"
        name = _WRITE_TO_LIST.sub(r"\1", entry.tool.name)
        self._database.execute(
            "INSERT INTO heads (rowid, name, headline) VALUES (?, ?, ?)",
            (number, _spaced(name), _spaced(headline)),
        )
        if rest:
            self._database.execute(
                "INSERT INTO details (rowid, text) VALUES (?, ?)", (number, _spaced(" ".join(rest)))
            )


def index_for(caller: Caller) -> Index:
    return _index(tuple(caller.catalog.entries(caller.registry)), get_language())


@lru_cache(maxsize=32)
def _index(entries: tuple[Entry, ...], language: str | None) -> Index:
    """Entries are replaced when staff change a setting, so an index is never out of date."""
    return Index(entries)


def text_of(entry: Entry) -> str:
    description = entry.tool.description or entry.tool.handler.summary
    return f"{description}\n\n{entry.overrides['guidance']}".replace("\r\n", "\n").strip()


def _spaced(text: str) -> str:
    return " ".join(words_in(text))


def _parameters(words: list[str]) -> dict[str, str]:
    """The terms find and score tools. The verbs favour those that do what is asked."""
    subject = list(takewhile(lambda word: word not in PREPOSITIONS, words))
    verbs = next(filter(None, map(verbs_for, subject)), [])
    telling = [word for word in words if word not in FILLERS] or words
    # Django writes a model's name as one word, so "order line" also looks for "orderline".
    terms = dict.fromkeys([*telling, *map("".join, pairwise(words))])
    # Given twice, they count double.
    things = dict.fromkeys(word for word in subject if word in telling and not verbs_for(word))
    if all(map(verbs_for, telling)):
        things = dict.fromkeys(verbs)
    return {
        "terms": _any_of([*terms, *things]),
        # A name that begins as the query does has the site's own verb. With none, guess a list.
        "verbs": f'^"{telling[0]}" OR {_any_of(verbs or [READING_VERB])}',
    }


def _any_of(terms: list[str]) -> str:
    return " OR ".join(f'"{term}"' for term in terms)
