"""One JSON argument as the Python value that its field would show."""

from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from django import forms
from django.utils import dateparse

from mcp_tools.declarations.django_forms.schemas import choices_in
from mcp_tools.declarations.problems import FORMS
from mcp_tools.declarations.scalars import Misfit
from mcp_tools.declarations.uploads import upload
from mcp_tools.protocol.numbers import encode

_TEMPORAL: list[tuple[Any, Callable[[str], Any], str]] = [
    (forms.DateTimeField | forms.SplitDateTimeField, dateparse.parse_datetime, "datetime"),
    (forms.DateField, dateparse.parse_date, "date"),
    (forms.TimeField, dateparse.parse_time, "time"),
    (forms.DurationField, dateparse.parse_duration, "time_delta"),
]


def shown_value(field: Any, value: Any) -> Any:
    """What the field would give its widget. Raises Misfit."""
    if isinstance(field, forms.JSONField):
        return encode(value)
    if value is None:
        return None
    if isinstance(field, forms.FileField):
        is_multiple = getattr(field.widget, "allow_multiple_selected", False)
        return list(map(upload, as_list(value))) if is_multiple else upload(value)
    if isinstance(field, forms.BooleanField):
        if value not in (True, False):
            raise Misfit("Input should be true or false.")
        return bool(value)
    if isinstance(field, forms.MultipleChoiceField):
        return [_choice(field, each) for each in as_list(value)]
    if isinstance(field, forms.ChoiceField):
        return _choice(field, value)
    if isinstance(field, forms.IntegerField):  # Floats and decimals too.
        return _number(value)
    for kind, parse, name in _TEMPORAL:
        if isinstance(field, kind):
            return field.prepare_value(_temporal(value, parse, name))
    if isinstance(field, forms.MultiValueField):
        if len(as_list(value)) != len(field.fields):
            raise Misfit(f"Input should be an array of {len(field.fields)} values.")
        return list(map(shown_value, field.fields, value))
    if hasattr(field, "delimiter") and hasattr(field, "base_field"):
        items = [str(shown_value(field.base_field, item)) for item in as_list(value)]
        if any(field.delimiter in item for item in items):
            raise Misfit(f"The form would split an item that has {field.delimiter!r} in it.")
        return field.delimiter.join(items)
    if isinstance(_scalar(value), bool):
        raise Misfit("Input should be text, not true or false.")
    return value if isinstance(value, str) else encode(value)


def as_list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise Misfit("Input should be a valid array")
    return value


def _scalar(value: Any) -> Any:
    if isinstance(value, dict | list):
        raise Misfit("Input should be a single value, not an object or an array.")
    return value


def _choice(field: Any, value: Any) -> Any:
    """A label stands for its value, if just one choice has it."""
    if not isinstance(_scalar(value), str) or field.valid_value(value):
        return value
    found = [key for key, label in choices_in(field).items() if label == value]
    return found[0] if len(found) == 1 else value


def _number(value: Any) -> Decimal:
    with suppress(InvalidOperation):
        if (number := Decimal(str(value))).is_finite() and abs(number.adjusted()) < 1_000:
            return number
    raise Misfit("Input should be a number, with a point for decimals and no other separator.")


def _temporal(value: Any, parse: Callable[[str], Any], name: str) -> Any:
    with suppress(ValueError, OverflowError):
        if (parsed := parse(str(_scalar(value)).strip())) is not None:
            return parsed
    raise Misfit(f"Use {FORMS[name]}.")
