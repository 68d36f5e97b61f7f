"""Reading and copying a core schema, which is pydantic's own description of a type."""

from collections.abc import Callable
from typing import Any

from mcp_tools.protocol import JSON

Node = Any  # A part of a core schema.
Definitions = dict[str, Node]  # What each reference in a core schema stands for.
# Gets a copy whose parts are changed, the original, and the config that applies to it.
Change = Callable[[Node, Node, JSON], Node]

CONTAINERS = ("dict", "frozenset", "list", "set", "tuple")
WITH_FIELDS = ("dataclass-args", "model-fields", "typed-dict")

# The keys under which a node holds other nodes.
_PARTS = {
    "arguments_schema",
    "choices",
    "computed_fields",
    "definitions",
    "extras_schema",
    "fields",
    "items_schema",
    "json_schema",
    "keys_schema",
    "lax_schema",
    "python_schema",
    "return_schema",
    "schema",
    "steps",
    "strict_schema",
    "values_schema",
}


def changed(part: Any, change: Change, config: JSON) -> Any:
    """A copy with `change` applied to every node, from the innermost outwards."""
    if isinstance(part, list | tuple):
        return type(part)(changed(each, change, config) for each in part)
    if not isinstance(part, dict):
        return part
    if not isinstance(part.get("type"), str):  # Fields or members, by name.
        return {key: changed(each, change, config) for key, each in part.items()}
    config = part.get("config", config)
    node = part | {key: changed(part[key], change, config) for key in _PARTS & part.keys()}
    if "schema" in (serialization := part.get("serialization", {})):
        node["serialization"] = {
            **serialization,
            "schema": changed(serialization["schema"], change, config),
        }
    return change(node, part, config)


def innermost(node: Node, definitions: Definitions) -> Node:
    """What is under any references and validator functions."""
    if node["type"] == "definition-ref":
        return innermost(definitions[node["schema_ref"]], definitions)
    is_wrapper = "schema" in node and "cls" not in node
    return innermost(node["schema"], definitions) if is_wrapper else node


def fields_of(shape: Node) -> dict[str, Node]:
    """The fields of a model, a dataclass or a TypedDict, by name."""
    node = shape
    while node["type"] not in WITH_FIELDS:
        if "schema" not in node or node.get("root_model"):
            return {}
        node = node["schema"]
    fields = node["fields"]
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def paths_of(field: Node) -> list[list[Any]]:
    """A field's aliases, each as the keys that lead to its value."""
    alias = field.get("validation_alias")
    if not alias:
        return []
    if isinstance(alias, str):
        return [[alias]]
    return list(alias) if isinstance(alias[0], list) else [alias]
