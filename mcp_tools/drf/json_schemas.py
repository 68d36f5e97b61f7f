"""OpenAPI's dialect of schema, as the JSON Schema that a tool publishes."""

from decimal import Decimal

from mcp_tools.declarations.schemas import DECIMAL, NOTE
from mcp_tools.declarations.uploads import FILE_SCHEMA
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import map_children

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
