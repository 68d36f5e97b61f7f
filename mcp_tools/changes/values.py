"""A row's values and its name, made safe to store."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from functools import cache
from typing import Any, NamedTuple

from django.db.models import CharField, Model, TextField

from mcp_tools.changes.tables import Values
from mcp_tools.database import watcher
from mcp_tools.secrets.arguments import Redaction, SecretMap
from mcp_tools.secrets.masking import MASK, mask_text
from mcp_tools.text import MAX_TEXT, bounded, storable

MAX_NAME = 200

_NO_SCHEMA = SecretMap({"type": "object"})
_SIMPLE_TEXT = re.compile(r"[^{\[]{0,200}")  # As most names are. It has no JSON to look through.


class Cell(NamedTuple):
    plain: Any
    fingerprint: int  # Of the whole value, since two that are masked or cut may look the same.
    size: int


class Masking:
    """`scrub` takes a call's own secrets out of a text, wherever the tool has put them."""

    def __init__(self, scrub: Callable[[str], str] | None) -> None:
        self._scrub = scrub

    def cell(self, field: Any, value: Any) -> Cell:
        if isinstance(value, memoryview):
            value = bytes(value)
        plain = MASK if _hides(field, value) else self.plain(value)
        return Cell(plain, hash(repr(value)), len(str(plain)))

    def plain(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float):
            return bounded(self._scrubbed(value))
        if isinstance(value, bytes):
            return f"[{len(value):,} bytes]"
        if isinstance(value, str) and _SIMPLE_TEXT.fullmatch(value):
            return storable(self._scrubbed(mask_text(value)))
        masked = Redaction({"value": exact(value)}, _NO_SCHEMA).arguments["value"]
        return bounded(self._scrubbed(masked))

    def name(self, model: Any, values: Values, database: str) -> str:
        """What __str__() says, if it needs no query. Or else the row's first text."""
        safe, texts = {}, []
        for field in model._meta.concrete_fields:
            if field.attname in values:
                value = values[field.attname]
                safe[field.attname] = value = MASK if _hides(field, value) else value
                if value and _is_text(field) and value != MASK:
                    texts.append(value)
        name = texts[0] if texts else ""
        if model.__str__ is not Model.__str__:
            with suppress(Exception), watcher.only(_refuse):
                name = str(model.from_db(database, list(safe), list(safe.values())))
        return self._short(name)

    def unique_texts(self, model: Any, values: Values) -> list[str]:
        """Such as a product's SKU."""
        texts = (values.get(field.attname) for field in _unique_text_fields(model))
        return [self._short(text) for text in texts if text]

    def _short(self, value: Any) -> str:
        text = str(self.plain(value))
        was_cut = len(text) == MAX_TEXT
        return storable(text, MAX_NAME, length=len(str(value)) if was_cut else 0)

    def _scrubbed(self, value: Any) -> Any:
        if self._scrub is None:
            return value
        if isinstance(value, dict):
            return {self._scrubbed(key): self._scrubbed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._scrubbed(item) for item in value]
        if type(value) in (int, float) and abs(value) > 999:  # A shorter one matches by chance.
            return MASK if self._scrub(str(value)) == MASK else value
        return self._scrub(value) if isinstance(value, str) else value


def exact(value: Any) -> Any:
    """A field's value as JSON data, with nothing masked or cut."""
    if isinstance(value, dict):
        return {str(key): exact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [exact(item) for item in value]
    return value if value is None or type(value) in (str, int, float, bool) else str(value)


def _hides(field: Any, value: Any) -> bool:
    """That a password is unset, or when a token was last used, is no secret."""
    return _is_secret(field) and not (value in (None, "") or isinstance(value, bool | date))


@cache
def _is_secret(field: Any) -> bool:
    # An encrypted field gives its value in clear, and the log is not encrypted.
    if any("crypt" in f"{kind.__module__}.{kind.__name__}".lower() for kind in type(field).__mro__):
        return True
    if field.is_relation:
        return _is_secret(field.target_field)
    return bool(Redaction({field.name: "value"}, _NO_SCHEMA).arguments[field.name] == MASK)


def _is_text(field: Any) -> bool:
    return isinstance(field, CharField | TextField)


@cache
def _unique_text_fields(model: Any) -> list[Any]:
    fields = model._meta.concrete_fields
    return [field for field in fields if field.unique and _is_text(field) and not _is_secret(field)]


def _refuse(*statement: Any) -> None:
    raise RuntimeError("Recording runs none of the project's queries, which might fail or write.")
