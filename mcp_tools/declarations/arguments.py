"""Arguments as real clients send them, brought into the shape that the schema describes."""

import re
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError as DjangoValidationError
from django.forms.utils import from_current_timezone
from django.utils import timezone
from django.utils.dateparse import parse_datetime
from pydantic import ValidationError
from pydantic_core import from_json

from mcp_tools.conf import get_settings
from mcp_tools.declarations.schemas import LOCAL_MOMENT, TIME_OF_DAY
from mcp_tools.exceptions import InvalidArguments
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import quoted
from mcp_tools.protocol.schemas import branches, choices_of, type_of, types_of

MAX_PROBLEMS = 30
MAX_DEPTH = 100

Path = tuple[str | int, ...]


class Tidier:
    """One pass over a call's arguments. Validation comes after it and stays exact."""

    def __init__(self, schema: JSON, *, strict: bool = True) -> None:
        """With `strict`, an object takes only the keys it lists, unless it says otherwise."""
        self.root, self.strict = schema, strict
        self.problems: list[str] = []

    def tidy(self, arguments: JSON) -> JSON:
        if ignored := get_settings().IGNORED_ARGUMENTS - self.root.get("properties", {}).keys():
            arguments = {key: value for key, value in arguments.items() if key not in ignored}
        return self._object(arguments, self.root, ())

    def _value(self, value: Any, schema: Any, path: Path) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if len(path) > MAX_DEPTH:
            raise InvalidArguments([f"{path[0]}: Nested more than {MAX_DEPTH} levels deep."])
        options = list(branches(schema, self.root))
        if isinstance(value, str):
            texts = [option for option in options if "string" in types_of(option)]
            if texts:
                return self._moment(value, texts, path) if all(map(_is_temporal, texts)) else value
            value = _decoded(value, options)
        if isinstance(value, int | float):
            if all(_is_temporal(each) or each == {"type": "null"} for each in options):
                self._refuse_timestamp(path)
            return value
        if not (fitting := [option for option in options if _fits(value, option)]):
            return value
        if len(fitting) > 1:
            if not isinstance(value, dict):
                return value
            fitting.sort(key=lambda option: _mismatch(value, option))
        if isinstance(value, dict):
            return self._object(value, fitting[0], path)
        if isinstance(value, list):
            first, others = fitting[0].get("prefixItems", ()), fitting[0].get("items")
            return [
                self._value(item, first[index] if index < len(first) else others, (*path, index))
                for index, item in enumerate(value)
            ]
        return value

    def _object(self, value: JSON, schema: JSON, path: Path) -> JSON:
        properties = schema.get("properties", {})
        closed = self.strict and (properties or not path) and "patternProperties" not in schema
        extras = schema.get("additionalProperties", not closed)
        tidied = {}
        for key, item in value.items():
            if key in properties:
                if item not in (None, "") or self._keeps_blank(item, key, schema):
                    tidied[key] = self._value(item, properties[key], (*path, key))
            elif extras is False and "patternProperties" not in schema:
                valid = f"Valid ones: {', '.join(properties)}." if properties else "There are none."
                self.problems.append(f"{quoted(_dotted((*path, key)))}: Unknown argument. {valid}")
            else:
                tidied[key] = self._value(item, extras, (*path, key))
        return tidied

    def _keeps_blank(self, blank: str | None, key: str, schema: JSON) -> bool:
        if key in schema.get("required", ()):
            return True
        options = list(branches(schema["properties"][key], self.root))
        if blank is None:
            return any("null" in types_of(option) for option in options)
        # A Decimal is published as a number or a string, but that string cannot be empty.
        if any(types_of(option) == {"number"} for option in options):
            return False
        return any(map(_holds_empty_text, options))

    def _refuse_timestamp(self, path: Path) -> None:
        # Pydantic would count seconds since 1970, and so read the year 2026 as 33 minutes.
        self.problems.append(f"{_dotted(path)}: A number is ambiguous here. Use ISO 8601 text.")

    def _moment(self, text: str, options: list[JSON], path: Path) -> str:
        formats = {option.get("format") for option in options}
        if re.fullmatch(r"[-+]?[\d.]+", text.strip()):
            self._refuse_timestamp(path)
            return text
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
        except DjangoValidationError:
            self.problems.append(
                f"{_dotted(path)}: {text} is ambiguous or does not exist in "
                f"{timezone.get_current_timezone_name()}, as the clocks change. Add a UTC offset."
            )
            return text


def _is_temporal(option: JSON) -> bool:
    has_format = option.get("format") in ("date", "date-time")
    return has_format or option.get("pattern") in (TIME_OF_DAY, LOCAL_MOMENT)


def _decoded(text: str, options: list[JSON]) -> Any:
    """A value that was sent as JSON text, where it cannot have been meant as text."""
    with suppress(ValueError):
        value = from_json(text, allow_inf_nan=False)
        kinds = {type_of(value), "number"} if type(value) is int else {type_of(value)}
        if value is not None and any(kinds & types_of(option) for option in options):
            return value
    return text


def _mismatch(value: JSON, option: JSON) -> tuple[int, int]:
    """How badly an object fits one member of a union: keys that it lacks, then keys too many."""
    is_open = option.get("additionalProperties", False) is not False
    unknown = 0 if is_open else len(value.keys() - option.get("properties", {}).keys())
    return len(set(option.get("required", ())) - value.keys()), unknown


def _fits(value: Any, option: JSON) -> bool:
    if type_of(value) not in types_of(option):
        return False
    # The members of a tagged union differ by a constant field.
    fields = option.get("properties", {}).items() if isinstance(value, dict) else ()
    return all(
        value.get(key, field["const"]) == field["const"]
        for key, field in fields
        if isinstance(field, dict) and "const" in field
    )


def _holds_empty_text(option: JSON) -> bool:
    if choices := choices_of(option):
        return "" in choices
    return (
        "string" in types_of(option)
        and not option.get("minLength")
        and _matches_empty_text(option.get("pattern", ""))
        and option.get("format", "password") == "password"
    )


def _matches_empty_text(pattern: str) -> bool:
    try:
        return re.search(pattern, "") is not None
    except re.error:  # Pydantic's dialect is not Python's, so leave it to validation.
        return True


def _dotted(path: Path) -> str:
    return ".".join(map(str, path)) or "arguments"


def problems_of(error: ValidationError) -> list[str]:
    """Each field and what was wrong with it. The values are left out: they may be secret."""
    return [
        f"{_dotted(problem['loc'])}: {problem['msg']}"
        for problem in error.errors(include_url=False, include_input=False)
    ]


def refuse(problems: list[str]) -> InvalidArguments:
    hidden = len(problems) - MAX_PROBLEMS
    return InvalidArguments(problems[:MAX_PROBLEMS] + [f"…and {hidden} more."] * (hidden > 0))
