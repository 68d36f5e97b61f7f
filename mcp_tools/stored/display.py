"""A stored call as a person reads it. An agent wrote much of it, so nothing in it may hide."""

import json
import re
from typing import Any

from mcp_tools.models import StoredCall
from mcp_tools.models.stored import Status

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


def visible_json(value: Any) -> str:
    """Text keeps its quotes, so that "1" differs from 1, and its line breaks are escapes."""
    lines = json.dumps(value, indent=2, ensure_ascii=False).split("\n")
    return "\n".join(map(visible, lines))


def visible_items(values: dict[str, Any]) -> list[tuple[str, str]]:
    return [(visible(name), visible_json(value)) for name, value in values.items()]


def visible_data(value: Any) -> Any:
    """JSON data for a page that lays it out itself. Text keeps its line breaks."""
    if isinstance(value, dict):
        return {visible(key): visible_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(visible_data, value))
    return "\n".join(map(visible, value.split("\n"))) if isinstance(value, str) else value


def has_error_result(call: StoredCall) -> bool:
    return call.status == Status.FINISHED and bool(json.loads(call.result).get("isError"))


def _escape(character: str) -> str:
    return json.dumps(character)[1:-1]
