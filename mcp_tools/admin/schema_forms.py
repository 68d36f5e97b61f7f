"""A Django form for a JSON Schema. The tool's own validation has the last word."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django import forms
from django.forms.fields import InvalidJSONInput
from django.utils.translation import gettext as _

from mcp_tools.protocol import JSON
from mcp_tools.protocol.numbers import decode
from mcp_tools.protocol.schemas import ALL_TYPES, branches, choices_of, types_of

MAX_INLINE_CHOICES = 6  # The outline lists them all.


@dataclass(frozen=True)
class Part:
    path: str  # Such as "[].sku".
    kind: str
    is_required: bool
    choices: list[str]
    description: str


def skeleton(schema: Any, root: JSON, within: tuple[JSON, ...] = ()) -> Any:
    """Every field, with its default or else a blank. No number or choice is made up."""
    options = _options(schema, root)
    shape = options[0]
    if _fields(shape) and shape not in within:
        inner = (*within, shape)
        return {name: skeleton(each, root, inner) for name, each in _fields(shape).items()}
    if "array" in _types(shape):
        items = [each for each in _items(shape) if _options(each, root)[0] not in within]
        return [] if shape in within else [skeleton(each, root, (*within, shape)) for each in items]
    if isinstance(schema, dict) and "default" in schema:
        return schema["default"]
    if len(choices := _choices(options)) == 1:
        return choices[0]
    if choices:
        more = ["…"] if len(choices) > MAX_INLINE_CHOICES else []
        return " | ".join([*map(str, choices[:MAX_INLINE_CHOICES]), *more])
    if _types(shape) == {"object"} and not _fields(shape):
        return {}
    return "" if _types(shape) == {"string"} else None


def outline(
    schema: Any, root: JSON, path: str = "", within: tuple[JSON, ...] = ()
) -> Iterator[Part]:
    """The fields at any depth, in each alternative. One that holds itself is opened once."""
    shapes = [shape for shape in _options(schema, root) if shape not in within]
    objects = list(filter(_fields, shapes))
    for shape in shapes:
        if len(objects) > 1 and shape in objects:
            place = {"number": objects.index(shape) + 1, "count": len(objects)}
            kind = _("alternative %(number)d of %(count)d") % place
            yield Part(path, kind, False, [], shape.get("description", ""))
        for name, each in _fields(shape).items():
            inner = f"{path}.{name}" if path else name
            yield _part(inner, each, root, name in shape.get("required", ()))
            yield from outline(each, root, inner, (*within, shape))
        for index, each in enumerate(_items(shape)):
            inner = f"{path}[{index if 'prefixItems' in shape else ''}]"
            if not any(map(_fields, _options(each, root))):
                yield _part(inner, each, root, False)
            yield from outline(each, root, inner, (*within, shape))


def _part(path: str, schema: Any, root: JSON, is_required: bool) -> Part:
    options = _options(schema, root)
    kinds = {each.get("format", name) for each in options for name in _types(each)}
    choices = [json.dumps(value, ensure_ascii=False) for value in _choices(options)]
    description = schema.get("description", "") if isinstance(schema, dict) else ""
    return Part(path, ", ".join(sorted(kinds)), is_required, choices, description)


def _options(schema: Any, root: JSON) -> list[JSON]:
    return [each for each in branches(schema, root) if types_of(each) != {"null"}] or [{}]


def _types(shape: JSON) -> frozenset[str]:
    """Those that it names, apart from null."""
    return frozenset() if types_of(shape) == ALL_TYPES else types_of(shape) - {"null"}


def _fields(shape: JSON) -> JSON:
    fields: JSON = shape.get("properties", {})
    return fields


def _items(shape: JSON) -> list[Any]:
    return shape.get("prefixItems") or ([shape["items"]] if shape.get("items") else [])


def _choices(options: list[JSON]) -> list[Any]:
    options = [each for option in options for each in (option, *option.get("oneOf", ()))]
    return [value for each in options for value in choices_of(each) if value is not None]


_PLACEHOLDERS = {"date": "YYYY-MM-DD", "date-time": "YYYY-MM-DD HH:MM"}


class SchemaForm(forms.Form):
    use_required_attribute = False  # There are other ways to submit the page: raw, or declining.
    required_css_class = "required"

    def __init__(
        self, schema: JSON, data: Any = None, prefix: str = "argument", is_ignored: bool = False
    ) -> None:
        """A form that is ignored shows what was typed, and finds no fault with it."""
        super().__init__(data, prefix=prefix)
        self._is_ignored = is_ignored
        self._required = set(schema.get("required", ()))
        for name, node in schema.get("properties", {}).items():
            node = node if isinstance(node, dict) else {}
            options = list(branches(node, schema))
            is_nullable = any("null" in types_of(option) for option in options)
            self.fields[name] = field = _field(options, node.get("default"))
            field.label, field.help_text = node.get("title", name), node.get("description", "")
            field.required = name in self._required and not is_nullable
            if isinstance(field, JSONField):
                field.describe(node, schema)

    def full_clean(self) -> None:
        super().full_clean()
        if self._is_ignored:
            self.errors.clear()

    @property
    def has_secrets(self) -> bool:
        return any(isinstance(each.widget, forms.PasswordInput) for each in self.fields.values())

    def values(self) -> JSON:
        """A field left empty is left out, so that its default applies."""
        values = {}
        for name, value in self.cleaned_data.items():
            if value not in (None, "") or self._is_typed_json(name):
                values[name] = value
            elif name in self._required:
                values[name] = None
        return values

    def _is_typed_json(self, name: str) -> bool:
        """Whether something was typed into a JSON field, where null and "" are values too."""
        return isinstance(self.fields[name], JSONField) and bool((self[name].data or "").strip())


def _field(options: list[JSON], default: Any) -> forms.Field:
    """`options` are the alternatives of one argument's schema."""
    types = frozenset().union(*map(types_of, options)) - {"null"}
    if labels := _choice_labels(options, types):
        return forms.TypedChoiceField(
            choices=[("", "---------"), *labels.items()],
            coerce=json.loads,
            initial=None if default is None else json.dumps(default),
        )
    if types == {"integer"}:
        return forms.IntegerField(initial=default)
    if types == {"number"}:
        return NumberField(initial=default)
    if types <= {"string", "number", "integer"}:
        return _text_field(options[0].get("format", ""), default)
    return JSONField(initial=default)


def _choice_labels(options: list[JSON], types: frozenset[str]) -> JSON:
    """By each value's JSON. There are none if the argument also takes other values."""
    titles = {
        each["const"]: each.get("title") for each in options[0].get("oneOf", ()) if "const" in each
    }
    is_closed = all(choices_of(each) or types_of(each) <= {"null", "boolean"} for each in options)
    if not (is_closed or titles):
        return {}
    if types == {"boolean"}:
        values: list[Any] = [True, False]
    else:
        values = [value for option in options for value in choices_of(option) if value is not None]
    labels = {}
    for value in values or titles:
        if isinstance(value, bool):
            labels[json.dumps(value)] = _("Yes") if value else _("No")
        else:
            labels[json.dumps(value)] = titles.get(str(value)) or value
    if len({str(label).strip() for label in labels.values()} - {""}) < len(labels):
        return {key: key for key in labels}  # As JSON, 1, "1" and " " can be told apart.
    return labels


def _text_field(format: str, default: Any) -> forms.Field:
    attrs = {"class": "vTextField", "placeholder": _PLACEHOLDERS.get(format, "")}
    if format == "password":
        return forms.CharField(strip=False, widget=forms.PasswordInput(attrs))
    if isinstance(default, str) and "\n" in default:
        return LinesField(initial=default, strip=False)
    return forms.CharField(initial=default, strip=False, widget=forms.TextInput(attrs))


class LinesField(forms.CharField):
    """For a default with line breaks, which a browser would drop from a one-line input."""

    widget = forms.Textarea({"rows": 3, "class": "vLargeTextField"})

    def to_python(self, value: Any) -> Any:
        return super().to_python(value and value.replace("\r\n", "\n"))


class NumberField(forms.FloatField):
    """Keeps every digit, since the tool may want a Decimal."""

    def clean(self, value: Any) -> Any:
        number = super().clean(value)
        with suppress(ValueError):
            return number if number is None else decode(value.encode())
        return number


class JSONField(forms.JSONField):
    empty_values = [None, ""]  # An empty list or object is a value.
    skeleton = ""
    outline: list[Part] = []

    def __init__(self, initial: Any = None, **kwargs: Any) -> None:
        widget = forms.Textarea({"rows": 3, "class": "vLargeTextField", "placeholder": "JSON"})
        super().__init__(initial=initial, widget=widget, **kwargs)

    def describe(self, schema: JSON, root: JSON) -> None:
        self.skeleton = json.dumps(skeleton(schema, root), indent=2, ensure_ascii=False)
        self.outline = list(outline(schema, root))
        # An optional field starts empty, or a skeleton that nobody filled in would be sent.
        if self.required and self.initial is None:
            self.initial = InvalidJSONInput(self.skeleton)
        self.widget.attrs["rows"] = min(max(self.skeleton.count("\n") + 1, 3), 12)

    def to_python(self, value: Any) -> Any:
        try:
            return decode(value.encode()) if value and value.strip() else None
        except ValueError as error:
            message = _("This is not valid JSON: %s. Names and text go in double quotes.")
            raise forms.ValidationError(message % error) from None

    def bound_data(self, data: Any, initial: Any) -> Any:
        return InvalidJSONInput(data or "")  # Shown again just as it was typed.

    def prepare_value(self, value: Any) -> Any:
        return "" if value is None else super().prepare_value(value)
