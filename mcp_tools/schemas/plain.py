"""The parameters for which a value of the right type needs no tidying, as most are."""

from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, types_of
from mcp_tools.schemas.json_schema import ALIASES, HOLDERS, KEYS, NOTE

_TYPES: dict[str, type] = {"boolean": bool, "integer": int, "string": str}
# Keywords that only describe a value, or that only validation reads.
_INERT = {"type", "title", "description", "default", "examples", NOTE, "enum", "const"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"}


def plain_parameters(schema: JSON) -> dict[str, type]:
    """Each such parameter of an input schema, with its type."""
    if schema.keys() & {ALIASES, HOLDERS, KEYS}:
        return {}
    fields = schema.get("properties", {}).items()
    return {name: kind for name, field in fields if (kind := _plain_type(field, schema))}


def _plain_type(field: JSON, root: JSON) -> type | None:
    options = list(branches(field, root))
    types = {name for option in options for name in types_of(option)} - {"null"}
    if len(types) != 1 or any(option.keys() - _INERT - _BOUNDS for option in options):
        return None
    return _TYPES.get(types.pop())
