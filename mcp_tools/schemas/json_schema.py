"""JSON Schemas as arguments are read by them, and as clients are told them.

The schema for reading has Python's patterns, and the private keywords below. Clients get less:
only what JSON can carry, and JavaScript reads alike.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any

from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import described, map_children, simplify
from mcp_tools.schemas.errors import MAX_COLLECTED, dotted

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
DURATION = "x-duration"  # It becomes a timedelta.
FORM = "x-form"  # On an object: a form, which knows best what a blank means for each field.
VERBATIM = "x-verbatim"  # A date or time that the receiving field reads in its own way.
LABELS = "x-labels"  # On a choice that is also taken by its label: pairs of value and label.
RELATED = "x-related"  # On an id that is also taken by its row's name: the label of the model.
SLUG = "x-slug"  # Beside RELATED: the column that stands for a row, in place of its id.
IN_FORM = "x-in-form"  # How a form carries a serializer's field: as "json" text, or as "items".
_PRIVATE = {ALIASES, CONVERTED, DECIMAL, HOLDERS, ITEM_NAMES, KEYS, UNBOUNDED, UNZONED, VERBATIM}
_PRIVATE |= {DURATION, FORM, IN_FORM, LABELS, RELATED, SLUG}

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


def _requiring(tag: str, node: JSON) -> JSON:
    """Pydantic needs a union's tag, even where a member has a default for it."""
    if "oneOf" in node:
        return {**node, "oneOf": [_requiring(tag, member) for member in node["oneOf"]]}
    required = node.get("required", [])
    return node if tag in required else {**node, "required": [tag, *required]}


def row_schema(model: Any) -> JSON:
    """Of an argument that stands for one of the model's rows."""
    return {"type": ["integer", "string"], NOTE: f"The {model._meta.verbose_name}'s id or name."}


def describe_choices(choices: dict[Any, Any]) -> str:
    """The labels that say more than their values do."""
    labels = [
        f"{value} = {label}"
        for value, label in choices.items()
        if str(label).casefold() != str(value).replace("_", " ").casefold()
    ]
    return f"({'; '.join(labels)})" if labels else ""


def published_input(schema: JSON, *, is_python: bool = True) -> JSON:
    """A pattern that JavaScript would read otherwise is told in words. The server still checks it.

    A schema that was written by hand, and so not `is_python`, loses only what clients choke on.
    """
    node = _encodable(map_children(schema, lambda s: published_input(s, is_python=is_python)))
    if DURATION in schema:  # Few clients show a model the format.
        node = described(node, "ISO 8601, such as PT1H30M or P3D.")
    patterns = node.get("patternProperties", ())
    if any(_for_javascript(each, is_python=is_python) != each for each in patterns):
        node = described(_without_key_patterns(node), f"Keys match {' or '.join(patterns)}")
    if "pattern" in node:
        if (pattern := _for_javascript(node["pattern"], is_python=is_python)) is not None:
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


def _encodable(node: JSON) -> JSON:
    """Less the private keywords, and any default or bound that JSON has no number for."""
    return {key: value for key, value in node.items() if key not in _PRIVATE and is_finite(value)}


def is_finite(data: Any) -> bool:
    if isinstance(data, dict | list):
        return all(map(is_finite, data.values() if isinstance(data, dict) else data))
    return not isinstance(data, float) or math.isfinite(data)


def _without_key_patterns(node: JSON) -> JSON:
    values, *others = node["patternProperties"].values()
    rest = {key: value for key, value in node.items() if key != "patternProperties"}
    return {**rest, "additionalProperties": True if others or node.get("properties") else values}


# Validating by a schema that was written by hand, in bounded time and memory


# Whether each value fits each member of a union, for one validation. Without it, members that
# share a recursive field would each check all that is below them.
_verdicts: ContextVar[dict[tuple[int, int], bool]] = ContextVar("verdicts")


def raw_validator(schema: JSON) -> Callable[[Any], list[str]]:
    """A function that lists a value's problems. Raises ValueError if the schema is invalid."""
    # Imported late: few projects have a raw schema, and every command would pay for jsonschema.
    from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
    from referencing import Registry

    def any_of(validator: Any, members: list[Any], value: Any, _: JSON) -> Iterator[Exception]:
        if not any(_fits(validator, value, member) for member in members):
            yield ValidationError("It is not valid under any of the given schemas.")

    def one_of(validator: Any, members: list[Any], value: Any, _: JSON) -> Iterator[Exception]:
        if (count := sum(_fits(validator, value, member) for member in members)) != 1:
            how_many = "valid under more than one" if count else "not valid under any"
            yield ValidationError(f"It is {how_many} of the given schemas.")

    dialect = validators.validator_for(schema, Draft202012Validator)
    try:
        dialect.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"the JSON Schema is invalid: {error.message}.") from None
    extended = validators.extend(dialect, {"anyOf": any_of, "oneOf": one_of})  # type: ignore[no-untyped-call]
    # Following a reference to a root that has "$schema" would go back to the stock dialect.
    root = {key: value for key, value in schema.items() if key != "$schema"}
    return partial(_problems, extended(root, registry=Registry()))  # Which never fetches a $ref.


def _problems(validator: Any, value: Any) -> list[str]:
    token = _verdicts.set({})
    try:
        return [
            f"{dotted(tuple(error.absolute_path))}: {error.message}"
            for error in islice(validator.iter_errors(value), MAX_COLLECTED)
        ]
    except RecursionError:
        return ["arguments: Nested too deeply."]
    finally:
        _verdicts.reset(token)


def _fits(validator: Any, value: Any, member: Any) -> bool:
    verdicts, key = _verdicts.get(), (id(value), id(member))
    if key not in verdicts:
        verdicts[key] = next(validator.descend(value, member), None) is None
    return verdicts[key]


# Patterns


_FLAGS = {re.ASCII: "a", re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x"}
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[pP]\{\w+\}|.)"
_TOKEN = re.compile(
    rf"(?P<escape>{_ESCAPE})"
    r"|(?P<set>\[\^?+(?:\\.|[^\]\\])+\])"
    r"|(?P<look>\(\?<?[=!])"
    r"|(?P<group>\((?:\?:|\?P?<[A-Za-z_]\w*>|(?!\?)))"
    r"|(?P<repeat>(?:[*+?]|\{[0-9]+(?:,[0-9]*)?\})\??)"
    r"|.",
    re.DOTALL,
)
_ANCHORS = {"^": "^", "$": "$", "|": "|", r"\A": "^", r"\Z": "$", r"\z": "$"}
_SYNTAX = r"^$\.*+?()[]{}|/"
_CATEGORY = r"\\(?:[dDsSwW]|[pP]\{[LMNPSZ][a-z]?\})"


class _Unportable(Exception):
    pass


def pattern_of(regex: re.Pattern[str]) -> str:
    """The pattern, with its flags written in."""
    flags = "".join(letter for flag, letter in _FLAGS.items() if regex.flags & flag)
    prefix = f"(?{flags})" if flags else ""
    return prefix + regex.pattern.removeprefix(prefix)


def _for_javascript(pattern: str, *, is_python: bool = True) -> str | None:
    """The pattern in a form that means the same to JavaScript, if it has one.

    A client that cannot compile a pattern drops the tool, or the whole server. So this knows a safe
    part of the syntax, and gives up on everything else.

    One that was written for JSON Schema, and so not `is_python`, only has to compile.
    """
    parts: list[str] = []
    groups: list[str] = []
    can_repeat = False
    try:
        for token in _TOKEN.finditer(pattern):
            kind, text = token.lastgroup, token[0]
            if kind == "repeat" and not can_repeat:
                return None
            can_repeat = kind not in ("look", "group", "repeat") and text not in _ANCHORS
            if kind in ("look", "group"):
                groups.append(kind)
            elif text == ")":
                can_repeat = groups.pop() == "group"
            parts.append(_ANCHORS.get(text) or _translated(kind, text, is_python))
    except (_Unportable, IndexError):
        return None
    return None if groups else "".join(parts)


def _translated(kind: str | None, text: str, is_python: bool) -> str:
    if kind == "escape":
        return text if text in (r"\b", r"\B") and not is_python else _escape(text, is_python)
    if kind == "set":
        return _set(text, is_python)
    if kind == "group" and text.startswith("(?P"):
        return "("
    if text in ("(", "[", "{", "\\") and kind is None:
        raise _Unportable
    if text == "." and is_python:  # JavaScript's dot also stops at three other line ends.
        return r"[^\n]"
    return "\\" + text if text in ("]", "}") else text


def _escape(text: str, is_python: bool) -> str:
    letter = text[1]
    if letter in _SYNTAX or letter in "fnrtv" or (letter in "xu" and len(text) > 2):
        return text
    # In Python, \d, \s and \w take in all of Unicode.
    if not is_python and re.fullmatch(_CATEGORY, text):
        return text
    if letter.isalnum() or letter in "<>":  # To pydantic's engine, those two are word boundaries.
        raise _Unportable
    return letter


def _set(text: str, is_python: bool) -> str:
    bare = re.sub(r"\\.", "x", text[1:-1])
    if is_python and re.search(r"\[|&&|--|~~", bare):  # Pydantic's engine has set operations.
        raise _Unportable
    if re.search(rf"{_CATEGORY}-[^\]]|[^\[^\\]-{_CATEGORY}", text):
        raise _Unportable
    return re.sub(
        _ESCAPE, lambda found: found[0] if found[0] == r"\-" else _escape(found[0], is_python), text
    )
