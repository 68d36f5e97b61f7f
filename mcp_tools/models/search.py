"""Searching text as people expect, with the same results on every database."""

import json
import re
import unicodedata
from itertools import takewhile
from typing import Any

from django.db.models import BooleanField, Case, F, Q, When
from django.db.models.expressions import RawSQL
from django.db.models.functions import Collate
from django.db.models.lookups import IContains

# A quote that opens inside a word, as in O'Brien, is part of the word.
_TERM = re.compile(r"""["“„]([^"“”]+)["”“]|'([^']+)'(?!\S)|(\S+)""")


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
    letters = unicodedata.normalize("NFKD", text).casefold()
    plain = re.sub("[\u0300-\u036f]", "", letters)
    return re.sub(r"\d+", r"<\g<0>>", plain)


def contains(field: str, term: str) -> Q:
    """As icontains, which SQLite, and PostgreSQL in some locales, apply only to ASCII."""
    if term.isascii():
        return Q((f"{field}__icontains", term))
    return _matches(field, [_cases(character) for character in term])


def any_contains(columns: list[str], term: str, connection: Any) -> Q:
    """As contains() for any of these columns, which are never null, of a very long table."""
    tests: list[Any] = [contains(column, term) for column in columns]
    if connection.vendor != "postgresql":
        return Q(*tests, _connector=Q.OR)
    if term.isascii():  # Folding by a language's rules is slow, and "C" folds only ASCII.
        tests = [IContains(Collate(F(column), "C"), term) for column in columns]
    sifted = When(_may_contain(columns, term, connection), then=Q(*tests, _connector=Q.OR))
    return Q(Case(sifted, default=False, output_field=BooleanField()))


def json_contains(field: str, term: str) -> Q:
    """As contains(), for a JSONField, in which a character may be stored as its escape."""
    if term.isascii():
        return contains(field, _escaped(term))
    cases = [_cases(character) for character in term]
    return _matches(field, [forms | set(map(_escaped, forms)) for forms in cases])


def _may_contain(columns: list[str], term: str, connection: Any) -> RawSQL:
    """Rules out most rows on PostgreSQL, at a fraction of the cost of testing each column."""
    names = list(map(connection.ops.quote_name, columns))
    has_room = " OR ".join(f"OCTET_LENGTH({name}) >= {len(term)}" for name in names)
    joined = f'UPPER(({" || ".join(names)}) COLLATE "C")'
    if term.isascii():
        return RawSQL(f"({has_room}) AND STRPOS({joined}, %s) > 0", [term.upper()], BooleanField())
    plain = "".join(takewhile(str.isascii, term))
    starts = (plain.upper() + letter for letter in _cases(term[len(plain)]))
    patterns = [f"%{connection.ops.prep_for_like_query(start)}%" for start in starts]
    return RawSQL(f"({has_room}) AND {joined} LIKE ANY(%s)", [patterns], BooleanField())


def _cases(character: str) -> set[str]:
    return {character, character.lower(), character.upper()}


def _escaped(text: str) -> str:
    return json.dumps(text)[1:-1]


def _matches(field: str, characters: list[set[str]]) -> Q:
    choices = ("|".join(map(re.escape, sorted(forms))) for forms in characters)
    return Q((f"{field}__regex", "".join(f"(?:{choice})" for choice in choices)))
