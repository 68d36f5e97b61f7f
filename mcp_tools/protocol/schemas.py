"""Walking a JSON Schema, and making it plain enough for every client.

simplify() never changes which values a schema accepts. portable() only ever accepts more, apart
from null, which callers then express by leaving the argument out.
"""

from collections.abc import Callable, Iterator
from typing import Any

from mcp_tools.protocol import JSON

ALL_TYPES = frozenset({"array", "boolean", "integer", "null", "number", "object", "string"})

# Keywords whose value is one schema, a list of them, or a mapping of names to them.
_ONE = {
    "additionalProperties",
    "contains",
    "contentSchema",
    "else",
    "if",
    "items",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
}
_MANY = {"allOf", "anyOf", "oneOf", "prefixItems"}
_NAMED = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}
_ANNOTATIONS = {"default", "deprecated", "description", "examples", "readOnly", "writeOnly"}
_COMPOSITIONS = {"$ref", "allOf", "anyOf", "if", "not", "oneOf"}
_PYTHON_TYPES = {
    bool: "boolean",
    dict: "object",
    int: "integer",
    list: "array",
    str: "string",
    type(None): "null",
}


def type_of(value: Any) -> str:
    return "number" if isinstance(value, float) else _PYTHON_TYPES[type(value)]


def types_of(schema: JSON) -> frozenset[str]:
    """The JSON types that a schema without compositions allows."""
    if "type" in schema:
        return frozenset([schema["type"]] if isinstance(schema["type"], str) else schema["type"])
    if values := choices_of(schema):
        return frozenset(map(type_of, values))
    return ALL_TYPES


def choices_of(schema: JSON) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def map_children(schema: JSON, change: Callable[[JSON], JSON]) -> JSON:
    """A copy with `change` applied to each direct subschema, and never to data or field names."""

    def one(child: Any) -> Any:
        return change(child) if isinstance(child, dict) else child

    copy = dict(schema)
    for key, value in schema.items():
        if key in _ONE:
            copy[key] = one(value)
        elif key in _MANY:
            copy[key] = [one(child) for child in value]
        elif key in _NAMED:
            copy[key] = {name: one(child) for name, child in value.items()}
    return copy


def subschemas(schema: JSON) -> Iterator[JSON]:
    """The schema itself and every schema inside it."""
    yield schema
    for key, value in schema.items():
        if key in _ONE:
            children = [value]
        elif key in _MANY:
            children = value
        elif key in _NAMED:
            children = value.values()
        else:
            continue
        for child in children:
            if isinstance(child, dict):
                yield from subschemas(child)


def branches(schema: Any, root: JSON, seen: tuple[str, ...] = ()) -> Iterator[JSON]:
    """The alternatives of a schema, with unions opened and local references followed."""
    if not isinstance(schema, dict):
        yield {}
    elif (reference := schema.get("$ref")) and reference not in seen:
        target = root if reference == "#" else root.get("$defs", {}).get(_name(reference))
        yield from branches(target, root, (*seen, reference))
    elif "type" not in schema and (options := schema.get("anyOf") or schema.get("oneOf")):
        for option in options:
            yield from branches(option, root, seen)
    else:
        yield schema


def simplify(schema: JSON) -> JSON:
    """Inline references, drop titles and fold null. Only recursive definitions stay in $defs."""
    definitions = schema.get("$defs", {})
    recursive = [name for name in definitions if name in _reachable(name, definitions)]

    def visit(node: JSON) -> JSON:
        node = map_children(_without(node, "$defs", "title", "discriminator"), visit)
        if "$ref" in node and _name(node["$ref"]) not in recursive:
            node = _merge(visit(definitions[_name(node["$ref"])]), _without(node, "$ref"))
        if len(node.get("allOf", ())) == 1 and isinstance(node["allOf"][0], dict):
            node = _merge(node["allOf"][0], _without(node, "allOf"))
        return _complete(_fold_null(node))

    plain = visit(schema)
    if "$ref" in plain:  # Clients need to see an object at the top, even of a recursive schema.
        plain = _merge(visit(definitions[_name(plain["$ref"])]), _without(plain, "$ref"))
    if recursive:
        plain["$defs"] = {name: visit(definitions[name]) for name in recursive}
    return plain


def portable(schema: JSON) -> JSON:
    """Remove type lists, non-text enums and exclusive bounds, which some clients refuse."""
    node, notes = _without(map_children(schema, portable), "const", "enum"), []
    if choices := [value for value in choices_of(schema) if value is not None]:
        if all(isinstance(value, str) for value in choices):
            node["enum"] = choices
        else:
            notes.append(f"One of: {', '.join(map(str, choices))}.")
    node = inclusive(described(node, *notes))
    if isinstance(node.get("type"), list):
        first, *others = [name for name in node["type"] if name != "null"] or ["null"]
        node["type"] = first
        if others:
            node["anyOf"] = [{"type": name} for name in (node.pop("type"), *others)]
        if node.get("default", ...) is None:
            del node["default"]
    return node


def inclusive(schema: JSON) -> JSON:
    """With each exclusive bound as an inclusive one, and in words where that allows more."""
    node, notes = dict(schema), []
    for exclusive, keyword, step, tighter, words in (
        ("exclusiveMinimum", "minimum", 1, max, "Greater than"),
        ("exclusiveMaximum", "maximum", -1, min, "Less than"),
    ):
        if (bound := node.pop(exclusive, None)) is None:
            continue
        if isinstance(bound, int) and types_of(node) <= {"integer", "null"}:
            bound += step
        else:
            notes.append(f"{words} {bound}.")
        node[keyword] = tighter(bound, node.get(keyword, bound))
    return described(node, *notes)


def described(schema: JSON, *notes: str) -> JSON:
    """The schema with more sentences at the end of its description."""
    text = " ".join(map(str, filter(None, (schema.get("description"), *notes))))
    return {**schema, "description": text} if text else schema


def _name(reference: str) -> str:
    return reference.rpartition("/")[2]


def _without(schema: JSON, *keys: str) -> JSON:
    return {key: value for key, value in schema.items() if key not in keys}


def _reachable(start: str, definitions: JSON) -> set[str]:
    found: set[str] = set()
    waiting = [start]
    while waiting:
        nodes = subschemas(definitions[waiting.pop()])
        names = {_name(node["$ref"]) for node in nodes if "$ref" in node} - found
        found |= names
        waiting += names
    return found


def _merge(inner: JSON, outer: JSON) -> JSON:
    """One schema that means both, flat unless their keywords would interfere."""
    own = outer.keys() - _ANNOTATIONS
    if own & (inner.keys() | _ONE | _MANY | _NAMED):
        return {**outer, "allOf": [inner, *outer.get("allOf", ())]}
    merged, text = {**inner, **outer}, str(inner.get("description", ""))
    return merged if text in str(merged.get("description", "")) else described(merged, text)


def _fold_null(node: JSON) -> JSON:
    options = node.get("anyOf", ())
    others = [option for option in options if option != {"type": "null"}]
    if len(options) != 2 or len(others) != 1:
        return node
    (other,) = others
    if not isinstance(other, dict) or "type" not in other or other.keys() & _COMPOSITIONS:
        return node
    nullable = {
        **_without(other, "const"),
        "type": [*sorted(types_of(other) - {"null"}), "null"],
    }
    if choices := choices_of(other):
        nullable["enum"] = choices if None in choices else [*choices, None]
    return _merge(nullable, _without(node, "anyOf"))


def _complete(node: JSON) -> JSON:
    if "type" in node and "object" in types_of(node):
        node = {**node, "properties": node.get("properties", {})}
    if "type" in node and "array" in types_of(node):
        node = {**node, "items": node.get("items", {})}
    return node
