"""One number, text, boolean or file, brought into the form that its field takes.

`options` are the alternatives of the field's schema.
"""

import base64
import math
import mimetypes
import re
import sys
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any
from uuid import UUID

from django.conf import settings
from django.core.exceptions import SuspiciousFileOperation, ValidationError
from django.core.files.uploadedfile import SimpleUploadedFile
from django.forms.utils import from_current_timezone
from django.utils import timezone
from django.utils.dateparse import parse_datetime

from mcp_tools.protocol import JSON
from mcp_tools.protocol.numbers import LongNumber
from mcp_tools.protocol.schemas import choices_of, types_of
from mcp_tools.schemas.json_schema import (
    CONVERTED,
    DECIMAL,
    LOCAL_MOMENT,
    TIME_OF_DAY,
    UNBOUNDED,
    UNZONED,
    VERBATIM,
)
from mcp_tools.schemas.problems import FORMS

BLANKS = (None, "", "null")  # What clients send for an argument that they mean to leave out.

_TEMPORAL = {"date": "date", "date-time": "datetime", LOCAL_MOMENT: "datetime", TIME_OF_DAY: "time"}
# Formats that the word "null" does not have.
_CLOSED_FORMAT = re.compile("date|time|duration|decimal|uuid|ip|(name-)?email|(multi-host-)?uri$")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.I)
_OFFSET = re.compile(r"\d\s*(z|[-+][\d:]+)\s*$", re.I)
_NOT_FINITE = "Input should be a finite number."
_MAX_DIGITS = 4_300  # Of an integer, as in Python itself.


class Misfit(Exception):
    """The value would be made into another one."""


def tidy_scalar(value: Any, options: list[JSON], types: frozenset[str]) -> Any:
    """Raises Misfit."""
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


def key_identity(key: str, options: list[JSON], types: frozenset[str]) -> Any:
    """What two keys of an object have in common if they would become the same one."""
    formats = {option.get("format") for option in options}
    with suppress(ValueError, InvalidOperation):
        if "uuid" in formats:
            return UUID(key)
        if "date-time" in formats:
            return parse_datetime(key) or key
        if types & {"integer", "number"} and not can_mean(key, options):
            return Decimal(key) if Decimal(key).is_finite() else key
    return key


def is_timestamp(value: Any) -> bool:
    """Pydantic would count seconds since 1970, and so read the year 2026 as 33 minutes."""
    if isinstance(value, str):
        return _NUMBER.fullmatch(value.strip()) is not None
    return isinstance(value, int | float | Decimal)


def timestamp_problem(kind: str) -> str:
    return f"A number is ambiguous here. Use ISO 8601 text: {FORMS[kind]}."


def can_mean(text: str, options: list[JSON]) -> bool:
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


def _text(text: str, options: list[JSON], types: frozenset[str]) -> Any:
    texts = [option for option in options if "string" in types_of(option)]
    if texts and all(map(_temporal_kind, texts)):
        return _moment(text, texts)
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


def _as_timestamp(value: Any, options: list[JSON]) -> Any:
    if _any_has(CONVERTED, options):  # Validation refuses it if the validator passes it on.
        return value
    raise Misfit(timestamp_problem(_temporal_kind(options[0]) or "date"))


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


FILE_SCHEMA: JSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": "The file's name, with its extension."},
        "content": {"type": "string", "contentEncoding": "base64", "description": "In base64."},
    },
    "required": ["name", "content"],
}


def upload(value: Any) -> SimpleUploadedFile:
    """Raises Misfit."""
    try:
        name, content = value["name"], value["content"]
        # Encoders wrap their lines, drop the padding, or write a data: URL.
        text = "".join(content.rpartition("base64,")[2].split()).rstrip("=")
        data = base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
        kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
        return SimpleUploadedFile(name, data, kind)
    except (AttributeError, KeyError, TypeError, ValueError, SuspiciousFileOperation):
        raise Misfit('A file is an object with a "name" and its "content" in base64.') from None
