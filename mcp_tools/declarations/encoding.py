"""How the fields of a result are written, where pydantic's own way would fail or mislead."""

import base64
import datetime
from collections.abc import Callable
from functools import partial
from typing import Any

from django.utils import timezone
from django.utils.functional import Promise
from pydantic_core import core_schema

from mcp_tools.declarations.core_schemas import Node
from mcp_tools.declarations.generator import without_lazy_text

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
