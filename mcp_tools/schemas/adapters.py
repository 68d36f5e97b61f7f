"""Pydantic's validation and encoding of one type, with the few changes that a tool needs.

The changes are made to a copy of the type's core schema, so they reach every depth and leave the
project's own models alone. This is the only module that uses a private name of pydantic.
"""

import base64
import datetime
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from django.utils import timezone
from django.utils.functional import Promise
from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema, to_json

from mcp_tools.protocol import JSON
from mcp_tools.schemas.generator import (
    Change,
    Node,
    changed,
    innermost,
    json_schema_of,
    without_lazy_text,
)
from mcp_tools.schemas.problems import MAX_COLLECTED
from mcp_tools.schemas.validation import for_arguments, for_results

_NEVER_NULL = {
    "bool",
    "bytes",
    "decimal",
    "enum",
    "float",
    "int",
    "str",
    "uuid",
    "date",
    "datetime",
    "time",
    "timedelta",
    "dataclass",
    "dict",
    "list",
    "model",
    "set",
    "tuple",
    "typed-dict",
}


class Binary:
    """Bytes that are not UTF-8 text. They go to the serializer's fallback, which notes them."""

    def __init__(self, value: bytes) -> None:
        self.base64 = base64.urlsafe_b64encode(value).decode()


def encoding(node: Node, original: Node, config: dict[str, Any], *, is_promised: bool) -> Node:
    """One part of a core schema, with the serializer that it needs."""
    kind = node["type"]
    if kind == "default" and _may_be_lazy(node):
        lazy = core_schema.wrap_serializer_function_ser_schema(_text, schema=node["schema"])
        return {**node, "schema": core_schema.any_schema(serialization=lazy)}
    if "serialization" in node:
        return node
    is_utf8 = config.get("ser_json_bytes", "utf8") == "utf8"
    if kind == "any" and is_utf8:
        return {**node, "serialization": core_schema.plain_serializer_function_ser_schema(_binary)}
    if kind == "bytes" and is_utf8:
        return {**node, "serialization": core_schema.wrap_serializer_function_ser_schema(_bytes)}
    if kind == "datetime" and is_promised and node.get("tz_constraint") != "naive":
        return {**node, "serialization": core_schema.wrap_serializer_function_ser_schema(_moment)}
    if kind == "dataclass" and is_promised:
        fields = node["schema"].get("fields", ())
        names = [field["name"] for field in fields if _is_never_null(field["schema"])]
        check = core_schema.wrap_serializer_function_ser_schema(
            partial(_filled, node["cls"], names)
        )
        return {**node, "serialization": check}
    return node


def _is_never_null(node: Node) -> bool:
    if node["type"] == "default":
        return node.get("default", ...) is not None and _is_never_null(node["schema"])
    return node["type"] in _NEVER_NULL


def _filled(shape: type, names: list[str], value: Any, encode: Callable[[Any], Any]) -> Any:
    """Nothing validates an instance of a dataclass, and pydantic writes null for any None."""
    if isinstance(value, shape):
        for name in names:
            if getattr(value, name) is None:
                raise TypeError(f"{shape.__name__}.{name} is None. Add '| None' to its type.")
    return encode(value)


def _may_be_lazy(node: Node) -> bool:
    if "default_factory" in node:
        return bool(node["schema"]["type"] == "str")
    return _has_lazy_text(node.get("default"))


def _has_lazy_text(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_lazy_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Promise)


def _text(value: Any, encode: Callable[[Any], Any]) -> Any:
    return encode(without_lazy_text(value))


def _bytes(value: Any, encode: Callable[[Any], Any]) -> Any:
    return _binary(value) if isinstance(value, bytes) else encode(value)


def _binary(value: Any) -> Any:
    """A model would decode bytes as UTF-8, which most of them are not."""
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return bytes(value).decode()
        except UnicodeDecodeError:
            return Binary(bytes(value))
    if type(value) is dict:
        return {key: _binary(each) for key, each in value.items()}
    return type(value)(map(_binary, value)) if type(value) in (list, tuple) else value


def _moment(value: Any, encode: Callable[[Any], Any]) -> Any:
    """The date-time format demands an offset."""
    if isinstance(value, datetime.datetime) and timezone.is_naive(value):
        value = timezone.make_aware(value)
    return encode(value)


T = TypeVar("T")


class Adapter:
    def __init__(self, annotation: Any) -> None:
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        adapter.rebuild()  # For a model that defers its build.
        self._core: Node = adapter.core_schema
        self._definitions = {each["ref"]: each for each in self._core.get("definitions", ())}

    def schema(self, mode: JsonSchemaMode = "validation") -> JSON:
        return json_schema_of(self._core, mode)

    def validate_arguments(self, arguments: JSON, size: int, context: Any = None) -> Any:
        """In a large input, only the first bad item of each list is reported."""
        validator = self._for_arguments if size <= MAX_COLLECTED else self._for_many_arguments
        # JSON mode, so that a strict model still takes a date as text.
        return validator.validate_json(to_json(arguments), context=context)

    def validate_result(self, value: Any, **options: Any) -> Any:
        return self._for_results.validate_python(value, from_attributes=True, **options)

    def validate_columns(self, value: Any, **options: Any) -> Any:
        """For what a Django instance holds, which is converted to whatever the shape declares."""
        return self._for_columns.validate_python(value, from_attributes=True, **options)

    def dump(self, value: Any, *, is_promised: bool = False, **options: Any) -> Any:
        """As JSON data. With `is_promised`, it also keeps to the schema that was published."""
        serializer = self._for_promises if is_promised else self._serializer
        return serializer.to_python(value, mode="json", by_alias=True, **options)

    @cached_property
    def _for_arguments(self) -> SchemaValidator:
        return self._validator(for_arguments, fail_fast=False)

    @cached_property
    def _for_many_arguments(self) -> SchemaValidator:
        return self._validator(for_arguments, fail_fast=True)

    @cached_property
    def _for_results(self) -> SchemaValidator:
        return self._validator(for_results, may_rewrite=False)

    @cached_property
    def _for_columns(self) -> SchemaValidator:
        return self._validator(for_results, may_rewrite=True)

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        return self._build(SchemaSerializer, partial(encoding, is_promised=False))

    @cached_property
    def _for_promises(self) -> SchemaSerializer:
        return self._build(SchemaSerializer, partial(encoding, is_promised=True))

    def _validator(self, change: Callable[..., Node], **options: bool) -> SchemaValidator:
        change = partial(change, definitions=self._definitions, **options)
        return self._build(SchemaValidator, change)

    def _build(self, kind: Callable[..., T], change: Change) -> T:
        config = innermost(self._core, self._definitions).get("config")
        # Otherwise each model inside would bring the validator that its class already has.
        return kind(changed(self._core, change, {}), config, _use_prebuilt=False)


@cache
def adapter_for(shape: Any) -> Adapter:
    return Adapter(shape)
