"""Arguments as real clients send them, brought into the shape that the schema describes.

Tidying and validation both ask closest(), so an object is tidied by the member of a union that
receives it, and no other member looks at what is below it. Throughout, `options` are the
alternatives of a field's schema.
"""

import base64
import math
import mimetypes
import re
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from enum import Enum
from typing import Any
from uuid import UUID

from django.conf import settings
from django.core.exceptions import SuspiciousFileOperation, ValidationError
from django.core.files.uploadedfile import SimpleUploadedFile
from django.forms.utils import from_current_timezone
from django.utils import timezone
from django.utils.dateparse import parse_datetime, parse_duration
from django.utils.duration import duration_iso_string
from pydantic_core import SchemaValidator, core_schema

from mcp_tools.conf import get_settings
from mcp_tools.exceptions import InvalidArguments
from mcp_tools.protocol import JSON
from mcp_tools.protocol.messages import count_values
from mcp_tools.protocol.numbers import LongNumber, decode, encode
from mcp_tools.protocol.schemas import ALL_TYPES, branches, choices_of, type_of, types_of
from mcp_tools.schemas.errors import (
    FORMS,
    MAX_COLLECTED,
    Path,
    dotted,
    refuse,
    unknown_argument,
)
from mcp_tools.schemas.json_schema import (
    ALIASES,
    CONVERTED,
    DECIMAL,
    DURATION,
    FORM,
    HOLDERS,
    ITEM_NAMES,
    KEYS,
    LOCAL_MOMENT,
    TIME_OF_DAY,
    UNBOUNDED,
    UNZONED,
    VERBATIM,
)

BLANKS = (None, "", "null")  # What clients send for an argument that they mean to leave out.

_MAX_DEPTH = 100
_MAX_READINGS = 1_000  # Of any one value.


class Misfit(Exception):
    """The value would be made into another one."""


class Tidier:
    """One pass over a call's arguments. Validation comes after it and stays exact.

    It raises InvalidArguments at once for arguments that would be costly even to refuse. To know
    that, it counts each value's `readings`: how many members of unions will validate it.
    """

    def __init__(self, schema: JSON, *, strict: bool = True, partial: bool = False) -> None:
        """With `strict`, an object takes only the keys it lists, unless it says otherwise.

        With `partial`, as in a PATCH, an object may lack the keys that it requires.
        """
        self.root, self.strict, self.partial = schema, strict, partial
        self.problems: list[str] = []
        self.size = 0  # How many values validation will read, counting each further reading.
        self._missing: list[str] = []
        self._decoded_values = self._rereadings = 0
        self._known: dict[tuple[int, ...], tuple[list[JSON], frozenset[str]]] = {}

    def tidy(self, arguments: JSON, verbatim: Collection[str] = ()) -> JSON:
        """The arguments named in `verbatim` are passed on as they are."""
        skipped = set(verbatim)
        for name in get_settings().IGNORED_ARGUMENTS:
            if field_for(name, self.root) is None:
                skipped.add(name)
        others = {key: value for key, value in arguments.items() if key not in skipped}
        return self._object(others, [self.root], (), 1) | {key: arguments[key] for key in verbatim}

    def _value(self, value: Any, schemas: list[Any], path: Path, readings: int) -> Any:
        self._count(path, readings)
        if value is None:
            return None
        options, types = self._options(schemas)
        if isinstance(value, str):
            if value == "null" and "null" in types and not _can_mean(value, options):
                return None
            if "string" not in types:
                value = self._decoded(value, types, path)
            elif len(options) == 1 and "contentSchema" in options[0]:
                return self._json_text(value, options[0]["contentSchema"], path, readings)
        if isinstance(value, dict):
            if named := [_as_object(each) for each in options if ITEM_NAMES in each]:
                return self._member(value, options + named, path, readings)
            if types - {"null"} == {"array"} and not any(CONVERTED in each for each in options):
                # A serializer would take its keys. These are pydantic's words, so that its own
                # report is dropped as a duplicate.
                self._note(self.problems, f"{dotted(path)}: Input should be a valid array")
            return self._member(value, options, path, readings)
        if isinstance(value, list):
            fitting = [option for option in options if "array" in types_of(option)]
            return self._array(value, fitting, path, readings) if fitting else value
        try:
            return _tidy_scalar(value, options, types)
        except Misfit as misfit:
            self._note(self.problems, f"{dotted(path)}: {misfit}")
            return value

    def _json_text(self, text: str, schema: Any, path: Path, readings: int) -> Any:
        """Text that its field will decode, as pydantic's Json does."""
        value = self._decoded(text, ALL_TYPES, path)
        if value is text:
            return text
        tidied = self._value(value, [schema], path, readings)
        return text if tidied == value else encode(tidied)

    def _member(self, value: JSON, options: list[JSON], path: Path, readings: int) -> JSON:
        if not (fitting := closest(value, options)):
            return value
        tidied = self._object(value, fitting, path, readings)
        # Validation chooses again, and what told the members apart may have been left out.
        if len(rivals := closest(tidied, options)) > len(fitting):
            return self._object(tidied, rivals, path, readings)
        return tidied

    def _array(self, value: list[Any], options: list[JSON], path: Path, readings: int) -> list[Any]:
        return [
            self._value(
                item,
                [_item_schema(option, index) for option in options],
                (*path, index),
                readings * len(options),
            )
            for index, item in enumerate(value)
        ]

    def _object(self, value: JSON, options: list[JSON], path: Path, readings: int) -> JSON:
        """There are several options if it fits them equally well. Validation then tries each."""
        tidied = {}
        filled: dict[Any, Path] = {}  # Where each field got its value from.
        for key, item in value.items():
            fields = [field_for(key, option) for option in options]
            schemas = [
                self._extras(option, path) if field is None else field
                for option, field in zip(options, fields, strict=True)
            ]
            if schemas[0] is False:
                self._refuse_key((*path, key), options[0])
            elif key in options[0].get(HOLDERS, ()):
                routes = options[0][HOLDERS][key]
                tidied[key] = self._holder(item, routes, options[0], (*path, key), filled)
            elif None in fields or not self._is_left_out(item, key, options, schemas):
                schemas = [schema for schema in schemas if schema is not False]
                new_key, name = self._key(key, options, path)
                tidied[new_key] = self._value(item, schemas, (*path, key), readings * len(schemas))
                self._fill(name, (*path, key), filled)
        if path and not self.partial:
            # Validation reports these, unless there are so many that it must not start.
            for name in _missing_from(tidied, options[0]):
                self._note(self._missing, f"{dotted((*path, name))}: Field required")
        return tidied

    def _key(self, key: str, objects: list[JSON], path: Path) -> tuple[str, Any]:
        """The key as it is passed on, and the field or entry that it fills."""
        if len(objects) > 1 or KEYS not in objects[0]:
            return key, name_for(key, objects[0])
        options, types = self._options([objects[0][KEYS]])
        try:
            key = _tidy_scalar(key, options, types)
        except Misfit as misfit:
            self._note(self.problems, f"{dotted((*path, key))}: {misfit}")
        return key, _key_identity(key, options, types)

    def _fill(self, name: Any, path: Path, filled: dict[Any, Path]) -> None:
        if (other := filled.setdefault(name, path)) != path:
            shared = next(i for i, step in enumerate(other) if step != path[i])
            problem = f"It is another name for {dotted(other[shared:])}. Send only one of the two."
            self._note(self.problems, f"{dotted(path)}: {problem}")

    def _holder(
        self, value: Any, routes: list[Any], owner: JSON, path: Path, filled: dict[Any, Path]
    ) -> Any:
        """A value on the way to fields that have an AliasPath. A route is a name and its steps."""
        if names := [name for name, *steps in routes if not steps]:
            self._fill(names[0], path, filled)
            return self._value(value, [owner["properties"][names[0]]], path, 1)
        self._count(path, 1)
        if isinstance(value, str):
            value = self._decoded(value, frozenset({"array", "object"}), path)
        if not isinstance(value, dict | list):
            if value not in BLANKS:
                self._note(self.problems, f"{dotted(path)}: Input should be an object or an array.")
            return value
        tidied = value.copy()
        for key in value if isinstance(value, dict) else range(len(value)):
            steps = (key, key - len(value)) if isinstance(key, int) else (key,)
            if inner := [[name, *rest] for name, step, *rest in routes if step in steps]:
                tidied[key] = self._holder(value[key], inner, owner, (*path, key), filled)
            elif self.strict:
                valid = dict.fromkeys(str(route[1]) for route in routes)
                self._refuse_key((*path, key), {"properties": valid})
        return tidied

    def _is_left_out(self, value: Any, key: str, objects: list[JSON], fields: list[Any]) -> bool:
        """Whether the value is a blank that stands for the field's default."""
        if value not in BLANKS or FORM in objects[0]:
            return False
        if any(name_for(key, each) in each.get("required", ()) for each in objects):
            return False
        options, types = self._options(fields)
        if value is not None and _can_mean(value, options):
            return False
        return value == "" or "null" not in types

    def _decoded(self, text: str, types: frozenset[str], path: Path) -> Any:
        """A value that was sent as JSON text, where it cannot have been meant as text."""
        encoded, limit = text.encode(), get_settings().MAX_VALUES
        self._decoded_values += count_values(encoded) - 1
        if self._decoded_values > limit:
            problem = f"With its JSON text, the request has over {limit:,} values (MAX_VALUES)."
            raise InvalidArguments([f"{dotted(path)}: {problem} Send less at a time."])
        with suppress(ValueError):
            value = decode(encoded)
            kinds = {type_of(value)}
            if kinds & {"integer", "number"}:
                kinds = {"integer", "number"}
            if value is not None and kinds & types:
                return value
        return text

    def _options(self, schemas: list[Any]) -> tuple[list[JSON], frozenset[str]]:
        """The alternatives of some schemas, each once, and the types that they allow."""
        key = tuple(map(id, schemas))
        if key not in self._known:
            found = {id(each): each for schema in schemas for each in branches(schema, self.root)}
            options = list(found.values())
            self._known[key] = options, frozenset().union(*map(types_of, options))
        return self._known[key]

    def _extras(self, option: JSON, path: Path) -> Any:
        """The schema for the keys that an object does not list, or False if it takes none."""
        if patterns := option.get("patternProperties"):
            is_sole = len(patterns) == 1 and not option.get("additionalProperties")
            return next(iter(patterns.values())) if is_sole else True
        is_closed = self.strict and (option.get("properties") or not path)
        return option.get("additionalProperties", not is_closed)

    def _count(self, path: Path, readings: int) -> None:
        if len(path) > _MAX_DEPTH:
            raise InvalidArguments([f"{path[0]}: Nested more than {_MAX_DEPTH} levels deep."])
        self.size += readings
        if readings == 1:
            return
        self._rereadings += readings - 1
        if readings > _MAX_READINGS or self._rereadings > 4 * get_settings().MAX_VALUES:
            problem = (
                "Too many of its nested values fit several of the alternatives equally well. "
                "Give each the field that says which one it is, or nest less."
            )
            raise refuse([*self.problems, f"{path[0]}: {problem}"])

    def _refuse_key(self, path: Path, option: JSON) -> None:
        problem = unknown_argument(path, option.get("properties", ()), len(self.problems))
        self._note(self.problems, problem)

    def _note(self, problems: list[str], problem: str) -> None:
        problems.append(problem)
        if len(problems) >= MAX_COLLECTED:
            raise refuse(self.problems + self._missing)


def _as_object(option: JSON) -> JSON:
    fields = zip(option[ITEM_NAMES], option.get("prefixItems", ()), strict=False)
    return {"type": "object", "properties": dict(fields)}


def _item_schema(option: JSON, index: int) -> Any:
    first = option.get("prefixItems", ())
    return first[index] if index < len(first) else option.get("items")


# Objects: the field that a key fills, and the member of a union that fits best


# How badly an object fits one option of a schema. The lowest is the best.
Distance = Callable[[JSON, JSON], tuple[int, ...]]


def field_for(key: str, option: JSON) -> Any:
    """The schema of the field that a key fills, or None if the object has no such field."""
    if key in option.get(HOLDERS, ()):
        return {}
    return option.get("properties", {}).get(name_for(key, option))


def name_for(key: str, option: JSON) -> str:
    name: str = option[ALIASES].get(key, key) if ALIASES in option else key
    return name


def _missing_from(keys: Collection[str], option: JSON) -> list[str]:
    missing = [name for name in option.get("required", ()) if name not in keys]
    if missing and (ALIASES in option or HOLDERS in option):
        filled = {name_for(key, option) for key in keys}
        filled.update(route[0] for key in keys for route in option.get(HOLDERS, {}).get(key, ()))
        return [name for name in missing if name not in filled]
    return missing


def argument_distance(value: JSON, option: JSON) -> tuple[int, ...]:
    """A member that can take the object comes first, and then one whose tag it has."""
    extras = option.get("additionalProperties", not option.get("properties"))
    right = wrong = unknown = misfits = 0
    for key, item in value.items():
        if (field := field_for(key, option)) is None and extras is False:
            unknown += 1
        elif item in BLANKS and key not in option.get("required", ()):
            continue
        elif isinstance(field, dict) and (choices := choices_of(field)):
            if item in choices or str(item) in map(str, choices):
                right += 1
            else:
                wrong += 1
        elif not _may_fit(item, extras if field is None else field):
            misfits += 1
    faults = wrong + unknown + len(_missing_from(value, option))
    if faults:
        return 1, -right, faults, unknown, misfits
    return 0, misfits, -right


def result_distance(value: JSON, option: JSON) -> tuple[int, ...]:
    """A result may have more keys than its shape shows, and values that are not yet JSON."""
    wrong = right = 0
    for key, item in value.items():
        field = field_for(key, option)
        if isinstance(field, dict) and (choices := choices_of(field)):
            if (item.value if isinstance(item, Enum) else item) not in choices:
                wrong += 1
            elif "const" in field:
                right += 1
    return wrong, len(_missing_from(value, option)), -right


def closest(value: JSON, options: list[JSON], distance: Distance = argument_distance) -> list[JSON]:
    """The options that an object fits best. There are several only if nothing tells them apart."""
    objects = [option for option in options if "object" in types_of(option)]
    if len(objects) < 2:
        return objects
    distances = [distance(value, option) for option in objects]
    least = min(distances)
    return [option for option, each in zip(objects, distances, strict=True) if each == least]


def _may_fit(value: Any, schema: Any) -> bool:
    kinds = {"integer", "number"} if type(value) is int else {type_of(value)}
    return any(
        kinds & types_of(option) and value in (choices_of(option) or [value])
        for option in branches(schema, {})
    )


# Text, numbers and booleans


_TEMPORAL = {"date": "date", "date-time": "datetime", LOCAL_MOMENT: "datetime", TIME_OF_DAY: "time"}
# Formats that the word "null" does not have.
_CLOSED_FORMAT = re.compile("date|time|duration|decimal|uuid|ip|(name-)?email|(multi-host-)?uri$")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.I)
_OFFSET = re.compile(r"\d\s*(z|[-+][\d:]+)\s*$", re.I)
_NOT_FINITE = "Input should be a finite number."
_MAX_DIGITS = 4_300  # Of an integer, as in Python itself.


def _tidy_scalar(value: Any, options: list[JSON], types: frozenset[str]) -> Any:
    """In the form that its field takes. Raises Misfit."""
    if isinstance(value, bool):
        takes_number = types & {"integer", "number"} or any(map(_is_duration, options))
        if takes_number and "boolean" not in types:
            raise Misfit("Input should be a number, not true or false.")
        if "boolean" not in types and any(map(_is_only_text, options)):
            raise Misfit("Input should be text, not true or false.")
        return value
    if isinstance(value, str):
        return _text(value, options, types)
    return _number(value, options, types)


def _text(text: str, options: list[JSON], types: frozenset[str]) -> Any:
    texts = [option for option in options if "string" in types_of(option)]
    if texts and all(map(_temporal_kind, texts)):
        return _moment(text, texts)
    if texts and all(DURATION in each and CONVERTED not in each for each in texts):
        if types & {"integer", "number"} and is_timestamp(text):
            return text
        # Django and pydantic read this form alike. A blank is for the field to take or refuse.
        return text and duration_iso_string(duration(text))
    if _any_has(UNZONED, texts) and _OFFSET.search(text):
        raise Misfit(f"This time cannot have a UTC offset. Use {FORMS['time']}.")
    if "number" in types and _is_not_finite(text) and not _any_has(UNBOUNDED, options):
        if any(DECIMAL in each or _holds(text, each) for each in texts):
            return text
        raise Misfit(_NOT_FINITE)
    return text


def _number(number: float, options: list[JSON], types: frozenset[str]) -> Any:
    if isinstance(number, LongNumber):
        if _any_has(DECIMAL, options):
            return number.text
        if "integer" in types and "number" not in types:
            return _whole(number.text)
    is_exact = isinstance(number, int) and any(map(_holds_any_integer, options))
    if "number" in types and not is_exact and abs(number) > sys.float_info.max:
        if _any_has(UNBOUNDED, options) and isinstance(number, LongNumber):
            return number.text
        raise Misfit(_NOT_FINITE)
    if types - {"null"} == {"integer"} and number % 1 and not _any_has(CONVERTED, options):
        # A serializer's related field would round it. These are pydantic's words, so that its own
        # report is dropped as a duplicate.
        raise Misfit("Input should be a valid integer, got a number with a fractional part")
    if types & {"integer", "number"}:
        return number
    texts = [option for option in options if "string" in types_of(option)]
    if texts and all(map(_temporal_kind, texts)):
        return _as_timestamp(number, texts)
    # A number is a duration's seconds, and 0 and 1 are a boolean's values.
    is_taken = any(map(_is_duration, texts)) or ("boolean" in types and number in (0, 1))
    if isinstance(number, int) and texts and not is_taken:
        return str(number)
    return number


def _whole(text: str) -> int:
    with suppress(InvalidOperation):
        exact = Decimal(text)
        if exact.adjusted() < _MAX_DIGITS and exact == exact.to_integral_value():
            return int(exact)
    raise Misfit("Input should be a valid integer.")


def _moment(text: str, options: list[JSON]) -> Any:
    if is_timestamp(text):
        return _as_timestamp(text, options)
    formats = {option.get("format") for option in options}
    if "date-time" not in formats or ("date" in formats and ":" not in text):
        return text
    try:
        moment = parse_datetime(text.strip())
        if moment is None:
            return text
        if timezone.is_naive(moment):
            return from_current_timezone(moment).isoformat()
        return text if settings.USE_TZ else timezone.make_naive(moment).isoformat()
    except (ValueError, OverflowError):
        return text
    except ValidationError:
        raise Misfit(
            f"{text} is ambiguous or does not exist in {timezone.get_current_timezone_name()}, "
            "as the clocks change. Add a UTC offset."
        ) from None


def _as_timestamp(value: Any, options: list[JSON]) -> Any:
    if _any_has(CONVERTED, options):  # Validation refuses it if the validator passes it on.
        return value
    raise Misfit(timestamp_problem(_temporal_kind(options[0]) or "date"))


def is_timestamp(value: Any) -> bool:
    """Pydantic would count seconds since 1970, and so read the year 2026 as 33 minutes."""
    if isinstance(value, str):
        return _NUMBER.fullmatch(value.strip()) is not None
    return isinstance(value, int | float | Decimal)


def timestamp_problem(kind: str) -> str:
    return f"A number is ambiguous here. Use ISO 8601 text: {FORMS[kind]}."


def _key_identity(key: str, options: list[JSON], types: frozenset[str]) -> Any:
    """What two keys of an object have in common if they would become the same one."""
    formats = {option.get("format") for option in options}
    with suppress(ValueError, InvalidOperation):
        if "uuid" in formats:
            return UUID(key)
        if "date-time" in formats:
            return parse_datetime(key) or key
        if types & {"integer", "number"} and not _can_mean(key, options):
            return Decimal(key) if Decimal(key).is_finite() else key
    return key


def _can_mean(text: str, options: list[JSON]) -> bool:
    """Whether "" or "null" could be meant as that very text."""
    return any(_holds(text, option) for option in options)


def _holds(text: str, option: JSON) -> bool:
    if choices := choices_of(option):
        return text in choices
    if "string" not in types_of(option) or DECIMAL in option or VERBATIM in option:
        return False
    kind = option.get("format", "password")
    if _CLOSED_FORMAT.match(kind) or (not text and kind != "password"):
        return False
    if not option.get("minLength", 0) <= len(text) <= option.get("maxLength", len(text)):
        return False
    try:
        return re.search(option.get("pattern", ""), text) is not None
    except re.error:  # Pydantic's dialect is not Python's, so leave it to validation.
        return True


def _is_not_finite(text: str) -> bool:
    try:
        return not math.isfinite(float(text))
    except ValueError:
        return False


def _holds_any_integer(option: JSON) -> bool:
    return DECIMAL in option or "integer" in types_of(option)


def _is_only_text(option: JSON) -> bool:
    return CONVERTED not in option and _CLOSED_FORMAT.match(option.get("format", "")) is not None


def _is_duration(option: JSON) -> bool:
    return option.get("format") == "duration"


def _temporal_kind(option: JSON) -> str | None:
    if VERBATIM in option:
        return None
    return _TEMPORAL.get(option.get("format", "")) or _TEMPORAL.get(option.get("pattern", ""))


def _any_has(keyword: str, options: list[JSON]) -> bool:
    return any(keyword in option for option in options)


# Durations


# It must have its seconds: Django reads 1:30 as 90 seconds, and people as 90 minutes.
_CLOCK = re.compile(r"(-?\d+ (days?,? )?)?[-+]?\d+:[0-5]\d:[0-5]\d([.,]\d+)?")
_DAYS = re.compile(r"(-?\d+) ?d(ays?)?")
_ISO_DURATION = re.compile(r"[-+]?P[^MT]*(T.+)?")  # A month has no fixed length.
_TIMEDELTA = SchemaValidator(core_schema.timedelta_schema())


def duration(value: Any) -> timedelta:
    """A number is seconds. Raises Misfit."""
    text = " ".join(str(value).split())
    with suppress(ValueError, OverflowError):
        if isinstance(value, int | float) and not isinstance(value, bool):
            return timedelta(seconds=value)
        if _ISO_DURATION.fullmatch(text.upper()):  # Django's own parser has no weeks.
            return _TIMEDELTA.validate_python(text.upper())  # type: ignore[no-any-return]
        if days := _DAYS.fullmatch(text):
            return timedelta(days=int(days[1]))
        if _CLOCK.fullmatch(text) and (parsed := parse_duration(text)) is not None:
            return parsed
    raise Misfit(f"This is not clearly one length of time. Use {FORMS['time_delta']}.")


# Files


FILE_SCHEMA: JSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": "The file's name, with its extension."},
        "text": {"type": "string", "description": "A text file's content, as it is."},
        "content": {"type": "string", "contentEncoding": "base64", "description": "Or, in base64."},
    },
    "required": ["name"],
}
_NOT_A_FILE = 'A file is an object with a "name", and either its "text" or its "content" in base64.'
_NOT_BASE64 = f'{_NOT_A_FILE} This "content" is not base64.'
_READS_AS_WORDS = (
    'Its "content" reads as plain words, so send them as "text". If it is base64, put '
    '"data:;base64," before it.'
)
_DATA_URL = re.compile(r"\s*data:[^,]*;base64,")
_WORD = re.compile(r"([a-z]{0,20}([A-Z][a-z]{2,20}){0,5}|(?!AA)[A-Z]{1,20})\d{0,20}")
_SHORTEST_LINE = 60  # Encoders wrap at 60, 64 or 76 characters.


def upload(value: Any) -> SimpleUploadedFile:
    """Raises Misfit."""
    try:
        name, text, content = value["name"], value.get("text"), value.get("content")
        if (text and content) or (text is None and content is None):
            raise Misfit(_NOT_A_FILE)
        data = _from_base64(content) if content else (text or "").encode()
        kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
        return SimpleUploadedFile(name, data, kind)
    except (AttributeError, KeyError, TypeError, ValueError, SuspiciousFileOperation):
        raise Misfit(_NOT_A_FILE) from None


def _from_base64(content: str) -> bytes:
    """Encoders wrap their lines, drop the padding, or write a data: URL."""
    prefix = _DATA_URL.match(content)
    lines = content[prefix.end() if prefix else 0 :].split()
    text = "".join(lines).rstrip("=")
    try:
        data = base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except ValueError:
        raise Misfit(_NOT_BASE64) from None
    if not prefix and _is_plain_text(lines, data):
        raise Misfit(_READS_AS_WORDS)
    return data


def _is_plain_text(lines: list[str], data: bytes) -> bool:
    """Most words decode without an error, so this asks if an encoder would have written them."""
    if len(lines) != 1:
        widths = set(map(len, lines[:-1]))
        return len(widths) != 1 or min(widths) < _SHORTEST_LINE
    (line,) = lines
    if line.endswith("=") or data.isalnum():
        return False
    has_spare_bits = base64.b64encode(data).decode().rstrip("=")[-1:] != line[-1]
    is_words = all(map(_WORD.fullmatch, re.split("[-_/+]", line)))
    return is_words or (len(line) % 4 != 0 and has_spare_bits)
