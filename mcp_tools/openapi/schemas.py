"""OpenAPI's schemas as a tool's, and converting the values that they describe."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from mcp_tools.exceptions import InvalidArguments
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, map_children, type_of, types_of
from mcp_tools.schemas.arguments import closest
from mcp_tools.schemas.errors import Misfit, Path, dotted
from mcp_tools.schemas.json_schema import DECIMAL, NOTE, plain_schema
from mcp_tools.schemas.results import jsonable
from mcp_tools.schemas.values import FILE_SCHEMA, is_file, upload

_OPENAPI_ONLY = {"example", "externalDocs", "readOnly", "writeOnly", "x-spec-enum-id", "xml"}


def as_input(schema: JSON) -> JSON:
    node = {k: v for k, v in map_children(schema, as_input).items() if k not in _OPENAPI_ONLY}
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        node |= {k: float(node[k]) for k in (exclusive, bound) if isinstance(node.get(k), Decimal)}
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive):
            node[exclusive] = node.pop(bound)
        if abs(node.get(bound, 0)) >= 2**63 - 1:  # A column's range tells the model nothing.
            del node[bound]
    if "$ref" in node:
        node["$ref"] = node["$ref"].replace("#/components/schemas/", "#/$defs/")
    if not node.get("description"):
        node.pop("description", None)
    if node.get("format") == "binary":
        node = {key: value for key, value in node.items() if key != "format"} | FILE_SCHEMA
    if node.get("format") == "decimal":
        node[DECIMAL] = True
    if "oneOf" in node:  # Alternatives can overlap, as "anything or null" does.
        node["anyOf"] = node.pop("oneOf")
    if node.get("format") == "time":
        node[NOTE] = "A time of day, as HH:MM:SS."
    if node.get("format") in ("time", "double", "float", "int64"):
        del node["format"]
    return or_null(node) if node.pop("nullable", False) else node


def json_schema(schema: JSON, components: JSON, convert: Callable[[JSON], JSON] = as_input) -> JSON:
    """An OpenAPI schema, with the components that it refers to, as a plain JSON Schema."""
    definitions = {name: convert(each) for name, each in components.items()}
    # A choice may be any object, such as a time zone. Forms and serializers match it by str().
    return plain_schema(jsonable({**convert(schema), "$defs": definitions}, fallback=str))


def or_null(node: JSON) -> JSON:
    notes = {key: node[key] for key in ("default", "description", NOTE) if key in node}
    rest = {key: value for key, value in node.items() if key not in notes}
    return {"anyOf": [rest, {"type": "null"}], **notes} if rest else node


def without_null(schema: JSON) -> JSON:
    """A query has no null, so to offer one would suggest that it finds the rows with no value."""
    schema = {key: value for key, value in schema.items() if key != "nullable"}
    if isinstance(schema.get("type"), list):
        types = [name for name in schema["type"] if name != "null"]
        schema["type"] = types[0] if len(types) == 1 else types
    if "anyOf" in schema:
        schema["anyOf"] = [each for each in schema["anyOf"] if each != {"type": "null"}]
    if "enum" in schema:
        schema["enum"] = [choice for choice in schema["enum"] if choice is not None]
    if isinstance(schema.get("items"), dict):
        schema["items"] = without_null(schema["items"])
    return schema


def with_uploads(value: Any, schema: JSON) -> Any:
    """The value with an UploadedFile wherever the schema has a file."""

    def convert(value: Any, option: JSON, path: Path) -> Any:
        return upload(value) if is_file(option) else NotImplemented

    return converted(value, schema, schema, convert)


def converted(
    value: Any, schema: Any, root: JSON, convert: Callable[[Any, JSON, Path], Any], path: Path = ()
) -> Any:
    """`convert` is offered each value with its schema, and gives NotImplemented to pass."""
    options = list(branches(schema, root))
    if isinstance(value, dict):
        options = closest(value, options)[:1] or options
    else:
        kinds = {type_of(value), "number"} if type(value) is int else {type_of(value)}
        options = [each for each in options if kinds & types_of(each)] or options
    for option in options if value is not None else ():
        fields, others = option.get("properties", {}), option.get("additionalProperties")
        if isinstance(value, list) and "items" in option:
            return [converted(item, option["items"], root, convert, path) for item in value]
        try:
            if (result := convert(value, option, path)) is not NotImplemented:
                return result
        except Misfit as misfit:
            raise InvalidArguments([f"{dotted(path)}: {misfit}"]) from None
        if isinstance(value, dict) and (fields or isinstance(others, dict)):
            return {
                key: converted(item, fields.get(key, others), root, convert, (*path, key))
                for key, item in value.items()
            }
    return value
