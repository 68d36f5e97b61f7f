"""Searching text as people expect, with the same results on every database."""

import json
import re
import unicodedata

from django.db.models import Q

# A quote that opens inside a word, as in O'Brien, is part of the word.
_TERM = re.compile(r"""["“„]([^"“”]+)["”“]|'([^']+)'(?!\S)|(\S+)""")


def search_terms(text: str) -> list[str]:
    """The words and quoted phrases in what someone typed."""
    matches = _TERM.findall(unicodedata.normalize("NFC", text))
    terms = (double or single or word.strip('"“”„') for double, single, word in matches)
    return [term for term in terms if term.strip()]


def mentions(text: str, search: str) -> bool:
    """Whether `text`, which is not in a database, has every term of `search`."""
    folded = unicodedata.normalize("NFC", text).casefold()
    return all(term.casefold() in folded for term in search_terms(search))


def contains(field: str, term: str) -> Q:
    """As icontains, which SQLite, and PostgreSQL in some locales, apply only to ASCII."""
    if term.isascii():
        return Q((f"{field}__icontains", term))
    return _matches(field, [_cases(character) for character in term])


def json_contains(field: str, term: str) -> Q:
    """As contains(), for a JSONField, in which a character may be stored as its escape."""
    if term.isascii():
        return contains(field, _escaped(term))
    cases = [_cases(character) for character in term]
    return _matches(field, [forms | set(map(_escaped, forms)) for forms in cases])


def _cases(character: str) -> set[str]:
    return {character, character.lower(), character.upper()}


def _escaped(text: str) -> str:
    return json.dumps(text)[1:-1]


def _matches(field: str, characters: list[set[str]]) -> Q:
    choices = ("|".join(map(re.escape, sorted(forms))) for forms in characters)
    return Q((f"{field}__regex", "".join(f"(?:{choice})" for choice in choices)))
