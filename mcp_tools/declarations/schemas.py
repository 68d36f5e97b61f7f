"""JSON Schemas for Python types, by way of pydantic, and validation against raw schemas."""

import operator
import sys
import types
import typing
from collections.abc import Callable
from functools import cache, reduce
from typing import Any, get_args, get_origin

import typing_extensions
from django.db.models import Choices
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import core_schema

from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import described, map_children, simplify

# Holds a sentence that must outlive the description which a field gives to its type.
NOTE = "x-note"
TIME_OF_DAY, LOCAL_MOMENT = r"^\d\d:\d\d", r"^\d{4}-\d\d-\d\d"


class _Generator(GenerateJsonSchema):
    """Django's choice labels, and no claim that a real value could break."""

    def enum_schema(self, schema: core_schema.EnumSchema) -> JSON:
        result = super().enum_schema(schema)
        if issubclass(schema["cls"], Choices):
            result[NOTE] = describe_choices({item.value: item.label for item in schema["members"]})
        return result

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JSON:
        # Some pydantic versions add a pattern which "2E-8", their own output, does not match.
        if self.mode == "serialization":
            return {"type": "string"}
        return {"anyOf": [super().decimal_schema(schema)["anyOf"][0], {"type": "string"}]}

    def json_or_python_schema(self, schema: core_schema.JsonOrPythonSchema) -> JSON:
        result = super().json_or_python_schema(schema)
        # Secret[...], unlike SecretStr, leaves no mark on its schema for redaction to find.
        serializer = getattr(schema.get("serialization", {}).get("function"), "__name__", "")
        is_secret = self.mode == "validation" and serializer == "_serialize_secret"
        return {**result, "format": "password"} if is_secret else result

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JSON:
        if schema.get("tz_constraint") == "naive":
            return {"type": "string", "pattern": LOCAL_MOMENT, NOTE: "ISO 8601, without an offset."}
        return super().datetime_schema(schema)

    def time_schema(self, schema: core_schema.TimeSchema) -> JSON:
        # The "time" format demands an offset, and Django's times have none.
        return {"type": "string", "pattern": TIME_OF_DAY, NOTE: "A time of day, as HH:MM:SS."}


def describe_choices(choices: dict[Any, Any]) -> str:
    """The labels that say more than their values do."""
    labels = [
        f"{value} = {label}"
        for value, label in choices.items()
        if str(label).casefold() != str(value).replace("_", " ").casefold()
    ]
    return f"({'; '.join(labels)})" if labels else ""


def plain_schema(schema: JSON) -> JSON:
    def fold_notes(node: JSON) -> JSON:
        node = map_children(node, fold_notes)
        note = node.pop(NOTE, "")
        if "description" in node:  # It may be lazy.
            node["description"] = str(node["description"])
        return described(node, note)

    return fold_notes(simplify(schema))


def schema_of(adapter: TypeAdapter[Any], mode: JsonSchemaMode = "validation") -> JSON:
    return plain_schema(adapter.json_schema(mode=mode, schema_generator=_Generator))


def raw_validator(schema: JSON) -> Callable[[Any], list[str]]:
    """A function that lists a value's problems. Raises ValueError if the schema is invalid."""
    # Imported late: few projects have a raw schema, and every command would pay for it.
    import jsonschema
    from referencing import Registry

    dialect = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        dialect.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"the JSON Schema is invalid: {error.message}.") from None
    validator = dialect(schema, registry=Registry())  # An empty registry never fetches a $ref.
    return lambda value: [
        f"{'.'.join(map(str, error.absolute_path)) or 'arguments'}: {error.message}"
        for error in validator.iter_errors(value)
    ]


def readable(annotation: Any) -> Any:
    """The annotation as pydantic can read it: on Python 3.11 it refuses typing.TypedDict."""
    if sys.version_info < (3, 12) and typing.is_typeddict(annotation):
        return _rebuild_typed_dict(annotation)
    arguments = get_args(annotation)
    changed = tuple(map(readable, arguments))
    if all(map(operator.is_, arguments, changed)):
        return annotation
    origin = get_origin(annotation)
    if origin is types.UnionType:
        return reduce(operator.or_, changed)
    return origin[changed if len(changed) > 1 else changed[0]]


def typed_dict(name: str, fields: dict[str, Any], *, extras: Any = None) -> Any:
    options = {} if extras is None else {"extra_items": extras}
    return typing_extensions.TypedDict(name, fields, **options)  # type: ignore[operator]


@cache
def _rebuild_typed_dict(original: Any) -> Any:
    fields = {}
    for name, hint in typing.get_type_hints(original, include_extras=True).items():
        fields[name] = readable(hint)
        if get_origin(hint) not in (typing.Required, typing.NotRequired):
            optional = name in original.__optional_keys__
            fields[name] = typing.NotRequired[fields[name]] if optional else fields[name]
    rebuilt = typed_dict(original.__name__, fields)
    rebuilt.__doc__ = original.__doc__
    return rebuilt
