"""Other people's text and data, made safe to store and to show."""

import json
import re
import unicodedata
from functools import partial
from typing import Any

MAX_TEXT = 2_000
MAX_TOTAL = 20_000
MAX_DEPTH = 20

# Python counts these as printable, yet they draw nothing: fillers, variation selectors and others.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U0001d159\U000e0100-\U000e01ef]"
)


def visible(text: str) -> str:
    """One line, with JSON's escape for each character that is unseen or that moves others."""
    if not text.isprintable():
        text = "".join(each if each.isprintable() else _escape(each) for each in text)
    return _BLANK.sub(lambda match: _escape(match[0]), text)


def json_lines(value: Any, *, sort_keys: bool = False) -> list[str]:
    """Indented JSON, each line visible(). A list's item, such as a batch's row, is one line."""
    dumps = partial(json.dumps, ensure_ascii=False, sort_keys=sort_keys)
    if not (value and isinstance(value, dict | list)):
        return [visible(dumps(value))]
    if isinstance(value, list):
        ends, items = "[]", [[visible(dumps(item))] for item in value]
    else:
        ends, items = "{}", []
        for key in sorted(value) if sort_keys else value:
            first, *rest = json_lines(value[key], sort_keys=sort_keys)
            items.append([f"{visible(dumps(key))}: {first}", *rest])
    for lines in items[:-1]:
        lines[-1] += ","
    return [ends[0], *(f"  {line}" for lines in items for line in lines), ends[1]]


def _escape(character: str) -> str:
    return json.dumps(character)[1:-1]


def storable(text: str, limit: int = MAX_TEXT, *, length: int = 0) -> str:
    """`length` is that of the whole, if `text` is only its start."""
    if (length := length or len(text)) > limit:
        mark = f"… [cut: {length:,} characters]"
        text = text[: limit - len(mark)] + mark
    return text.replace("\0", "␀").encode(errors="replace").decode()


def bounded(value: Any) -> Any:
    """JSON data that any database can store, with a mark wherever something was left out."""
    return _Budget().visit(value, 0)


class _Budget:
    left = MAX_TOTAL

    def visit(self, value: Any, depth: int) -> Any:
        if not isinstance(value, dict | list):
            # MySQL has no room for such numbers, and JSON none for an infinity.
            if isinstance(value, int | float) and not -(2**63) <= value < 2**63:
                value = str(value)
            value = storable(value) if isinstance(value, str) else value
            self.left -= len(str(value)) + 4
            return value
        if depth >= MAX_DEPTH:
            return "[cut: nested too deeply]"
        kept: dict[str, Any] = {}
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if self.left <= 0:
                kept["…"] = f"[cut: {len(value) - len(kept):,} more]"
                break
            name = self.visit(str(key), depth)
            kept[name] = self.visit(item, depth + 1)
        return kept if isinstance(value, dict) else list(kept.values())


# Unicode's classes for the characters that reorder the text which follows them.
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
# Unicode counts these as letters or symbols, but they are drawn as nothing.
_FILLERS = (
    "\N{HANGUL CHOSEONG FILLER}\N{HANGUL JUNGSEONG FILLER}\N{HANGUL FILLER}"
    "\N{HALFWIDTH HANGUL FILLER}\N{BRAILLE PATTERN BLANK}\N{MUSICAL SYMBOL NULL NOTEHEAD}"
)
_UNSEEN = {"Cc", "Cf", "Mn", "Me", "Zs", "Zl", "Zp"}


def is_unfit_for_name(character: str) -> bool:
    """Joiners and direction marks are fit: emoji and many languages need them."""
    return (
        unicodedata.category(character) in {"Cc", "Cs", "Zl", "Zp"}
        or unicodedata.bidirectional(character) in _REORDERING
    )


def readable_name(name: str) -> str:
    """The name without the space around it, or "" if a reader would see nothing of it."""
    is_blank = all(each in _FILLERS or unicodedata.category(each) in _UNSEEN for each in name)
    return "" if is_blank else name.strip()


def visible_json(value: Any) -> str:
    """Text keeps its quotes, so that "1" differs from 1, and its line breaks are escapes."""
    return "\n".join(json_lines(value))


def visible_items(values: dict[str, Any]) -> list[tuple[str, str]]:
    return [(visible(name), visible_json(value)) for name, value in values.items()]


def visible_data(value: Any) -> Any:
    """JSON data for a page that lays it out itself. Text keeps its line breaks."""
    if isinstance(value, dict):
        return {visible(key): visible_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(visible_data, value))
    return "\n".join(map(visible, value.split("\n"))) if isinstance(value, str) else value
