"""A Django form's fields as JSON Schema, with their labels as plain text."""

import copy
import re
from collections.abc import Mapping
from decimal import Decimal
from html.parser import HTMLParser
from typing import Any

from django import forms
from django.core import validators
from django.db import models
from django.utils.choices import CallableChoiceIterator, flatten_choices
from django.utils.translation import gettext

from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import described
from mcp_tools.schemas.json_schema import DECIMAL, DURATION, TIME_OF_DAY, UNZONED, describe_choices
from mcp_tools.schemas.values import FILE_SCHEMA

_BREAKS = {"br", "div", "h1", "h2", "h3", "h4", "hr", "li", "p", "tr"}
_UNSEEN = {"script", "style"}


def text_of(value: Any) -> str:
    """Only what is marked safe is markup. A page would show the rest as it is."""
    text = str(value)
    if hasattr(value, "__html__"):
        return without_markup(value.__html__())
    return without_markup(text) if hasattr(text, "__html__") else text


def without_markup(html: Any) -> str:
    reader = _Reader()
    reader.feed(str(html))
    reader.close()
    lines = (" ".join(line.split()) for line in "".join(reader.parts).split("\n"))
    return "\n".join(filter(None, lines)) or " ".join(reader.captions)


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.captions: list[str] = []  # All that an icon says.
        self._is_seen = True

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._separate(tag)
        self._is_seen = tag not in _UNSEEN
        if caption := dict(attrs).get("alt") or dict(attrs).get("title"):
            self.captions.append(caption)

    def handle_endtag(self, tag: str) -> None:
        self._separate(tag)
        self._is_seen = True

    def handle_data(self, data: str) -> None:
        if self._is_seen:
            self.parts.append(re.sub(r"\s+", " ", data))

    def _separate(self, tag: str) -> None:
        if tag in _BREAKS:
            self.parts.append("\n")
        elif tag in ("td", "th"):
            self.parts.append(" ")


MAX_CHOICES = 300  # A longer list would crowd out the rest of a tool's definition.

# The first that fits wins, so a class comes before its bases.
_KINDS: list[tuple[Any, JSON]] = [
    (forms.BooleanField, {"type": "boolean"}),
    (forms.DecimalField, {"type": ["number", "string"], "format": "decimal", DECIMAL: True}),
    (forms.FloatField, {"type": "number"}),
    (forms.IntegerField, {"type": "integer"}),
    (forms.DateTimeField | forms.SplitDateTimeField, {"type": "string", "format": "date-time"}),
    (forms.DateField, {"type": "string", "format": "date"}),
    (forms.TimeField, {"type": "string", "pattern": TIME_OF_DAY, UNZONED: True}),
    (forms.DurationField, {"type": "string", "format": "duration", DURATION: True}),
    (forms.EmailField, {"type": "string", "format": "email"}),
    (forms.URLField, {"type": "string", "format": "uri"}),
    (forms.UUIDField, {"type": "string", "format": "uuid"}),
    # Given no type, clients send an object as JSON text.
    (forms.JSONField, {"type": ["object", "array", "string", "number", "boolean"]}),
]
_LIMITS = {
    validators.MinValueValidator: ("minimum", max),
    validators.MaxValueValidator: ("maximum", min),
    validators.MinLengthValidator: ("minLength", max),
    validators.MaxLengthValidator: ("maxLength", min),
}
# The admin adds this to the help of every list box.
_KEYBOARD_HELP = "Hold down “Control”, or “Command” on a Mac, to select more than one."
_COLUMN_LIMIT = 2**31 - 1  # Such a bound is the database's, and tells the model nothing.


def widget_of(field: forms.Field) -> Any:
    """Without the wrapper that the admin puts around a relation's."""
    return getattr(field.widget, "widget", field.widget)


def is_masked(field: forms.Field) -> bool:
    widget = widget_of(field)
    parts = getattr(widget, "widgets", [widget])
    return any(getattr(part, "input_type", None) == "password" for part in parts)


def is_editable(field: forms.Field) -> bool:
    widget = widget_of(field)
    is_locked = any(
        widget.attrs.get(name) not in (None, False) for name in ("readonly", "disabled")
    )
    return not (field.disabled or widget.is_hidden or is_locked)


def choices_in(field: Any) -> dict[Any, str]:
    pairs: Any = flatten_choices(field.choices)
    return {_plain(value): text_of(label) for value, label in pairs if value not in ("", None)}


def key_schema(field: Any) -> JSON:
    """For the values of a model's key."""
    while field.is_relation:
        field = field.target_field
    return {"type": "integer" if isinstance(field, models.IntegerField) else "string"}


def with_model_limits(fields: Mapping[str, forms.Field], model: Any) -> dict[str, forms.Field]:
    """Copies, to describe. A ModelForm checks its model's validators, but its fields lack them."""
    copies = {name: copy.copy(field) for name, field in fields.items()}
    for column in model._meta.fields:
        if field := copies.get(column.name):
            field.validators = [*field.validators, *column.validators]
    return copies


def form_schema(fields: Mapping[str, forms.Field], *, is_new: bool) -> JSON:
    """Only a form for something new has required fields and defaults."""
    properties, required = {}, []
    for name, field in fields.items():
        properties[name] = field_schema(name, field)
        if not is_new:
            continue
        if field.required and field.initial is None:
            required.append(name)
        elif isinstance(field.initial, str | int | float) and not is_masked(field):
            properties[name]["default"] = _plain(field.initial)
    schema: JSON = {"type": "object", "properties": properties}
    return {**schema, "required": required} if required else schema


def field_schema(name: str, field: forms.Field) -> JSON:
    schema = _value_schema(field)
    if is_masked(field):
        schema["format"] = "password"
    is_tick_box = schema.get("type") == "boolean" and not isinstance(field, forms.NullBooleanField)
    if "type" in schema and not (field.required or is_tick_box):
        kinds = schema["type"]
        schema["type"] = [*kinds, "null"] if isinstance(kinds, list) else [kinds, "null"]
        if "enum" in schema:
            schema["enum"] = [*schema["enum"], None]
    label = text_of(field.label or "").strip(" .:")
    if label.casefold() == name.replace("_", " ").casefold():
        label = ""
    help_text = without_markup(field.help_text).replace("\n", " ")
    help_text = help_text.removesuffix(gettext(_KEYBOARD_HELP)).strip()
    note = schema.pop("description", "")
    return described(schema, label and f"{label}.", help_text, note)


def _value_schema(field: Any) -> JSON:
    if isinstance(field, forms.ModelChoiceField):
        return _relation_schema(field)
    if isinstance(field, forms.ChoiceField):
        return _choice_schema(field)
    if isinstance(field, forms.FileField):
        is_multiple = getattr(field.widget, "allow_multiple_selected", False)
        return {"type": "array", "items": FILE_SCHEMA} if is_multiple else dict(FILE_SCHEMA)
    if hasattr(field, "delimiter") and hasattr(field, "base_field"):  # PostgreSQL's arrays.
        return {"type": "array", "items": _value_schema(field.base_field)}
    for kind, schema in _KINDS:
        if isinstance(field, kind):
            return schema | _limits(field)
    if isinstance(field, forms.MultiValueField):
        parts = [field_schema("", part) for part in field.fields]
        return {"type": "array", "prefixItems": parts, "items": {}, "maxItems": len(parts)}
    return {"type": "string"} | _limits(field)


def _relation_schema(field: Any) -> JSON:
    name = "choice" if field.queryset is None else field.queryset.model._meta.verbose_name
    one = {"type": ["integer", "string"]}
    note = f"{name}'s id or name. Part of a name is answered with the ids that match."
    if isinstance(field, forms.ModelMultipleChoiceField):
        return {"type": "array", "items": one, "description": f"The whole list: each {note}"}
    return {**one, "description": f"The {note}"}


def _choice_schema(field: Any) -> JSON:
    # Those that a function gives may differ from one call to the next.
    choices = {} if isinstance(field.choices, CallableChoiceIterator) else choices_in(field)
    kinds = {type(value) for value in choices}
    one: JSON = {"type": "string"}
    if kinds in ({int}, {bool}):
        one["type"] = "integer" if kinds == {int} else "boolean"
    else:
        choices = {str(value): label for value, label in choices.items()}
    note = ""
    if 0 < len(choices) <= MAX_CHOICES:
        one["enum"], note = list(choices), describe_choices(choices)
    is_multiple = isinstance(field, forms.MultipleChoiceField)
    return described({"type": "array", "items": one} if is_multiple else one, note)


def _limits(field: Any) -> JSON:
    limits: JSON = {}
    for validator in field.validators:
        bound = getattr(validator, "limit_value", None)
        if type(validator) not in _LIMITS or not isinstance(bound, int | float | Decimal):
            continue
        keyword, tighter = _LIMITS[type(validator)]
        bound = float(bound) if isinstance(bound, Decimal) else bound
        if abs(bound) < _COLUMN_LIMIT:
            limits[keyword] = tighter(bound, limits.get(keyword, bound))
    if (places := getattr(field, "decimal_places", None)) is not None:
        limits["description"] = f"At most {places} decimal places."
    return limits


def _plain(value: Any) -> Any:
    value = value.value if isinstance(value, models.Choices) else value
    return value if isinstance(value, int | float) else str(value)
