"""Schemas for serializers and actions, from drf-spectacular, whatever the project's settings."""

import copy
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from drf_spectacular.drainage import GENERATOR_STATS
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.plumbing import ComponentRegistry
from rest_framework import serializers
from rest_framework.settings import api_settings

from mcp_tools.declarations.results import jsonable
from mcp_tools.declarations.schemas import DECIMAL, NOTE, describe_choices, plain_schema
from mcp_tools.drf import fields
from mcp_tools.drf.files import FILE_SCHEMA
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import map_children

_lock = threading.RLock()

# These convert what they are given, so their output has the type that they declare. Others, such
# as a method field or a choice, pass on whatever the object holds.
_CONVERTING = {
    kind.to_representation
    for kind in (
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
# All that an output schema keeps. Stored data need not meet the rules for new data.
_STRUCTURE = {"$ref", "allOf", "description", "items", "properties", "type", "additionalProperties"}
_OPENAPI_ONLY = {"example", "externalDocs", "readOnly", "writeOnly", "x-spec-enum-id", "xml"}


class Inspector(AutoSchema):
    """Spectacular's mapping of fields, adjusted where a tool differs from a REST operation."""

    def _get_serializer_name(
        self, serializer: Any, direction: Any, *args: Any, **kwargs: Any
    ) -> str:
        # By identity: two apps' serializers may share a name, and one class may vary its fields.
        names = hash(tuple(getattr(serializer, "fields", ())))
        partial = getattr(serializer, "partial", False)
        return (
            f"{type(serializer).__name__}_{hash((type(serializer), names, partial, direction)):x}"
        )

    def _map_serializer(self, serializer: Any, direction: Any, *args: Any, **kwargs: Any) -> Any:
        schema = super()._map_serializer(serializer, direction, *args, **kwargs)  # type: ignore[no-untyped-call]
        if direction == "response" and not _converts(serializer):
            return {"description": "The shape is up to the serializer."}
        return fields.with_raw_input(serializer, schema) if direction == "request" else schema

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
        if isinstance(field, serializers.ChoiceField):
            schema.get("items", {}).pop("description", None)
            schema |= {
                "description": str(field.help_text or ""),
                NOTE: describe_choices(field.choices),
            }
        elif isinstance(field, serializers.PrimaryKeyRelatedField) and field.queryset is not None:
            schema[NOTE] = f"The id of the {field.queryset.model._meta.verbose_name}."
        if direction == "response":
            kept = _STRUCTURE if _converts(field) else {"description"}
            return {key: value for key, value in schema.items() if key in kept | {NOTE}}
        if field.style.get("input_type") == "password":
            schema["format"] = "password"
        return fields.as_accepted(field, schema)

    def _insert_field_validators(self, field: Any, schema: Any) -> None:
        if self.direction == "request":
            field = copy.copy(field)
            field.validators = fields.take_patterns(field.validators, schema)
            super()._insert_field_validators(field, schema)  # type: ignore[no-untyped-call]

    direction = "request"

    def json_schema(self, schema: JSON, direction: str = "request") -> JSON:
        """An OpenAPI schema, with the components it refers to, as a plain JSON Schema."""
        convert = _as_input if direction == "request" else _as_output
        components = self.registry.build({}).get("schemas", {})
        definitions = {name: convert(each) for name, each in components.items()}
        return plain_schema(jsonable({**convert(schema), "$defs": definitions}))

    def describe(self, serializer: Any, direction: str) -> JSON | None:
        """The schema of anything that @extend_schema takes as a request or a response."""
        self.registry, self.direction = ComponentRegistry(), direction
        schema, _ = self._get_request_for_media_type(serializer, direction)  # type: ignore[no-untyped-call]
        return None if schema is None else self.json_schema(schema, direction)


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


def _converts(field: Any) -> bool:
    kind: Any = field if isinstance(field, type) else type(field)
    if kind is getattr(serializers, "BigIntegerField", None):
        return not getattr(field, "coerce_to_string", api_settings.COERCE_BIGINT_TO_STRING)
    # One that builds its own fields may give the next caller other ones.
    builders = (kind.__init__, getattr(kind, "get_fields", kind.__init__))
    is_fixed = all(
        each.__module__.startswith(("rest_framework.", "mcp_tools.")) for each in builders
    )
    if issubclass(kind, serializers.Serializer) and not is_fixed:
        return False
    # With format=None, a date field passes on the object, and a duration is then a number.
    return kind.to_representation in _CONVERTING and getattr(field, "format", "") is not None


def _as_input(schema: JSON) -> JSON:
    node = {k: v for k, v in map_children(schema, _as_input).items() if k not in _OPENAPI_ONLY}
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        node |= {k: float(node[k]) for k in (exclusive, bound) if isinstance(node.get(k), Decimal)}
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive):
            node[exclusive] = node.pop(bound)
        if abs(node.get(bound, 0)) >= 2**63 - 1:  # A column's range tells the model nothing.
            del node[bound]
    if not node.get("description"):
        node.pop("description", None)
    if node.get("format") == "binary":
        node = {key: value for key, value in node.items() if key != "format"} | FILE_SCHEMA
    if node.get("format") == "decimal":
        node[DECIMAL] = True
    if "oneOf" in node:  # Spectacular's alternatives can overlap, as "anything or null" does.
        node["anyOf"] = node.pop("oneOf")
    if node.get("format") in ("time", "double", "float", "int64"):
        node[NOTE] = "A time of day, as HH:MM:SS." if node.pop("format") == "time" else ""
    return _or_null(node) if node.pop("nullable", False) else node


def _as_output(schema: JSON) -> JSON:
    """DRF writes null for any attribute that is None, and skips a field that is missing."""
    node = {k: v for k, v in schema.items() if k in _STRUCTURE | {NOTE} and v not in ("", False)}
    return map_children(node, lambda child: _or_null(_as_output(child)) if child else child)


def _or_null(node: JSON) -> JSON:
    notes = {key: node[key] for key in ("default", "description", NOTE) if key in node}
    rest = {key: value for key, value in node.items() if key not in notes}
    return {"anyOf": [rest, {"type": "null"}], **notes} if rest else node
