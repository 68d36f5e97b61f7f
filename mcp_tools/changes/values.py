"""A field's value in its exact form, and in the form that may be shown."""

import base64
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Any

from django.db.models import BinaryField

from mcp_tools.secrets.arguments import Redaction, SecretMap
from mcp_tools.secrets.masking import MASK, mask_text
from mcp_tools.secrets.policy import is_secret_field
from mcp_tools.text import MAX_TEXT, bounded, storable

MAX_NAME = 200
MIN_SECRET = 8  # A shorter one would be found in other text by chance.

Scrub = Callable[[str], str]

_NO_SCHEMA = SecretMap({"type": "object"})
_SIMPLE_TEXT = re.compile(r"[^{\[]{0,200}")  # As most are. It has no JSON to look through.


def exact(value: Any) -> Any:
    """JSON data that the field's to_python() reads back, with nothing masked or cut."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, Enum):
        return exact(value.value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, dict):
        return {str(key): exact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [exact(item) for item in value]
    if hasattr(value, "isempty") and hasattr(value, "upper_inc"):  # One of PostgreSQL's ranges.
        ends = {end: str(v) for end in ("lower", "upper") if (v := getattr(value, end)) is not None}
        bounds = "(["[value.lower_inc] + ")]"[value.upper_inc]
        return json.dumps({"empty": True} if value.isempty else {**ends, "bounds": bounds})
    return str(value)


def is_same(one: Any, other: Any) -> bool:
    """Unlike ==, it tells true from 1 in JSON, and NaN is itself."""
    if isinstance(one, str | bytes | memoryview):
        return bool(one == other)
    return repr(exact(one)) == repr(exact(other))


class Masking:
    """Makes exact values safe to show. `scrub` takes a call's secret arguments out of a text.

    With `declared_only`, nothing is masked for merely looking like a secret.
    """

    def __init__(self, scrub: Scrub | None = None, *, declared_only: bool = False) -> None:
        self._scrub, self._declared_only = scrub, declared_only
        self._is_secret: dict[Any, bool] = {}
        self._known: set[str] = set()
        self._lengths: dict[str, set[int]] = {}  # Those of the known secrets, by how they begin.

    def is_secret(self, field: Any) -> bool:
        """The value of a relation to many is the other side's key."""
        if field not in self._is_secret:
            is_to_many = field is not None and (field.many_to_many or field.one_to_many)
            holder = field.related_model._meta.pk if is_to_many else field
            self._is_secret[field] = holder is not None and is_secret_field(holder)
        return self._is_secret[field]

    def hides(self, field: Any, value: Any) -> bool:
        """That a password is unset is no secret."""
        return self.is_secret(field) and value is not None and value != ""

    def learn(self, field: Any, value: Any) -> None:
        """A secret field's value is masked in other fields too, such as the admin's own log."""
        text = exact(value) if self.is_secret(field) else None
        if isinstance(text, str) and len(text) >= MIN_SECRET:
            self._known.add(text := text[:MAX_TEXT])
            self._lengths.setdefault(text[:MIN_SECRET], set()).add(len(text))

    def value(self, field: Any, value: Any) -> Any:
        """`field` is None if it has left the code."""
        if self.hides(field, value):
            return MASK
        if isinstance(field, BinaryField) and isinstance(value, str):
            with suppress(ValueError):
                return f"[{len(base64.b64decode(value, validate=True)):,} bytes]"
        if not self._declared_only:
            if isinstance(value, str) and _SIMPLE_TEXT.fullmatch(value):
                value = mask_text(value)
            elif isinstance(value, str | dict | list):
                value = Redaction({"value": value}, _NO_SCHEMA).arguments["value"]
        return bounded(self._scrubbed(value))

    def name(self, text: str) -> str:
        shown = str(self.value(None, text))
        return storable(shown, MAX_NAME, length=len(text) if len(shown) == MAX_TEXT else 0)

    def _scrubbed(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._scrubbed(key): self._scrubbed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._scrubbed(item) for item in value]
        if isinstance(value, str):
            return self._without_known(self._scrub(value) if self._scrub else value)
        # A shorter number matches by chance.
        if self._scrub and type(value) in (int, float) and abs(value) > 999:
            return MASK if self._scrub(str(value)) == MASK else value
        return value

    def _without_known(self, text: str) -> str:
        kept, done, length = [], 0, 0
        for start in range(len(text) if self._known else 0):
            if length + start - done > MAX_TEXT:  # The rest will be cut.
                break
            for size in self._lengths.get(text[start : start + MIN_SECRET], ()):
                if text[start : start + size] in self._known:
                    if start >= done:
                        kept += [text[done:start], MASK]
                        length += start - done + len(MASK)
                    done = max(done, start + size)
        return "".join([*kept, text[done:]])
