"""What a serializer's field really takes, where drf-spectacular says something else."""

from typing import Any

from django.core.validators import RegexValidator, URLValidator
from rest_framework import ISO_8601, serializers
from rest_framework.settings import api_settings
from rest_framework.utils import humanize_datetime

from mcp_tools.declarations.schemas import DECIMAL, NOTE, UNZONED, VERBATIM, pattern_of
from mcp_tools.protocol import JSON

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
    for kind, setting, in_words in _TEMPORAL:
        if isinstance(field, kind):
            formats = getattr(field, "input_formats", getattr(api_settings, setting))
            return _with_formats(field, schema, formats, in_words(formats))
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


def _with_json_types(field: Any, schema: JSON) -> JSON:
    """Given no type, clients send an object as JSON text, which would be stored as a string."""
    if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "type"}:
        return schema
    types = ["string"] if field.binary else list(_JSON_TYPES)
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
