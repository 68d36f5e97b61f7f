"""The names that clients and tokens are shown by."""

import unicodedata

# Unicode's classes for the characters that reorder the text which follows them.
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
# Unicode counts these as letters or symbols, but they are drawn as nothing.
_FILLERS = (
    "\N{HANGUL CHOSEONG FILLER}\N{HANGUL JUNGSEONG FILLER}\N{HANGUL FILLER}"
    "\N{HALFWIDTH HANGUL FILLER}\N{BRAILLE PATTERN BLANK}\N{MUSICAL SYMBOL NULL NOTEHEAD}"
)
_UNSEEN = {"Cc", "Cf", "Mn", "Me", "Zs", "Zl", "Zp"}


def is_unfit(character: str) -> bool:
    """Joiners and direction marks are fit: emoji and many languages need them."""
    return (
        unicodedata.category(character) in {"Cc", "Cs", "Zl", "Zp"}
        or unicodedata.bidirectional(character) in _REORDERING
    )


def visible(name: str) -> str:
    """The name without the space around it, or "" if a reader would see nothing of it."""
    is_blank = all(each in _FILLERS or unicodedata.category(each) in _UNSEEN for each in name)
    return "" if is_blank else name.strip()
