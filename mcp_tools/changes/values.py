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
from mcp_tools.secrets.policy import is_a_switch, is_secret_field
from mcp_tools.text import MAX_DEPTH, MAX_TEXT, bounded, storable

MAX_NAME = 200

Scrub = Callable[[str], str]

_SEARCHED = MAX_TEXT * 2  # Enough to find a secret that begins in what is shown.
_LEAD_IN = 100  # Characters that are shown before the first that differs.
_FEW = 10  # Items, which are kept together, as one may be the name that makes another secret.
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

    def learn_setting(self, value: Any) -> None:
        """As learn(), for the value of a setting whose key says that it is secret."""
        if isinstance(value, str) and not is_a_switch(value):
            self._known.add(value[:MAX_TEXT])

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

    def pair(self, field: Any, old: Any, new: Any) -> tuple[Any, Any]:
        """As value() for each, but a long value loses what is the same before what differs."""
        if not (self.is_secret(field) or isinstance(field, BinaryField)):
            old, new = self._differing(old, new, 0)
        return self.value(field, old), self.value(field, new)

    def _differing(self, old: Any, new: Any, depth: int) -> tuple[Any, Any]:
        if type(old) is not type(new) or depth > MAX_DEPTH or size_of(old) < MAX_TEXT // 2:
            return old, new
        if isinstance(old, str):
            return self._excerpts(old, new)
        if isinstance(old, list):
            same = shared_start([*map(repr, old)], [*map(repr, new)]) if len(old) > _FEW else 0
            mark = [f"[cut: {same:,} the same]"] if same else []
            old, new = [*mark, *old[same:]], [*mark, *new[same:]]
            keys: Any = range(min(len(old), len(new)))
        elif isinstance(old, dict):
            old, new = dict(old), dict(new)
            keys = [key for key in old if key in new]
            if len(keys) > _FEW and (equal := {k for k in keys if is_same(old[k], new[k])}):
                keys = [key for key in keys if key not in equal]
                note = {"…": f"[cut: {len(equal):,} the same]"}
                old, new = (
                    {k: v for k, v in d.items() if k not in equal} | note for d in (old, new)
                )
        else:
            return old, new
        for key in keys:
            if size_of(old[key]) > MAX_NAME and is_same(old[key], new[key]):
                old[key] = new[key] = "[cut: the same]"
            else:
                old[key], new[key] = self._differing(old[key], new[key], depth + 1)
        return old, new

    def _excerpts(self, old: str, new: str) -> tuple[str, str]:
        """The whole is masked first, since what marks a secret may be in the part that is cut."""
        if max(len(old), len(new)) <= MAX_TEXT or shared_start(old, new) < MAX_TEXT // 2:
            return old, new
        texts = [self._known.mask(text) for text in (old, new)]
        if not self._declared_only:
            found = KnownSecrets()
            for secret in (*secrets_in(old), *secrets_in(new)):
                found.add(secret)
            texts = [found.mask(mask_text(text)) for text in texts]
        if texts[0] == texts[1] or MASK in (self.value(None, old), self.value(None, new)):
            return old, new
        start = max(0, shared_start(*texts) - MAX_TEXT)  # No secret argument is longer.
        near = [self._scrubbed(text[start : start + _SEARCHED]) for text in texts]
        skipped = max(0, shared_start(*near) - _LEAD_IN)
        mark = f"… [cut: {start + skipped:,} characters, the same] "
        one, other = (
            mark + part[skipped:][: MAX_TEXT // 2] + _rest(len(text) - start - skipped)
            for part, text in zip(near, texts, strict=True)
        )
        return one, other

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


def shared_start(one: Any, other: Any) -> int:
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _rest(length: int) -> str:
    more = length - MAX_TEXT // 2
    return f"… [cut: {more:,} more characters]" if more > 0 else ""
