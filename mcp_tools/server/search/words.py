"""Names, descriptions and queries as words, and what English words say about a wanted tool."""

import re
import unicodedata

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


def words_in(text: str) -> list[str]:
    """Letters and digits alone, so that none of them can be part of FTS5's query syntax."""
    text = _HUMP.sub(" ", unicodedata.normalize("NFKC", text))
    return re.findall(r"[^\W_]+", _UNSPACED.sub(r" \g<0> ", text).lower())


def verbs_for(word: str) -> list[str]:
    """The verbs in tools' names that a word may stand for."""
    return [
        verb for verbs, said in _SAYINGS.items() if word in said.split() for verb in verbs.split()
    ]
