"""Arguments as a query string.

Filters skip a value that they cannot read, and so match every row. Each value is therefore checked
here, and is either written in its parameter's style or refused.
"""

import math
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from django.utils.dateparse import parse_date, parse_datetime
from rest_framework.fields import BooleanField

from mcp_tools.protocol import JSON
from mcp_tools.protocol.numbers import with_digits
from mcp_tools.protocol.schemas import branches, choices_of, types_of
from mcp_tools.schemas.errors import Misfit
from mcp_tools.schemas.json_schema import VERBATIM, raw_validator
from mcp_tools.schemas.results import json_text

BLANK = "An empty value would be ignored. Send a value, or leave the argument out."
SINGLE = "It takes one value, not a list. Make a call for each."

_DELIMITERS = {"form": ",", "pipeDelimited": "|", "spaceDelimited": " "}
_FORMATS: dict[str, tuple[Callable[[str], Any], str]] = {
    "date": (parse_date, "a date, as YYYY-MM-DD"),
    "date-time": (parse_datetime, "a date and time, as YYYY-MM-DDTHH:MM:SS"),
    "uuid": (uuid.UUID, "a UUID"),
}

Pairs = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class Parameter:
    name: str
    in_url: bool
    schema: JSON
    required: bool = False
    style: str | None = None
    explode: bool | None = None
    # A "guess" was not declared, so its schema is no reason to refuse a value.
    origin: Literal["view", "filter", "paging", "guess"] = "view"
    is_validated: bool = False  # Whether what reads it refuses a wrong value by itself.
    skips_blank: bool = False

    def pairs(self, value: Any) -> Pairs:
        """The keys and texts that stand for the value in a query. Raises Misfit."""
        if value == [] or (self.skips_blank and is_blank(value)):
            raise Misfit(BLANK)
        if isinstance(value, dict) and (self.style or self.explode is not None):
            return self._object(value)
        if "array" in self._types and (isinstance(value, list) or self._types == {"array"}):
            return self._array(value)
        if isinstance(value, list):
            if len(value) > 1:
                raise Misfit(SINGLE)
            return self.pairs(_item(value[0]))
        return iter([(self.name, self._text(value))])

    def _array(self, value: Any) -> Pairs:
        items = [_item(each) for each in (value if isinstance(value, list) else [value])]
        explodes = self.style in (None, "form") if self.explode is None else self.explode
        if explodes or self.style == "deepObject":
            yield from ((self.name, self._items._text(item)) for item in items)
            return
        if isinstance(value, str):  # Already joined, as it would be over REST.
            items = [_item(each) for each in value.split(self._delimiter)]
        yield self.name, self._joined([self._items._text(item) for item in items])

    def _object(self, value: JSON) -> Pairs:
        if not value:
            raise Misfit(BLANK)
        self._validate(value)
        if self.style == "deepObject":
            yield from _nested(self.name, value)
        elif self.explode is False:
            texts = [query_text(_item(each)) for pair in value.items() for each in pair]
            yield self.name, self._joined(texts)
        else:
            for key, item in value.items():
                yield from _nested(key, item)

    def _joined(self, texts: list[str]) -> str:
        if any(self._delimiter in text for text in texts):
            raise Misfit(f"An item cannot contain {self._delimiter!r}, which separates the items.")
        return self._delimiter.join(texts)

    def _text(self, value: Any) -> str:
        if self.origin == "guess":
            return query_text(value)
        if isinstance(value, dict | list):
            # A view's own parameter may hold JSON as text, which some clients decode.
            if self.origin != "view" or self._types != {"string"}:
                self._validate(value)
            return query_text(value)
        text = query_text(value)
        if self.is_validated:
            return text
        if self._types == {"boolean"} and not choices_of(self.schema):
            return text if text == "null" and self.origin == "view" else _boolean(text)
        if text != "null":  # Which may ask a filter for the rows that have no value.
            self._check(text)
        return text

    def _check(self, text: str) -> None:
        if choices := choices_of(self.schema):
            if text not in map(query_text, choices):
                raise Misfit(f"Input should be one of: {', '.join(map(query_text, choices))}.")
            return
        problems = [self._problems(reading) for reading in _readings(text)]
        if all(problems):
            raise Misfit(problems[0 if self._types == {"string"} else -1][0])
        if self.schema.get("format") in _FORMATS and VERBATIM not in self.schema:
            parse, words = _FORMATS[self.schema["format"]]
            with suppress(ValueError):
                if parse(text):
                    return
            raise Misfit(f"Input should be {words}.")

    def _validate(self, value: Any) -> None:
        if problems := self._problems(value):
            raise Misfit(problems[0])

    def _problems(self, value: Any) -> list[str]:
        return [problem.removeprefix("arguments: ") for problem in self._validator(value)]

    @cached_property
    def _validator(self) -> Callable[[Any], list[str]]:
        return raw_validator(self.schema)

    @cached_property
    def _types(self) -> frozenset[str]:
        return frozenset().union(*map(types_of, branches(self.schema, self.schema))) - {"null"}

    @cached_property
    def _items(self) -> "Parameter":
        options = branches(self.schema, self.schema)
        schema: JSON = next((each["items"] for each in options if "items" in each), {})
        schema = {**schema, "$defs": self.schema.get("$defs", {})}
        return Parameter(
            self.name, False, schema, origin=self.origin, is_validated=self.is_validated
        )

    @property
    def _delimiter(self) -> str:
        return _DELIMITERS.get(self.style or "form", ",")


def query_text(value: Any) -> str:
    """A JSON value as a URL or a form carries it."""
    value = with_digits(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json_text(value)


def is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _item(value: Any) -> Any:
    if value is None or value in ([], {}) or is_blank(value):
        raise Misfit("An empty item would be ignored. Give it a value, or leave it out.")
    return value


def _nested(key: str, value: Any) -> Pairs:
    if isinstance(_item(value), dict):
        for name, item in value.items():
            yield from _nested(f"{key}[{name}]", item)
    else:
        for item in value if isinstance(value, list) else [value]:
            yield key, query_text(_item(item))


def _boolean(text: str) -> str:
    if text.strip().lower() in BooleanField.TRUE_VALUES:
        return "true"
    if text.strip().lower() in BooleanField.FALSE_VALUES:
        return "false"
    raise Misfit("Input should be true or false.")


def _readings(text: str) -> Iterator[Any]:
    """The values that a view could take the text for."""
    yield text
    if text in ("true", "false"):
        yield text == "true"
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            yield number
    with suppress(ValueError):
        yield int(text)
