"""JSON Schemas for serializers and fields, from drf-spectacular, whatever the project's settings.

This is the only module that uses drf-spectacular's private names.
"""

import copy
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.core.validators import RegexValidator, URLValidator
from django.db.models import CharField
from drf_spectacular.drainage import GENERATOR_STATS, has_override
from drf_spectacular.extensions import OpenApiSerializerFieldExtension
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.plumbing import ComponentRegistry
from rest_framework import ISO_8601, serializers
from rest_framework.settings import api_settings
from rest_framework.utils import humanize_datetime

from mcp_tools.drf.introspection import input_usage
from mcp_tools.drf.overrides import companions_of
from mcp_tools.drf.relations import LabelField
from mcp_tools.openapi.schemas import as_input, json_schema, or_null
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import map_children
from mcp_tools.schemas.json_schema import (
    DECIMAL,
    DURATION,
    IN_FORM,
    LABELS,
    NOTE,
    RELATED,
    SLUG,
    UNZONED,
    VERBATIM,
    describe_choices,
    pattern_of,
    row_schema,
)
from mcp_tools.schemas.values import FILE_SCHEMA
from mcp_tools.secrets.policy import is_secret_path
from mcp_tools.stock import module_of

# Each kind of field, the setting for its formats, and how to put those in words.
_TEMPORAL = (
    (serializers.DateTimeField, "DATETIME_INPUT_FORMATS", humanize_datetime.datetime_formats),
    (serializers.DateField, "DATE_INPUT_FORMATS", humanize_datetime.date_formats),
    (serializers.TimeField, "TIME_INPUT_FORMATS", humanize_datetime.time_formats),
)
_JSON_TYPES = ("object", "array", "string", "number", "boolean")
MAX_CODES = 50  # A longer list, such as of countries, is left to the output schema.


def as_accepted(field: Any, schema: JSON) -> JSON:
    if isinstance(field, serializers.DecimalField):
        if "pattern" in schema:
            schema["pattern"] = schema["pattern"].replace(r"\d", "[0-9]")
        return {**schema, DECIMAL: True}
    if type(field).to_internal_value is serializers.DurationField.to_internal_value:
        return {**schema, "format": "duration", DURATION: True}
    if isinstance(field, serializers.JSONField):
        return _with_json_types(field, schema) | ({} if field.binary else {IN_FORM: "json"})
    if isinstance(field, serializers.ListField | serializers.ListSerializer):
        return {**schema, IN_FORM: "items"}
    if schema.get("type") == "string" and _is_of_unknown_type(field):
        return _with_json_types(field, {k: v for k, v in schema.items() if k != "type"})
    for kind, setting, in_words in _TEMPORAL:
        if isinstance(field, kind):
            formats = getattr(field, "input_formats", getattr(api_settings, setting))
            return _with_formats(field, schema, formats, in_words(formats))
    return schema


def id_or_name(model: Any) -> JSON:
    return {**row_schema(model), RELATED: model._meta.label}


def slug_or_name(model: Any, slug: str) -> JSON:
    """Nothing, unless that is a column of text which tells the rows apart."""
    column = next((each for each in model._meta.fields if each.name == slug), None)
    if not isinstance(column, CharField) or not column.unique or is_secret_path(model, slug):
        return {}
    note = f"The {model._meta.verbose_name}'s {slug}{'' if slug == 'name' else ' or name'}."
    return {RELATED: model._meta.label, SLUG: slug, NOTE: note}


def codes_in(serializer: Any, has_live_choices: bool, above: str = "") -> Iterator[str]:
    """What each coded value in its output means, such as "priority (1 = Low; 2 = High)"."""
    for name, field in serializer.fields.items():
        field = getattr(field, "child", field)
        if field.write_only:
            continue
        if isinstance(field, serializers.Serializer):
            if not above:
                yield from codes_in(field, has_live_choices, f"{name}.")
        elif module_of(type(field).to_representation) == serializers.Field.__module__:
            is_own = isinstance(field, serializers.ChoiceField)
            if is_own and (not has_live_choices or _has_fixed_choices(field)):
                choices = field.choices
            else:
                choices = _choices_of_column(field)
            if len(choices) <= MAX_CODES and (legend := describe_choices(choices)):
                yield f"{above}{name} {legend}"


def with_raw_input(serializer: Any, schema: JSON) -> JSON:
    """Add what a serializer reads besides its fields, such as the id of a row that exists."""
    if not isinstance(serializer, serializers.Serializer) or "properties" not in schema:
        return schema
    usage = input_usage(type(serializer))
    others: JSON = {key: {} for key in usage.keys["body"] if key not in schema["properties"]}
    for name, field in serializer.fields.items():
        for key in companions_of(field):
            if key not in schema["properties"]:
                others[key] = {NOTE: f"Goes with {name}."}
    schema = {**schema, "properties": schema["properties"] | others}
    # Not at the top, where a misspelt argument would then pass for a change that was made.
    if _is_nested(serializer) and (usage.opaque or _shares_its_input(serializer)):
        schema.pop("required", None)
        schema["additionalProperties"] = True
    return schema


def take_patterns(validators: list[Any], schema: JSON) -> list[Any]:
    """Put the regular expressions in the schema, flags and all. Returns the other validators."""
    others = []
    for validator in validators:
        if not isinstance(validator, RegexValidator) or isinstance(validator, URLValidator):
            others.append(validator)
        elif "string" in schema.get("type", ()):
            pattern = pattern_of(validator.regex)  # type: ignore[arg-type]
            if validator.inverse_match or "pattern" in schema:
                verb = "not match" if validator.inverse_match else "match"
                note = f"Must {verb} the regular expression {pattern}"
                schema[NOTE] = f"{schema.get(NOTE, '')} {note}".strip()
            else:
                schema["pattern"] = pattern
    return others


def _shares_its_input(serializer: Any) -> bool:
    """Whether its list, or one of its fields, has code of its own that is given the whole of it."""
    parent: Any = type(serializer.parent)
    if isinstance(serializer.parent, serializers.ListSerializer) and input_usage(parent).opaque:
        return True
    return not all(
        field.read_only or module_of(field.get_value).startswith("rest_framework.")
        for field in serializer.fields.values()
    )


def _is_of_unknown_type(field: Any) -> bool:
    """Spectacular calls such a field a string, unless it has been told otherwise."""
    stock = next(
        each for each in type(field).__mro__ if each.__module__.startswith("rest_framework.")
    )
    is_declared = has_override(field, "field") or OpenApiSerializerFieldExtension.get_match(field)
    return stock is serializers.Field and not is_declared


def _is_nested(field: Any) -> bool:
    parent = field.parent
    return parent is not None and (isinstance(parent, serializers.Serializer) or _is_nested(parent))


def _with_json_types(field: Any, schema: JSON) -> JSON:
    """Given no type, clients send an object as JSON text, which would be stored as a string."""
    if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "type"}:
        return schema
    types = ["string"] if getattr(field, "binary", False) else list(_JSON_TYPES)
    if schema.pop("nullable", False) or field.allow_null:
        types.append("null")
    return {**schema, "anyOf": [{"type": name} for name in types]}


def _with_formats(field: Any, schema: JSON, formats: list[str], words: str) -> JSON:
    takes_iso = [each.lower() == ISO_8601 for each in formats]
    if all(takes_iso) and not hasattr(field, "timezone"):
        return {**schema, UNZONED: True} if isinstance(field, serializers.TimeField) else schema
    if not any(takes_iso):
        schema = {key: value for key, value in schema.items() if key not in ("format", "default")}
        schema[NOTE] = f"Write it as {words}."
    return {**schema, VERBATIM: True}


# All that an output schema keeps. Stored data need not meet the rules for new data.
STRUCTURE = {"$ref", "allOf", "description", "items", "properties", "type", "additionalProperties"}


def as_output(schema: JSON) -> JSON:
    """DRF writes null for any attribute that is None, and skips a field that is missing."""
    node = {k: v for k, v in schema.items() if k in STRUCTURE | {NOTE} and v not in ("", False)}
    return map_children(node, lambda child: or_null(as_output(child)) if child else child)


UNDECLARED: Any = object()

_lock = threading.RLock()

# These convert what they are given, so their output has the type that they declare. Others, such
# as a method field or a choice, pass on whatever the object holds.
_CONVERTING = {
    kind.to_representation
    for kind in (
        LabelField,
        serializers.BooleanField,
        serializers.CharField,
        serializers.DateField,
        serializers.DateTimeField,
        serializers.DecimalField,
        serializers.DictField,
        serializers.DurationField,
        serializers.FileField,
        serializers.FloatField,
        serializers.IntegerField,
        serializers.ListField,
        serializers.ListSerializer,
        serializers.ManyRelatedField,
        serializers.Serializer,
        serializers.StringRelatedField,
        serializers.TimeField,
    )
}
_UPLOADING = {serializers.FileField.to_internal_value, serializers.ImageField.to_internal_value}


class Inspector(AutoSchema):
    """Spectacular's mapping of fields, adjusted where a tool differs from a REST operation."""

    direction = "request"
    # One schema serves every tenant for as long as the process runs, so it lists no rows.
    has_live_choices = False
    takes_names = False  # Whether a label may stand for a choice, and a name for an id.

    def _get_serializer_name(
        self, serializer: Any, direction: Any, *args: Any, **kwargs: Any
    ) -> str:
        # By identity: two apps' serializers may share a name, and one class may vary its fields.
        kind, names = type(serializer), tuple(getattr(serializer, "fields", ()))
        identity = hash((kind, names, getattr(serializer, "partial", False), direction))
        return f"{kind.__name__}_{identity:x}"

    def _map_serializer(self, serializer: Any, direction: Any, *args: Any, **kwargs: Any) -> Any:
        schema = super()._map_serializer(serializer, direction, *args, **kwargs)  # type: ignore[no-untyped-call]
        if direction == "response" and not _converts(serializer):
            return {"description": "The shape is up to the serializer."}
        return with_raw_input(serializer, schema) if direction == "request" else schema

    def _map_serializer_field(self, field: Any, direction: Any, *args: Any, **kwargs: Any) -> Any:
        is_nested = isinstance(field, serializers.Field) and field.parent is not None
        in_serializer = is_nested and isinstance(field.parent, serializers.Serializer)
        if in_serializer and (field.read_only if direction == "request" else field.write_only):
            return None
        if direction == "request" and isinstance(field, serializers.FileField):
            if type(field).to_internal_value not in _UPLOADING:  # Such as one that takes base64.
                return {"type": "string", "description": str(field.help_text or "")}
            meta = self._get_serializer_field_meta(field, direction)  # type: ignore[no-untyped-call]
            return {**FILE_SCHEMA, **meta}
        schema = super()._map_serializer_field(field, direction, *args, **kwargs)  # type: ignore[no-untyped-call]
        if schema is None or not isinstance(field, serializers.Field):
            return schema
        takes_names = self.takes_names and direction == "request"
        if isinstance(field, serializers.ChoiceField):
            schema.get("items", {}).pop("description", None)
            schema |= {
                "description": str(field.help_text or ""),
                NOTE: describe_choices(field.choices),
            }
            if self.has_live_choices and not _has_fixed_choices(field):
                del schema[NOTE]
                schema.get("items", schema).pop("enum", None)
            elif takes_names:
                labels = [[value, str(label)] for value, label in field.choices.items()]
                schema.get("items", schema)[LABELS] = labels
        elif isinstance(field, serializers.PrimaryKeyRelatedField) and field.queryset is not None:
            options = field.queryset.model._meta
            schema[NOTE] = f"The id of the {options.verbose_name}."
            if takes_names and _takes_plain_id(field):
                schema = {k: v for k, v in schema.items() if k in ("description", "nullable")}
                schema |= id_or_name(field.queryset.model)
        elif takes_names and _takes_plain_slug(field):
            schema |= slug_or_name(field.queryset.model, field.slug_field)  # type: ignore[attr-defined]
        if direction == "response":
            kept = STRUCTURE if _converts(field) else {"description"}
            return {key: value for key, value in schema.items() if key in kept | {NOTE}}
        if field.style.get("input_type") == "password" or _sets_a_secret(field):
            schema["format"] = "password"
        return as_accepted(field, schema)

    def _insert_field_validators(self, field: Any, schema: Any) -> None:
        if self.direction == "request":
            field = copy.copy(field)
            field.validators = take_patterns(field.validators, schema)
            super()._insert_field_validators(field, schema)  # type: ignore[no-untyped-call]

    def json_schema(self, schema: JSON, direction: str = "request") -> JSON:
        """An OpenAPI schema, with the components it refers to, as a plain JSON Schema."""
        convert = as_input if direction == "request" else as_output
        return json_schema(schema, self.registry.build({}).get("schemas", {}), convert)

    def describe(self, serializer: Any, direction: str) -> JSON | None:
        """The schema of anything that @extend_schema takes as a request or a response."""
        self.registry, self.direction = ComponentRegistry(), direction
        schema, _ = self._get_request_for_media_type(serializer, direction)  # type: ignore[no-untyped-call]
        return None if schema is None else self.json_schema(schema, direction)

    def describe_field(self, field: Any) -> Any:
        """The OpenAPI schema of one serializer field's input."""
        return self._map_serializer_field(field, "request")

    def describe_variables(self, names: list[str]) -> list[JSON]:
        """The OpenAPI parameters for these URL variables."""
        return list(self._resolve_path_parameters(names))  # type: ignore[no-untyped-call]

    def describe_parameters(
        self: Any,
        variables: list[JSON],
        filters: list[JSON],
        paging: list[JSON],
        overrides: list[Any],
        *,
        is_list: bool,
    ) -> list[JSON]:
        """These OpenAPI parameters, in place of those that spectacular finds, once overridden."""
        self._is_list_view = lambda serializer=None: is_list
        self._resolve_path_parameters = lambda names: variables
        self._get_filter_parameters = lambda: filters
        self._get_pagination_parameters = lambda: paging
        self._get_format_parameters = list
        self.get_override_parameters = lambda: overrides
        return list(self._get_parameters())

    def make_paginator(self) -> Any:
        return self._get_paginator()  # type: ignore[no-untyped-call]

    def declared_by(self: Any, getter: str) -> Any:
        """What @extend_schema makes that method give, or UNDECLARED if it would only guess."""
        guesses = []

        def guess() -> Any:
            # A project's own AutoSchema may look into it, so it is what spectacular would give.
            guesses.append(type(self)._get_serializer(self))
            return guesses[-1]

        self._get_serializer = guess
        try:
            found = getattr(self, getter)()
        except Exception:
            if not guesses:
                raise
            return UNDECLARED
        finally:
            del self._get_serializer
        if not guesses:
            return found
        # The view's serializer, or a variant of it, says nothing about this action in particular.
        is_variant = isinstance(getattr(found, "child", found), type(guesses[-1]))
        if found is guesses[-1] or is_variant or getter == "get_response_serializers":
            return UNDECLARED
        return found


@contextmanager
def inspecting(view: Any, method: str, path: str = "/") -> Iterator[Any]:
    """An Inspector for the view, with its @extend_schema layers on top."""
    handler = getattr(view, getattr(view, "action", None) or method.lower(), None)
    declared = (
        getattr(handler, "kwargs", {}).get("schema"),
        inspect.getattr_static(type(view), "schema", None),
    )
    classes = [each if isinstance(each, type) else type(each) for each in declared]
    # The layers extend the project's default schema class, which need not be spectacular's.
    layers = [base for each in classes for base in each.__mro__ if _is_layer(base)]
    own = [each for each in classes if issubclass(each, AutoSchema)]
    bases = dict.fromkeys([*layers, *own, AutoSchema])
    inspector = _combine(list(bases))()
    inspector.view, inspector.method, inspector.registry = view, method.upper(), ComponentRegistry()
    inspector.path = inspector.path_regex = path
    inspector.path_prefix = ""
    # Spectacular collects warnings globally, where they would fail the project's own schema.
    with _lock, GENERATOR_STATS.silence():
        caches = GENERATOR_STATS._warn_cache, GENERATOR_STATS._error_cache
        before = [dict(cache) for cache in caches]
        try:
            yield inspector
        finally:
            for cache, saved in zip(caches, before, strict=True):
                cache.clear()
                cache.update(saved)


def _is_layer(base: type) -> bool:
    return base.__module__ == "drf_spectacular.utils" and base.__name__ == "ExtendedSchema"


def _combine(bases: list[type]) -> Any:
    """A class in which the layers come before AutoSchema, and AutoSchema before DRF's own."""
    leaves = [a for a in bases if not any(b is not a and issubclass(b, a) for b in bases)]
    foreign = [base for leaf in leaves for base in leaf.__mro__ if _is_foreign(base)]
    order = [*(leaf for leaf in leaves if leaf is not AutoSchema), AutoSchema]
    return type("Inspector", (Inspector, *order, *dict.fromkeys(foreign)), {})


def _is_foreign(base: type) -> bool:
    return not (_is_layer(base) or issubclass(base, AutoSchema) or base in AutoSchema.__mro__)


def _has_fixed_choices(field: Any) -> bool:
    """Whether they are those that its serializer's class or its model's field declares."""
    declared = getattr(field.parent, "_declared_fields", {}).get(field.field_name)
    if declared is not None:
        return bool(getattr(declared, "choices", None) == field.choices)
    return bool(field.choices) and _choices_of_column(field) == field.choices


def _choices_of_column(field: Any) -> dict[Any, Any]:
    """None of those that a function gives, as it may read them from the database."""
    model = getattr(getattr(field.parent, "Meta", None), "model", None)
    for column in model._meta.fields if model else ():
        if column.name == field.source and isinstance(column.choices, list):
            return dict(column.flatchoices)
    return {}


def _takes_plain_id(field: Any) -> bool:
    stock = serializers.PrimaryKeyRelatedField.to_internal_value
    is_declared = has_override(field, "field")
    return type(field).to_internal_value is stock and field.pk_field is None and not is_declared


def _takes_plain_slug(field: Any) -> bool:
    """A subclass may create the row that it does not find."""
    stock = serializers.SlugRelatedField.to_internal_value
    return type(field).to_internal_value is stock and field.queryset is not None


def _sets_a_secret(field: Any) -> bool:
    model = getattr(getattr(field.parent, "Meta", None), "model", None)
    return bool(model) and is_secret_path(model, (field.source or "").replace(".", "__"))


def _converts(field: Any) -> bool:
    kind: Any = field if isinstance(field, type) else type(field)
    if kind is getattr(serializers, "BigIntegerField", None):
        return not getattr(field, "coerce_to_string", api_settings.COERCE_BIGINT_TO_STRING)
    # One that builds its own fields may give the next caller other ones.
    builders = (kind.__init__, getattr(kind, "get_fields", kind.__init__))
    is_fixed = all(
        module_of(each).startswith(("rest_framework.", "mcp_tools.")) for each in builders
    )
    if issubclass(kind, serializers.Serializer) and not is_fixed:
        return False
    # With format=None, a date field passes on the object, and a duration is then a number.
    return kind.to_representation in _CONVERTING and getattr(field, "format", "") is not None
