"""JSON Schemas as arguments are read by them, and as clients are told them.

The schema for reading has Python's patterns, and the private keywords below. Clients get less:
only what JSON can carry, and JavaScript reads alike.
"""

import math
import re
from collections.abc import Callable
from typing import Any

from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import described, for_javascript, map_children, simplify

# Holds a sentence that must outlive the description which a field gives to its type.
NOTE = "x-note"
TAG = "x-tag"  # On a union: the field that tells its members apart.
ALIASES = "x-aliases"  # On an object: each other key that it takes, and the field which that fills.
# On an object: each key that has fields inside it, with each field's name and the steps to it.
HOLDERS = "x-holders"
KEYS = "x-keys"  # On an object: the schema of its keys, where they are more than text.
ITEM_NAMES = "x-item-names"  # On an array: a NamedTuple's fields, as it takes an object too.
CONVERTED = "x-converted"  # A validator reads it first, and may take more than the schema says.
UNBOUNDED = "x-unbounded"  # A float that was declared to take infinities and NaN.
UNZONED = "x-unzoned"  # A time of day whose field would drop a UTC offset.
DECIMAL = "x-decimal"  # It keeps every digit, and takes them as text.
VERBATIM = "x-verbatim"  # A date or time that the receiving field reads in its own way.
_PRIVATE = {ALIASES, CONVERTED, DECIMAL, HOLDERS, ITEM_NAMES, KEYS, UNBOUNDED, UNZONED, VERBATIM}

TIME_OF_DAY, LOCAL_MOMENT = "^[0-9]{2}:[0-9]{2}", "^[0-9]{4}-[0-9]{2}-[0-9]{2}"

# A result is not checked against bounds, and validators disagree about lengths and patterns.
_NEVER_PROMISED = {
    "exclusiveMaximum",
    "exclusiveMinimum",
    "maximum",
    "minimum",
    "multipleOf",
    "maxLength",
    "minLength",
    "pattern",
    "maxProperties",
    "minProperties",
    "propertyNames",
    "contentSchema",
    "maxItems",
    "minItems",
    "uniqueItems",
}
_PROMISED_FORMATS = ("date", "date-time", "uuid")
_FLAGS = {re.ASCII: "a", re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x"}


def describe_choices(choices: dict[Any, Any]) -> str:
    """The labels that say more than their values do."""
    labels = [
        f"{value} = {label}"
        for value, label in choices.items()
        if str(label).casefold() != str(value).replace("_", " ").casefold()
    ]
    return f"({'; '.join(labels)})" if labels else ""


def pattern_of(regex: re.Pattern[str]) -> str:
    """The pattern, with its flags written in."""
    flags = "".join(letter for flag, letter in _FLAGS.items() if regex.flags & flag)
    prefix = f"(?{flags})" if flags else ""
    return prefix + regex.pattern.removeprefix(prefix)


def plain_schema(schema: JSON) -> JSON:
    def fold(node: JSON) -> JSON:
        if tag := node.get(TAG):
            node = _requiring(tag, {key: value for key, value in node.items() if key != TAG})
        node = map_children(node, fold)
        note = node.pop(NOTE, "")
        if "description" in node:  # It may be lazy.
            node["description"] = str(node["description"])
        return described(node, note)

    return fold(simplify(schema))


def published_input(schema: JSON, *, is_python: bool = True) -> JSON:
    """A pattern that JavaScript would read otherwise is told in words. The server still checks it.

    A schema that was written by hand, and so not `is_python`, loses only what clients choke on.
    """
    node = _encodable(map_children(schema, lambda s: published_input(s, is_python=is_python)))
    patterns = node.get("patternProperties", ())
    if any(for_javascript(each, is_python=is_python) != each for each in patterns):
        node = described(_without_key_patterns(node), f"Keys match {' or '.join(patterns)}")
    if "pattern" in node:
        if (pattern := for_javascript(node["pattern"], is_python=is_python)) is not None:
            return {**node, "pattern": pattern}
        note = f"Must match the regular expression {node.pop('pattern')}"
        return described(node, note)
    return node


def published_output(schema: JSON) -> JSON:
    """Only what holds for every result, and what every validator reads alike."""
    node = _encodable(map_children(schema, published_output))
    node = {key: value for key, value in node.items() if key not in _NEVER_PROMISED}
    if node.get("format") not in _PROMISED_FORMATS:
        node.pop("format", None)
    if "oneOf" in node:  # Without their constraints, members can overlap.
        node["anyOf"] = node.pop("oneOf")
    if "prefixItems" in node:  # Older drafts apply "items" to those as well.
        node["items"] = {}
    return _without_key_patterns(node) if "patternProperties" in node else node


def raw_validator(schema: JSON) -> Callable[[Any], list[str]]:
    """A function that lists a value's problems. Raises ValueError if the schema is invalid."""
    # Imported late: few projects have a raw schema, and every command would pay for jsonschema.
    from mcp_tools.schemas.raw import RawValidator

    return RawValidator(schema).problems


def is_finite(data: Any) -> bool:
    if isinstance(data, dict | list):
        return all(map(is_finite, data.values() if isinstance(data, dict) else data))
    return not isinstance(data, float) or math.isfinite(data)


def _encodable(node: JSON) -> JSON:
    """Less the private keywords, and any default or bound that JSON has no number for."""
    return {key: value for key, value in node.items() if key not in _PRIVATE and is_finite(value)}


def _without_key_patterns(node: JSON) -> JSON:
    values, *others = node["patternProperties"].values()
    rest = {key: value for key, value in node.items() if key != "patternProperties"}
    return {**rest, "additionalProperties": True if others or node.get("properties") else values}


def _requiring(tag: str, node: JSON) -> JSON:
    """Pydantic needs a union's tag, even where a member has a default for it."""
    if "oneOf" in node:
        return {**node, "oneOf": [_requiring(tag, member) for member in node["oneOf"]]}
    required = node.get("required", [])
    return node if tag in required else {**node, "required": [tag, *required]}
