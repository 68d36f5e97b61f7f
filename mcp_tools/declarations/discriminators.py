"""A union's validator, made to give an object only to the members that it fits best.

Pydantic tries every member in full. That takes exponential time if they recurse, and a smaller
member would take an object by dropping the very field that is wrong.
"""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from pydantic_core import core_schema

from mcp_tools.declarations.core_schemas import CONTAINERS, Definitions, Node, innermost
from mcp_tools.declarations.generator import Generator
from mcp_tools.declarations.problems import OTHER_MEMBER, UNSHOWN_STEP
from mcp_tools.declarations.schemas import plain_schema
from mcp_tools.declarations.unions import Distance, closest, result_distance
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches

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
