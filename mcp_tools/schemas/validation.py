"""How a core schema is validated, where pydantic's own way does not suit a tool.

Pydantic tries every member in full. That takes exponential time if they recurse, and a smaller
member would take an object by dropping the very field that is wrong.
"""

import datetime
from collections.abc import Callable, Collection
from decimal import Decimal
from enum import Enum
from functools import cached_property, partial
from typing import Any

from pydantic_core import PydanticCustomError, core_schema

from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches
from mcp_tools.schemas.arguments import Distance, argument_distance, closest, result_distance
from mcp_tools.schemas.generator import (
    CONTAINERS,
    WITH_FIELDS,
    Definitions,
    Generator,
    Node,
    changed,
    fields_of,
    innermost,
    paths_of,
)
from mcp_tools.schemas.json_schema import plain_schema
from mcp_tools.schemas.problems import OTHER_MEMBER, UNSHOWN_STEP
from mcp_tools.schemas.scalars import is_timestamp, timestamp_problem

_TEMPORAL = ("date", "datetime", "time")
_HALF_A_CENT = Decimal("0.005")


def without_timestamps(node: Node) -> Node:
    """For an argument that a validator reads first, and may pass on as it came."""
    if node["type"] in _TEMPORAL:
        return _checked(node, partial(_refuse_timestamp, node["type"]))
    return node


def without_rewriting(node: Node) -> Node:
    """For a result, which may change its type but not its meaning."""
    check = {"datetime": _refuse_day, "float": _refuse_rounding, "int": _refuse_code}
    if node["type"] in check:
        return _checked(node, check[node["type"]])
    return without_timestamps(node)


def _checked(node: Node, check: Any) -> Node:
    inner = {key: value for key, value in node.items() if key != "ref"}
    return core_schema.no_info_before_validator_function(check, inner, ref=node.get("ref"))


def _refuse_timestamp(kind: str, value: Any) -> Any:
    if is_timestamp(value):
        raise PydanticCustomError("timestamp", timestamp_problem(kind))
    return value


def _refuse_day(value: Any) -> Any:
    if isinstance(value, datetime.date) and not isinstance(value, datetime.datetime):
        raise ValueError("a date has no time of day. Annotate the field as a date")
    return _refuse_timestamp("datetime", value)


def _refuse_rounding(value: Any) -> Any:
    """A small loss is allowed, as an average has more digits than any float."""
    is_exact = isinstance(value, int) or (isinstance(value, Decimal) and value.is_finite())
    if is_exact and abs(Decimal(float(Decimal(value))) - value) >= _HALF_A_CENT:
        raise ValueError("a float would change this number. Annotate the field as a Decimal")
    return value


def _refuse_code(value: Any) -> Any:
    if isinstance(value, str) and value.isdecimal() and value != str(int(value)):
        raise ValueError("an integer would lose its leading zeros. Annotate the field as a str")
    return value


_OBJECTS = ("dataclass", "dict", "model", "tagged-union", "typed-dict", "union")
_SCALARS = ("bool", "date", "datetime", "decimal", "float", "int", "str", "uuid")
_SEVERAL = UNSHOWN_STEP  # The tag of a value that more than one member may take.


def discriminated(
    union: Node, original: Node, definitions: Definitions, distance: Distance
) -> Node:
    members = [_unlabelled(choice) for choice in union["choices"]]
    labels = [_label(choice, definitions) for choice in original["choices"]]
    objects = {
        index: member
        for index, member in enumerate(map(_unlabelled, original["choices"]))
        if innermost(member, definitions)["type"] in _OBJECTS
    }
    if len(objects) < 2:
        return {**union, "choices": list(zip(members, labels, strict=True))}
    discriminator = _Discriminator(objects, definitions, distance)
    by_tag = {}
    for index in objects:
        by_tag[f"{UNSHOWN_STEP}{index}"] = members[index]
        members[index] = _gated(members[index], index, discriminator)
    reference = union.pop("ref", None)
    by_tag[_SEVERAL] = {**union, "choices": list(zip(members, labels, strict=True))}
    return core_schema.tagged_union_schema(by_tag, discriminator.tag_of, ref=reference)


class _Discriminator:
    """Chooses among the members that are objects, each of which is known by its index."""

    def __init__(
        self, members: dict[int, Node], definitions: Definitions, distance: Distance
    ) -> None:
        self._members, self._definitions, self._distance = members, definitions, distance
        self._by_class = {
            innermost(member, definitions).get("cls"): index for index, member in members.items()
        }

    def tag_of(self, value: Any) -> str:
        first, *others = self.candidates(value)
        return _SEVERAL if others else f"{UNSHOWN_STEP}{first}"

    def candidates(self, value: Any) -> Collection[int]:
        if isinstance(value, dict):
            options = [option for _, option in self._options]
            best = set(map(id, closest(value, options, self._distance)))
            return {index for index, option in self._options if id(option) in best} or self._members
        for kind in type(value).__mro__:
            if kind in self._by_class:
                return [self._by_class[kind]]
        return self._members

    @cached_property
    def _options(self) -> list[tuple[int, JSON]]:
        """The JSON Schema of each member. One that is a union itself has several."""
        options = []
        for index, member in self._members.items():
            generator = _MemberGenerator()
            generator.by_name = self._distance is result_distance
            whole = core_schema.definitions_schema(member, list(self._definitions.values()))
            schema = plain_schema(generator.generate(whole))
            options += [(index, option) for option in branches(schema, schema)]
        return options


class _MemberGenerator(Generator):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JSON:
        return {}  # A result's field need not have a JSON form on the way in.


def _gated(member: Node, index: int, discriminator: _Discriminator) -> Node:
    """The member, made to refuse at once any value for which it is not a candidate."""
    # A validator function would do, but would hand the member Python data in place of JSON.
    return core_schema.tagged_union_schema(
        {UNSHOWN_STEP: member},
        lambda value: UNSHOWN_STEP if index in discriminator.candidates(value) else None,
        custom_error_type=OTHER_MEMBER,
        custom_error_message="It is meant for another member",
    )


def _label(choice: Any, definitions: Definitions) -> str:
    """A member's step in the location of an error. Pydantic's own spells out its validators."""
    if isinstance(choice, tuple):
        return str(choice[1])
    shape = innermost(choice, definitions)
    if shape["type"] in _OBJECTS and "cls" in shape:
        return str(shape["cls"].__name__)
    return str(shape["type"]) if shape["type"] in _SCALARS + CONTAINERS else UNSHOWN_STEP


def _unlabelled(choice: Any) -> Node:
    return choice[0] if isinstance(choice, tuple) else choice


_UNFINISHED = f"{UNSHOWN_STEP}unfinished"


def for_arguments(
    node: Node, original: Node, config: JSON, *, definitions: Definitions, fail_fast: bool
) -> Node:
    if node["type"] == "union":
        return discriminated(node, original, definitions, argument_distance)
    if node["type"] in CONTAINERS and fail_fast:
        return {**node, "fail_fast": True}
    if node["type"] in ("function-before", "function-wrap"):
        inner = changed(node["schema"], lambda each, *_: without_timestamps(each), {})
        return {**node, "schema": inner}
    return _taking_what_is_published(node)


def for_results(
    node: Node, original: Node, config: JSON, *, definitions: Definitions, may_rewrite: bool
) -> Node:
    if node["type"] == "union":
        return discriminated(node, original, definitions, result_distance)
    if node["type"] in CONTAINERS:
        return {**node, "fail_fast": True}
    if node["type"] in ("function-after", "function-wrap"):
        return _skipping_instances(node, innermost(original, definitions))
    return _taking_what_is_published(node if may_rewrite else without_rewriting(node))


def _skipping_instances(validator: Node, shape: Node) -> Node:
    """Pydantic would run a model's own validators again on a finished instance."""
    decorators = getattr(shape.get("cls"), "__pydantic_decorators__", None)
    own = [each.func for each in decorators.model_validators.values()] if decorators else []
    asks_again = shape.get("config", {}).get("revalidate_instances", "never") != "never"
    if asks_again or validator["function"]["function"] not in own:
        return validator
    cls, reference = shape["cls"], validator.pop("ref", None)
    return core_schema.tagged_union_schema(
        {"instance": core_schema.is_instance_schema(cls), _UNFINISHED: validator},
        lambda value: "instance" if isinstance(value, cls) else _UNFINISHED,
        ref=reference,
    )


def _taking_what_is_published(node: Node) -> Node:
    """An enum member is published as its value, and a field with only a path as its name."""
    if node["type"] == "literal":
        if members := {each.value: each for each in node["expected"] if _is_plain_member(each)}:
            values = [each.value if _is_plain_member(each) else each for each in node["expected"]]
            return core_schema.no_info_wrap_validator_function(
                partial(_member, members), core_schema.literal_schema(values), ref=node.get("ref")
            )
    elif node["type"] == "tagged-union":
        choices = node["choices"]
        by_value = {tag.value: choices[tag] for tag in choices if _is_plain_member(tag)}
        return {**node, "choices": choices | by_value}
    elif node["type"] in WITH_FIELDS:
        for name, field in fields_of(node).items():
            if (paths := paths_of(field)) and min(map(len, paths)) > 1:
                field["validation_alias"] = [*paths, [name]]
    return node


def _is_plain_member(value: Any) -> bool:
    return isinstance(value, Enum) and value != value.value


def _member(members: dict[Any, Enum], value: Any, validate: Callable[[Any], Any]) -> Any:
    value = validate(value.value if isinstance(value, Enum) else value)
    return members.get(value, value)
