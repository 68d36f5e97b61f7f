"""A tool's definition in few enough tokens to read, however many arguments it has.

Every argument is still named, and whatever is left out about one is there in in_full().
"""

from collections import defaultdict
from typing import Any

from pydantic_core import to_json

from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import ALL_TYPES, branches, choices_of, subschemas, types_of

MAX_PLAIN_SIZE = 4_000  # Bytes, up to which a schema is given as it is.
MAX_SIZE = 7_000
MAX_CHOICES = 12

# From the fullest form to the briefest: how deep objects are opened, and how long a note may be.
_FORMS = ((3, 400), (1, 160), (0, 160), (0, 0))
_SHORTENED = "This is shortened. Pass argument= for one argument's whole schema and choices."
_LOOKUPS = "Each of these arguments also comes with each suffix, as <argument>__<suffix>."


def compact(definition: JSON, *, read_only: bool) -> JSON:
    head = _picked(definition, "name", "title", "description")
    head["read_only"] = read_only
    schemas = _picked(definition, "inputSchema", "outputSchema")
    schema = definition["inputSchema"]
    families = _families(schema)
    has_many_choices = any(len(choices_of(node)) > MAX_CHOICES for node in subschemas(schema))
    if not (families or has_many_choices) and len(to_json(schemas)) <= MAX_PLAIN_SIZE:
        return head | schemas

    folded = {f"{name}__{suffix}" for name, suffixes in families.items() for suffix in suffixes}
    rest = {name: each for name, each in schema.get("properties", {}).items() if name not in folded}
    tail: JSON = {"required": schema.get("required", [])}
    if families:
        tail["lookups"] = {"note": _LOOKUPS, "families": _lookups(families, schema)}
    if schema.get("additionalProperties"):
        tail["takes_other_arguments"] = True
    for depth, length in _FORMS:
        body: JSON = {"arguments": {n: _line(s, schema, depth, length) for n, s in rest.items()}}
        if output := definition.get("outputSchema"):
            body["returns"] = _type(output, output, depth + 1)
        if len(to_json(body | tail)) <= MAX_SIZE:
            break
    return head | body | tail | {"note": _SHORTENED}


def in_full(definition: JSON, argument: str) -> JSON:
    root = definition["inputSchema"]
    schema = root["properties"][argument]
    described = {
        "name": definition["name"],
        "argument": argument,
        "required": argument in root.get("required", ()),
        "schema": schema,
    }
    if isinstance(schema, dict) and any("$ref" in node for node in subschemas(schema)):
        described |= _picked(root, "$defs", "definitions")
    return described


def shortened(text: str, length: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _families(schema: JSON) -> dict[str, list[str]]:
    """The suffixes of each argument that also comes as name__lookup."""
    names, families = schema.get("properties", {}), defaultdict(list)
    for name in names:
        base, _, suffix = name.partition("__")
        if suffix and base in names and name not in schema.get("required", ()):
            families[base].append(suffix)
    return families


def _lookups(families: dict[str, list[str]], root: JSON) -> list[JSON]:
    """Arguments with the same suffixes are given together. A type is, if it is not the base's."""
    fields, groups = root["properties"], defaultdict(list)
    for name, suffixes in families.items():
        plain = _type(fields[name], root, 0)
        kinds = {suffix: _type(fields[f"{name}__{suffix}"], root, 0) for suffix in sorted(suffixes)}
        shown = (each if kind == plain else f"{each} ({kind})" for each, kind in kinds.items())
        groups[", ".join(shown)].append(name)
    return [{"arguments": ", ".join(names), "suffixes": each} for each, names in groups.items()]


def _line(schema: Any, root: JSON, depth: int, length: int) -> str:
    line = _type(schema, root, depth)
    if not isinstance(schema, dict):
        return line
    if schema.get("default") is not None:
        line += f" = {shortened(_json(schema['default']), 40)}"
    # The description of a long list of choices is mostly that list again.
    if length and schema.get("description") and len(choices_of(schema)) <= MAX_CHOICES:
        line += f". {shortened(str(schema['description']), length)}"
    return line


def _type(schema: Any, root: JSON, depth: int, *, in_array: bool = False) -> str:
    """Much as TypeScript would write it."""
    kinds = dict.fromkeys(
        kind for option in branches(schema, root) for kind in _kinds(option, root, depth)
    )
    text = "|".join(sorted(kinds, key=lambda kind: kind == "null"))
    return f"({text})" if in_array and len(kinds) > 1 else text


def _kinds(schema: JSON, root: JSON, depth: int) -> list[str]:
    if choices := choices_of(schema):
        if len(choices) > MAX_CHOICES:
            return [f"<{len(choices)} choices>"]
        return [f"'{each}'" if isinstance(each, str) else _json(each) for each in choices]
    if (types := types_of(schema)) == ALL_TYPES:
        return ["any"]
    return [_kind(name, schema, root, depth) for name in sorted(types)]


def _kind(name: str, schema: JSON, root: JSON, depth: int) -> str:
    if name == "array":
        items = schema.get("items")
        if isinstance(items, dict) and any("$ref" in node for node in subschemas(items)):
            depth -= 1  # An array may hold itself.
        return f"{_type(items, root, depth, in_array=True)}[]" if depth >= 0 else name
    if name == "object" and depth > 0 and (fields := schema.get("properties")):
        required = schema.get("required", ())
        parts = (
            f"{key}{'' if key in required else '?'}: {_type(field, root, depth - 1)}"
            for key, field in fields.items()
        )
        return f"{{{', '.join(parts)}}}"
    return f"string({schema['format']})" if name == "string" and "format" in schema else name


def _json(value: Any) -> str:
    return to_json(value, fallback=str).decode()


def _picked(source: JSON, *keys: str) -> JSON:
    return {key: source[key] for key in keys if key in source}
