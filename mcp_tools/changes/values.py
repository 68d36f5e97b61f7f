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
from mcp_tools.secrets.masking import MASK, KnownSecrets, mask_text, secrets_in
from mcp_tools.secrets.policy import is_secret_field
from mcp_tools.text import MAX_TEXT, bounded, storable

MAX_NAME = 200

Scrub = Callable[[str], str]

_SEARCHED = MAX_TEXT * 2  # Enough to find a secret that begins in what is shown.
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


def size_of(value: Any) -> int:
    return len(value if isinstance(value, str | bytes | memoryview) else str(value))


class Masking:
    """Makes exact values safe to show. `scrub` takes a call's secret arguments out of a text.

    With `declared_only`, nothing is masked for merely looking like a secret.
    """

    def __init__(self, scrub: Scrub | None = None, *, declared_only: bool = False) -> None:
        self._scrub, self._declared_only = scrub, declared_only
        self._is_secret: dict[Any, bool] = {}
        self._known = KnownSecrets()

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
        if self.is_secret(field) and isinstance(text := exact(value), str):
            self._known.add(text[:MAX_TEXT])

    def learn_from_old(self, value: Any) -> None:
        """No agent chose what was there before, so what looks like a credential in it is one."""
        if self._declared_only:
            for secret in secrets_in(value[:_SEARCHED] if isinstance(value, str) else value):
                self._known.add(secret)

    def value(self, field: Any, value: Any) -> Any:
        """`field` is None if it has left the code."""
        if self.hides(field, value):
            return MASK
        if isinstance(field, BinaryField) and isinstance(value, str):
            with suppress(ValueError):
                return f"[{len(base64.b64decode(value, validate=True)):,} bytes]"
        if isinstance(value, str) and len(value) > _SEARCHED:
            return storable(str(self.value(None, value[:_SEARCHED])), length=len(value))
        if not self._declared_only:
            if isinstance(value, str) and _SIMPLE_TEXT.fullmatch(value):
                value = mask_text(value)
            elif isinstance(value, str | dict | list):
                value = Redaction({"value": value}, _NO_SCHEMA).arguments["value"]
        return bounded(self._scrubbed(value))

    def name(self, text: str, *, is_for_display: bool = True) -> str:
        """Until it is known who will see it, what only looks like a secret stays."""
        shown = str(self.value(None, text)) if is_for_display else self._scrubbed(text)
        return storable(shown, MAX_NAME, length=len(text) if len(text) > MAX_TEXT else 0)

    def _scrubbed(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._scrubbed(key): self._scrubbed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._scrubbed(item) for item in value]
        if isinstance(value, str):
            text = self._scrub(value) if self._scrub else value
            shown = self._known.mask(start := text[:_SEARCHED])
            return shown if start == text else storable(shown, length=len(text))
        # A shorter number matches by chance.
        if self._scrub and type(value) in (int, float) and abs(value) > 999:
            return MASK if self._scrub(str(value)) == MASK else value
        return value
