"""Pydantic's validation and encoding of one type, with the few changes that a tool needs.

The changes are made to a copy of the type's core schema, so they reach every depth and leave the
project's own models alone. This is the only module that uses a private name of pydantic.
"""

from collections.abc import Callable, Collection
from enum import Enum
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema, to_json

from mcp_tools.declarations.encoding import encoding
from mcp_tools.declarations.generator import WITH_FIELDS, Generator, paths_of
from mcp_tools.declarations.problems import MAX_COLLECTED, OTHER_MEMBER, UNSHOWN_STEP
from mcp_tools.declarations.schemas import plain_schema
from mcp_tools.declarations.unions import Distance, argument_distance, closest, result_distance
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches

T = TypeVar("T")
Node = Any  # A part of a core schema.
Change = Callable[[Node, Node], Node]  # Gets a copy whose parts are changed, and the original.

_PARTS = {
    *("arguments_schema", "choices", "computed_fields", "definitions", "extras_schema", "fields"),
    *("items_schema", "json_schema", "keys_schema", "lax_schema", "python_schema", "return_schema"),
    *("schema", "steps", "strict_schema", "values_schema"),
}
_OBJECTS = {"dataclass", "dict", "model", "tagged-union", "typed-dict", "union"}
_CONTAINERS = {"dict", "frozenset", "list", "set", "tuple"}
_ANY_MEMBER = UNSHOWN_STEP


class Adapter:
    def __init__(self, annotation: Any) -> None:
        self._pydantic: TypeAdapter[Any] = TypeAdapter(annotation)
        self._pydantic.rebuild()  # For a model that defers its build.
        self._core: Node = self._pydantic.core_schema
        self._definitions = {each["ref"]: each for each in self._core.get("definitions", ())}

    def schema(self, mode: JsonSchemaMode = "validation") -> JSON:
        return plain_schema(self._pydantic.json_schema(mode=mode, schema_generator=Generator))

    def validate_arguments(self, arguments: JSON, size: int, context: Any = None) -> Any:
        """In a large input, only the first bad item of each list is reported."""
        validator = self._for_arguments if size <= MAX_COLLECTED else self._for_many_arguments
        # JSON mode, so that a strict model still takes a date as text.
        return validator.validate_json(to_json(arguments), context=context)

    def validate_result(self, value: Any, **options: Any) -> Any:
        return self._for_results.validate_python(value, from_attributes=True, **options)

    def dump(self, value: Any, *, is_promised: bool = False, **options: Any) -> Any:
        """As JSON data. With `is_promised`, it also keeps to the schema that was published."""
        serializer = self._for_promises if is_promised else self._serializer
        return serializer.to_python(value, mode="json", by_alias=True, **options)

    @cached_property
    def _for_arguments(self) -> SchemaValidator:
        return self._validator(argument_distance, fail_fast=False)

    @cached_property
    def _for_many_arguments(self) -> SchemaValidator:
        return self._validator(argument_distance, fail_fast=True)

    @cached_property
    def _for_results(self) -> SchemaValidator:
        return self._validator(result_distance, fail_fast=True)

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        return self._build(SchemaSerializer, partial(encoding, is_promised=False))

    @cached_property
    def _for_promises(self) -> SchemaSerializer:
        return self._build(SchemaSerializer, partial(encoding, is_promised=True))

    def _validator(self, distance: Distance, *, fail_fast: bool) -> SchemaValidator:
        def change(node: Node, original: Node) -> Node:
            if node["type"] == "union":
                return self._discriminated(node, original, distance)
            if node["type"] in _CONTAINERS and fail_fast:
                return {**node, "fail_fast": True}
            return _taking_what_is_published(node)

        return self._build(SchemaValidator, change)

    def _build(self, kind: Callable[..., T], change: Change) -> T:
        config = self._innermost(self._core).get("config")
        # Otherwise each model inside would bring the validator that its class already has.
        return kind(_changed(self._core, change), config, _use_prebuilt=False)

    def _discriminated(self, union: Node, original: Node, distance: Distance) -> Node:
        """Give an object only to the members that it fits best.

        Pydantic tries every member in full. That takes exponential time if they recurse, and a
        smaller member would take an object by dropping the very field that is wrong.
        """
        choices = list(union["choices"])
        members = {
            index: member
            for index, member in enumerate(map(_unlabelled, original["choices"]))
            if self._innermost(member)["type"] in _OBJECTS
        }
        if len(members) < 2:
            return union
        classes = {self._innermost(member).get("cls"): index for index, member in members.items()}

        @cache
        def options() -> list[tuple[int, JSON]]:
            by_name = distance is result_distance
            return [(i, each) for i in members for each in self._options(members[i], by_name)]

        def candidates(value: Any) -> Collection[int]:
            if not isinstance(value, dict):
                return [classes[c] for c in type(value).__mro__ if c in classes][:1] or members
            best = set(map(id, closest(value, [option for _, option in options()], distance)))
            return {index for index, option in options() if id(option) in best} or members

        def choose(value: Any) -> str:
            first, *others = candidates(value)
            return _ANY_MEMBER if others else f"{UNSHOWN_STEP}{first}"

        sole = {f"{UNSHOWN_STEP}{index}": _unlabelled(choices[index]) for index in members}
        for index, member in members.items():
            shape = self._innermost(member)
            label = shape["cls"].__name__ if "cls" in shape else shape["type"]
            choices[index] = (_gated(_unlabelled(choices[index]), index, candidates), label)
        reference = union.pop("ref", None)
        several = {_ANY_MEMBER: {**union, "choices": choices}}
        return core_schema.tagged_union_schema(sole | several, choose, ref=reference)

    def _options(self, member: Node, by_name: bool) -> list[JSON]:
        generator = _MemberGenerator()
        generator.by_name = by_name
        whole = core_schema.definitions_schema(member, list(self._definitions.values()))
        schema = plain_schema(generator.generate(whole))
        return list(branches(schema, schema))

    def _innermost(self, node: Node) -> Node:
        """What is under any references and validator functions."""
        if node["type"] == "definition-ref":
            return self._innermost(self._definitions[node["schema_ref"]])
        is_wrapper = "schema" in node and "cls" not in node
        return self._innermost(node["schema"]) if is_wrapper else node


class _MemberGenerator(Generator):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JSON:
        return {}  # A result's field need not have a JSON form on the way in.


@cache
def adapter_for(shape: Any) -> Adapter:
    return Adapter(shape)


def _changed(part: Any, change: Change) -> Any:
    if isinstance(part, list | tuple):
        return type(part)(_changed(each, change) for each in part)
    if not isinstance(part, dict):
        return part
    if not isinstance(part.get("type"), str):  # Fields or members, by name.
        return {key: _changed(each, change) for key, each in part.items()}
    node = {key: _changed(each, change) if key in _PARTS else each for key, each in part.items()}
    if "schema" in (serialization := part.get("serialization", {})):
        node["serialization"] = {
            **serialization,
            "schema": _changed(serialization["schema"], change),
        }
    return change(node, part)


def _gated(member: Node, index: int, candidates: Callable[[Any], Collection[int]]) -> Node:
    # A validator function would do, but would hand the member Python data in place of JSON.
    return core_schema.tagged_union_schema(
        {UNSHOWN_STEP: member},
        lambda value: UNSHOWN_STEP if index in candidates(value) else None,
        custom_error_type=OTHER_MEMBER,
        custom_error_message="It is meant for another member",
    )


def _unlabelled(choice: Any) -> Node:
    return choice[0] if isinstance(choice, tuple) else choice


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
        fields = node["fields"]
        for name, field in fields.items() if isinstance(fields, dict) else enumerate(fields):
            if (paths := paths_of(field)) and min(map(len, paths)) > 1:
                field["validation_alias"] = [*paths, [field.get("name", name)]]
    return node


def _is_plain_member(value: Any) -> bool:
    return isinstance(value, Enum) and value != value.value


def _member(members: dict[Any, Enum], value: Any, validate: Callable[[Any], Any]) -> Any:
    value = validate(value.value if isinstance(value, Enum) else value)
    return members.get(value, value)
