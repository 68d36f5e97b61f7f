"""From drf-spectacular's schema of a field to the JSON Schema of what the field really takes."""

from decimal import Decimal
from typing import Any

from django.core.validators import RegexValidator, URLValidator
from drf_spectacular.drainage import has_override
from drf_spectacular.extensions import OpenApiSerializerFieldExtension
from rest_framework import ISO_8601, serializers
from rest_framework.settings import api_settings
from rest_framework.utils import humanize_datetime

from mcp_tools.drf.sources import input_usage
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import map_children
from mcp_tools.schemas.arguments import FILE_SCHEMA
from mcp_tools.schemas.json_schema import DECIMAL, NOTE, UNZONED, VERBATIM, pattern_of

# Each kind of field, the setting for its formats, and how to put those in words.
_TEMPORAL = (
    (serializers.DateTimeField, "DATETIME_INPUT_FORMATS", humanize_datetime.datetime_formats),
    (serializers.DateField, "DATE_INPUT_FORMATS", humanize_datetime.date_formats),
    (serializers.TimeField, "TIME_INPUT_FORMATS", humanize_datetime.time_formats),
)
_JSON_TYPES = ("object", "array", "string", "number", "boolean")


def as_accepted(field: Any, schema: JSON) -> JSON:
    if isinstance(field, serializers.DecimalField):
        if "pattern" in schema:
            schema["pattern"] = schema["pattern"].replace(r"\d", "[0-9]")
        return {**schema, DECIMAL: True}
    if isinstance(field, serializers.JSONField):
        return _with_json_types(field, schema)
    if schema.get("type") == "string" and _is_of_unknown_type(field):
        return _with_json_types(field, {k: v for k, v in schema.items() if k != "type"})
    for kind, setting, in_words in _TEMPORAL:
        if isinstance(field, kind):
            formats = getattr(field, "input_formats", getattr(api_settings, setting))
            return _with_formats(field, schema, formats, in_words(formats))
    return schema


def with_raw_input(serializer: Any, schema: JSON) -> JSON:
    """Add what a serializer reads besides its fields, such as the id of a row that exists."""
    if not isinstance(serializer, serializers.Serializer) or "properties" not in schema:
        return schema
    usage = input_usage(type(serializer))
    others: JSON = {key: {} for key in usage.keys["body"] if key not in schema["properties"]}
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
        field.read_only or field.get_value.__module__.startswith("rest_framework.")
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
_OPENAPI_ONLY = {"example", "externalDocs", "readOnly", "writeOnly", "x-spec-enum-id", "xml"}


def as_input(schema: JSON) -> JSON:
    node = {k: v for k, v in map_children(schema, as_input).items() if k not in _OPENAPI_ONLY}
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
    if node.get("format") == "time":
        node[NOTE] = "A time of day, as HH:MM:SS."
    if node.get("format") in ("time", "double", "float", "int64"):
        del node["format"]
    return _or_null(node) if node.pop("nullable", False) else node


def as_output(schema: JSON) -> JSON:
    """DRF writes null for any attribute that is None, and skips a field that is missing."""
    node = {k: v for k, v in schema.items() if k in STRUCTURE | {NOTE} and v not in ("", False)}
    return map_children(node, lambda child: _or_null(as_output(child)) if child else child)


def _or_null(node: JSON) -> JSON:
    notes = {key: node[key] for key in ("default", "description", NOTE) if key in node}
    rest = {key: value for key, value in node.items() if key not in notes}
    return {"anyOf": [rest, {"type": "null"}], **notes} if rest else node
