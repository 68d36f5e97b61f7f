"""Ranking a registry's tools for a query, by their words, with SQLite's full-text search."""

import re
import sqlite3
import threading
import unicodedata
import weakref
from functools import lru_cache
from itertools import pairwise, takewhile

from django.utils.translation import get_language

from mcp_tools.calls.catalog import Entry

# Each verb that tools' names commonly have, and what people say for it.
_SAYINGS = {
    "list": "all browse count enumerate fetch filter find list look lookup many query search show "
    "what which who",
    "retrieve get view": "detail details display fetch get inspect look lookup read retrieve show "
    "view",
    "create add post": "add create define insert make new register write",
    "update change patch put": "adjust alter change disable edit enable modify move patch "
    "rename replace set update",
    "destroy delete": "delete destroy drop erase purge remove revoke",
}
VERBS = frozenset(["bulk", "partial", *" ".join(_SAYINGS).split()])
READING_VERB = "list"

# What comes after one of these only narrows down what came before it: "the lamps in a room".
PREPOSITIONS = frozenset(
    ["at", "between", "by", "for", "from", "in", "into", "of", "on", "to", "under", "with"]
)
FILLERS = PREPOSITIONS | frozenset(
    [
        "a",
        "an",
        "and",
        "another",
        "any",
        "are",
        "be",
        "can",
        "do",
        "does",
        "have",
        "how",
        "i",
        "is",
        "it",
        "its",
        "many",
        "me",
        "my",
        "one",
        "or",
        "our",
        "please",
        "s",
        "some",
        "that",
        "the",
        "there",
        "these",
        "this",
        "those",
        "up",
        "us",
        "we",
        "what",
        "which",
        "who",
    ]
)

_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
# Chinese and Japanese have no spaces, so each character is taken as a word.
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")
# Korean joins endings and nouns to a word, so it is indexed by syllables and sought by their pairs.
_HANGUL = re.compile(r"[\uac00-\ud7a3]+")
_OBJECT_ENDINGS = ("을", "를")  # Before one of these, a single syllable may be the whole noun.


def words_in(text: str) -> list[str]:
    """Letters and digits alone, so that none of them can be part of FTS5's query syntax."""
    text = _HUMP.sub(" ", unicodedata.normalize("NFKC", text))
    return re.findall(r"[^\W_]+", _UNSPACED.sub(r" \g<0> ", text).lower())


def verbs_for(word: str) -> list[str]:
    """The verbs in tools' names that a word may stand for."""
    return [
        verb for verbs, said in _SAYINGS.items() if word in said.split() for verb in verbs.split()
    ]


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


def index_of(entries: tuple[Entry, ...]) -> Index:
    return _index(entries, get_language())


@lru_cache(maxsize=32)
def _index(entries: tuple[Entry, ...], language: str | None) -> Index:
    """Entries are replaced when staff change a setting, so an index is never out of date."""
    return Index(entries)


def text_of(entry: Entry) -> str:
    description = entry.tool.description or entry.tool.handler.summary
    return f"{description}\n\n{entry.overrides['guidance']}".replace("\r\n", "\n").strip()


def _spaced(text: str) -> str:
    return _HANGUL.sub(lambda word: f" {' '.join(word[0])} ", " ".join(words_in(text)))


def _phrases(term: str) -> list[str]:
    """What the index has for a term."""
    if not _HANGUL.search(term):
        return [term]
    parts = _spaced(term).split()
    phrases = [" ".join(pair) for pair in pairwise(parts)]
    is_short = len(parts) == 1 or (len(parts) == 2 and term.endswith(_OBJECT_ENDINGS))
    latin = [part for part in parts if not _HANGUL.match(part)]
    return [*phrases, *latin, *(parts[:1] if is_short else ())]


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
    return " OR ".join(f'"{phrase}"' for term in terms for phrase in _phrases(term))
