"""One argument's value, as real clients send it: text, a number, a time, a duration or a file.

Throughout, `options` are the alternatives of a field's schema.
"""

import base64
import math
import re
import sys
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from typing import Any
from urllib.parse import unquote
from uuid import UUID

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.files.uploadedfile import SimpleUploadedFile, UploadedFile
from django.forms.utils import from_current_timezone
from django.utils import timezone
from django.utils.dateparse import parse_datetime, parse_duration
from django.utils.duration import duration_iso_string
from pydantic_core import SchemaValidator, core_schema

from mcp_tools.files import media_type_of
from mcp_tools.protocol import JSON
from mcp_tools.protocol.numbers import LongNumber
from mcp_tools.protocol.schemas import choices_of, types_of
from mcp_tools.schemas.errors import (
    FORMS,
    Misfit,
)
from mcp_tools.schemas.json_schema import (
    CONVERTED,
    DECIMAL,
    DURATION,
    LOCAL_MOMENT,
    TIME_OF_DAY,
    UNBOUNDED,
    UNZONED,
    VERBATIM,
)
from mcp_tools.text import is_unfit_for_name, readable_name

# Text, numbers and booleans


_TEMPORAL = {"date": "date", "date-time": "datetime", LOCAL_MOMENT: "datetime", TIME_OF_DAY: "time"}
# Formats that the word "null" does not have.
_CLOSED_FORMAT = re.compile("date|time|duration|decimal|uuid|ip|(name-)?email|(multi-host-)?uri$")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.I)
_OFFSET = re.compile(r"\d\s*(z|[-+][\d:]+)\s*$", re.I)
_NOT_FINITE = "Input should be a finite number."
_MAX_DIGITS = 4_300  # Of an integer, as in Python itself.


def tidy_scalar(value: Any, options: list[JSON], types: frozenset[str]) -> Any:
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


def is_same_json(one: Any, other: Any) -> bool:
    """Unlike ==, it tells true from 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same_json(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same_json, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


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
        "upload": {"type": "string", "description": "An id from request_upload."},
        "name": {"type": "string", "description": "Or, for a small file, its name, with:"},
        "text": {"type": "string", "description": "Its text, as it is."},
        "content": {"type": "string", "contentEncoding": "base64", "description": "Or, in base64."},
    },
}
MAX_FILE_NAME = 255  # Django would cut a longer one.

# How the running call opens an upload, given its id and any other name for it.
upload_opener: "ContextVar[Callable[[str, str], UploadedFile[Any]]]" = ContextVar("upload_opener")

_NOT_A_FILE = (
    'A file is an object with an "upload", which request_upload gives, or else with a "name", and '
    'either its "text" or its "content" in base64.'
)
_NOT_BASE64 = f'{_NOT_A_FILE} This "content" is not base64.'
_READS_AS_WORDS = (
    'Its "content" reads as plain words, so send them as "text". If it is base64, put '
    '"data:;base64," before it.'
)
_DATA_URL = re.compile(r"\s*data:[^,]*;base64,")
_WORD = re.compile(r"([a-z]{0,20}([A-Z][a-z]{2,20}){0,5}|(?!AA)[A-Z]{1,20})\d{0,20}")
_PADDING = " \ufeff\u200b\u200e\u200f\u202a\u202c"
_QUOTES = ('""', "''", "“”", "‘’")  # noqa: RUF001
_SHORTEST_LINE = 60  # Encoders wrap at 60, 64 or 76 characters.


def is_file(option: JSON) -> bool:
    return bool(option.get("properties") == FILE_SCHEMA["properties"])


def upload(value: Any) -> "UploadedFile[Any]":
    """What a file argument stands for. It may query, and read from storage. Raises Misfit."""
    if not isinstance(value, dict):
        raise Misfit(_NOT_A_FILE)
    key, name, text, content = parts = [value.get(each) for each in FILE_SCHEMA["properties"]]
    if not all(isinstance(part, str | None) for part in parts):
        raise Misfit(_NOT_A_FILE)
    if key and not (text or content):
        if (opener := upload_opener.get(None)) is None:
            raise Misfit("Only a tool takes an upload.")
        return opener(key, file_name(name) if name else "")
    if key or not name or (text and content) or (text is None and content is None):
        raise Misfit(_NOT_A_FILE)
    name = file_name(name)
    try:
        data = _from_base64(content) if content else (text or "").encode()
    except UnicodeError:
        raise Misfit(_NOT_A_FILE) from None
    return SimpleUploadedFile(name, data, media_type_of(name))


def file_name(path: str) -> str:
    """The last part of a path, from any system. Raises Misfit."""
    path = unquoted(path)
    name = re.split(r"[/\\]", unquote(path) if path.startswith("file:") else path)[-1]
    # macOS keeps an accent apart from its letter, and Django's storages would drop it.
    name = unicodedata.normalize("NFC", readable_name(name.strip(_PADDING)))
    if name in ("", ".", "..") or any(map(is_unfit_for_name, name)):
        raise Misfit("A file needs a name, such as report.pdf, with no control characters.")
    if len(name) > MAX_FILE_NAME:
        raise Misfit(f"A file's name has at most {MAX_FILE_NAME} characters.")
    return name


def unquoted(path: str) -> str:
    """Without what copying and pasting puts around it."""
    path = path.strip().strip(_PADDING)
    return path[1:-1] if len(path) > 2 and path[0] + path[-1] in _QUOTES else path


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
