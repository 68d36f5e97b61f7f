"""Arguments as real clients send them, brought into the shape that the schema describes."""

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
        if not isinstance(value, str | list | dict):
            return value
        if len(path) > MAX_DEPTH:
            raise InvalidArguments([f"{path[0]}: Nested more than {MAX_DEPTH} levels deep."])
        options = list(branches(schema, self.root))
        if isinstance(value, str):
            texts = [option for option in options if "string" in types_of(option)]
            if texts and all(option.get("format") == "date-time" for option in texts):
                return self._moment(value, path)
            if texts:
                return value
            value = _decoded(value, options)
        fitting = [option for option in options if _fits(value, option)]
        if len(fitting) != 1:
            return value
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
        options = branches(schema["properties"][key], self.root)
        if blank is None:
            return any("null" in types_of(option) for option in options)
        options_list = list(options)
        # A Decimal is published as a number or a string, but that string cannot be empty.
        if any(types_of(option) == {"number"} for option in options_list):
            return False
        return any(map(_holds_empty_text, options_list))

    def _moment(self, text: str, path: Path) -> str:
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


def _decoded(text: str, options: list[JSON]) -> Any:
    """An object or array that was sent as JSON text, or a number that must be one of a set."""
    with suppress(ValueError):
        value = from_json(text, allow_inf_nan=False)
        for option in options:
            if isinstance(value, list | dict) and type_of(value) in types_of(option):
                return value
            if value is not None and value in choices_of(option):
                return value
    return text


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
        and option.get("format", "password") == "password"
    )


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
