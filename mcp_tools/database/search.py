"""Searching text as people expect, with the same results on every database."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from django.db import connections
from django.db.models import F, Lookup, Q, QuerySet
from django.db.models.functions import Collate
from django.db.models.lookups import IContains

MAX_DISTINCT = 20_000
MAX_TERMS = 50

# A quote that opens inside a word, as in O'Brien, is part of the word.
_TERM = re.compile(r"""["“„]([^"“”]+)["”“]|'([^']+)'(?!\S)|(\S+)""")
_ACCENT = re.compile("[\u0300-\u036f]")
# Unicode does not split these into a plain character and an accent.
_PLAIN = str.maketrans("đðħıłø‘’ʼ‐–—", "ddhilo'''---") | {ord("æ"): "ae", ord("œ"): "oe"}  # noqa: RUF001
_NUMBER = re.compile(r"\d+")


def search_terms(text: str) -> list[str]:
    """The words and quoted phrases in what someone typed."""
    matches = _TERM.findall(unicodedata.normalize("NFC", text).replace("\0", "␀"))
    terms = (double or single or word.strip('"“”„') for double, single, word in matches)
    return [term for term in terms if term.strip()]


def mentions(text: str, search: str) -> bool:
    """Whether `text`, which is not in a database, has every term of `search`."""
    folded = unicodedata.normalize("NFC", text).casefold()
    return all(term.casefold() in folded for term in search_terms(search))


def search_form(text: str) -> str:
    """Without case or accents, and with each number marked off, so that A-1 is not in A-10."""
    letters = unicodedata.normalize("NFKD", text).casefold().translate(_PLAIN)
    return _NUMBER.sub(lambda number: f"<{number[0]}>", _ACCENT.sub("", letters))


def contains(field: str, term: str) -> Q:
    """As icontains, which SQLite, and PostgreSQL in some locales, apply only to ASCII."""
    if term.isascii():
        return Q((f"{field}__icontains", term))
    return Q((f"{field}__regex", _pattern(map(_cases, term))))


def json_contains(field: str, term: str) -> Q:
    """As contains(), for a JSONField, in which a character may be stored as its escape."""
    if term.isascii():
        return contains(field, _escaped(term))
    characters = (forms | set(map(_escaped, forms)) for forms in map(_cases, term))
    return Q((f"{field}__regex", _pattern(characters)))


def among(field: str, keys: Collection[int]) -> Q:
    """As `__in`, for thousands of keys. SQLite would not take so many parameters."""
    listed = ",".join(f"{key:d}" for key in sorted(keys))
    return Q(_Among(F(field), listed)) if keys else Q(pk__in=[])


class _Among(Lookup):
    prepare_rhs = False

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        return f"{column} IN ({self.rhs})", params

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        """In a subquery, or the planner would take as long over each key as the search does."""
        column, params = self.process_lhs(compiler, connection)
        return f"{column} = ANY((SELECT %s::bigint[])::bigint[])", [*params, f"{{{self.rhs}}}"]


class LongTable:
    """As contains(), but faster on PostgreSQL.

    Each of `indexed` is the first column of an index. It is never null, and its values repeat
    from row to row, so a term is looked for among those values and not in every row.
    """

    def __init__(self, rows: QuerySet[Any], indexed: list[str]) -> None:
        self._table, self._indexed = rows.model._meta.db_table, indexed
        self._connection = connections[rows.db]

    def contains(self, column: str, term: str) -> Q:
        if self._connection.vendor != "postgresql":
            return contains(column, term)
        if column in self._values:
            pattern = re.compile(_pattern(map(_cases, term)))
            return Q((f"{column}__in", list(filter(pattern.search, self._values[column]))))
        if term.isascii():  # Folding by a language's rules is slow, and "C" folds only ASCII.
            return Q(IContains(Collate(column, "C"), term))
        return contains(column, term)

    @cached_property
    def _values(self) -> dict[str, list[str]]:
        """Those of each column that has few enough."""
        values = {column: self._distinct(column) for column in self._indexed}
        return {column: each for column, each in values.items() if len(each) < MAX_DISTINCT}

    def _distinct(self, column: str) -> list[str]:
        """DISTINCT would read the whole index. This jumps from each entry to the next greater."""
        table, name = map(self._connection.ops.quote_name, (self._table, column))
        select, first = f"SELECT {name} FROM {table}", f"ORDER BY {name} LIMIT 1"
        with self._connection.cursor() as cursor:
            cursor.execute(
                f"WITH RECURSIVE seen AS (({select} {first}) UNION ALL SELECT later.* FROM seen, "
                f"LATERAL ({select} WHERE {name} > seen.{name} {first}) AS later) "
                f"SELECT * FROM seen LIMIT {MAX_DISTINCT}"
            )
            return [value for (value,) in cursor.fetchall()]


def _cases(character: str) -> set[str]:
    return {character, character.lower(), character.upper()}


def _escaped(text: str) -> str:
    return json.dumps(text)[1:-1]


def _pattern(characters: Iterable[set[str]]) -> str:
    """Matches any one of the forms of each character in turn."""
    choices = ("|".join(map(re.escape, sorted(forms))) for forms in characters)
    return "".join(f"(?:{choice})" for choice in choices)
