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

from mcp_tools.declarations.conversions import without_rewriting, without_timestamps
from mcp_tools.declarations.encoding import encoding
from mcp_tools.declarations.generator import WITH_FIELDS, Generator, paths_of
from mcp_tools.declarations.problems import MAX_COLLECTED, OTHER_MEMBER, UNSHOWN_STEP
from mcp_tools.declarations.schemas import ITEM_NAMES, plain_schema
from mcp_tools.declarations.unions import Distance, argument_distance, closest, result_distance
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches

T = TypeVar("T")
Node = Any  # A part of a core schema.
# Gets a copy whose parts are changed, the original, and the config that applies to it.
Change = Callable[[Node, Node, JSON], Node]

_PARTS = {
    *("arguments_schema", "choices", "computed_fields", "definitions", "extras_schema", "fields"),
    *("items_schema", "json_schema", "keys_schema", "lax_schema", "python_schema", "return_schema"),
    *("schema", "steps", "strict_schema", "values_schema"),
}
_OBJECTS = {"dataclass", "dict", "model", "tagged-union", "typed-dict", "union"}
_CONTAINERS = {"dict", "frozenset", "list", "set", "tuple"}
_NAMED_TYPES = {"bool", "date", "datetime", "decimal", "float", "int", "str", "uuid", *_CONTAINERS}
_ANY_MEMBER = UNSHOWN_STEP
_UNFINISHED = f"{UNSHOWN_STEP}unfinished"
_EARLY_VALIDATORS = ("function-before", "function-wrap")


class Adapter:
    def __init__(self, annotation: Any) -> None:
        self._pydantic: TypeAdapter[Any] = TypeAdapter(annotation)
        self._pydantic.rebuild()  # For a model that defers its build.
        self._core: Node = self._pydantic.core_schema
        self._definitions = {each["ref"]: each for each in self._core.get("definitions", ())}

    def schema(self, mode: JsonSchemaMode = "validation") -> JSON:
        return plain_schema(Generator().generate(_changed(self._core, _configured, {}), mode))

    def validate_arguments(self, arguments: JSON, size: int, context: Any = None) -> Any:
        """In a large input, only the first bad item of each list is reported."""
        validator = self._for_arguments if size <= MAX_COLLECTED else self._for_many_arguments
        # JSON mode, so that a strict model still takes a date as text.
        return validator.validate_json(to_json(arguments), context=context)

    def validate_result(self, value: Any, **options: Any) -> Any:
        return self._for_results.validate_python(value, from_attributes=True, **options)

    def validate_columns(self, value: Any, **options: Any) -> Any:
        """For what a Django instance holds, which is converted to whatever the shape declares."""
        return self._for_columns.validate_python(value, from_attributes=True, **options)

    def dump(self, value: Any, *, is_promised: bool = False, **options: Any) -> Any:
        """As JSON data. With `is_promised`, it also keeps to the schema that was published."""
        serializer = self._for_promises if is_promised else self._serializer
        return serializer.to_python(value, mode="json", by_alias=True, **options)

    @cached_property
    def _for_arguments(self) -> SchemaValidator:
        return self._validator(argument_distance, _for_argument, fail_fast=False)

    @cached_property
    def _for_many_arguments(self) -> SchemaValidator:
        return self._validator(argument_distance, _for_argument, fail_fast=True)

    @cached_property
    def _for_results(self) -> SchemaValidator:
        return self._validator(result_distance, without_rewriting, self._once, fail_fast=True)

    @cached_property
    def _for_columns(self) -> SchemaValidator:
        return self._validator(result_distance, self._once, fail_fast=True)

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        return self._build(SchemaSerializer, partial(encoding, is_promised=False))

    @cached_property
    def _for_promises(self) -> SchemaSerializer:
        return self._build(SchemaSerializer, partial(encoding, is_promised=True))

    def _validator(
        self, distance: Distance, *steps: Callable[[Node], Node], fail_fast: bool
    ) -> SchemaValidator:
        def change(node: Node, original: Node, config: JSON) -> Node:
            if node["type"] == "union":
                return self._discriminated(node, original, distance)
            if node["type"] in _CONTAINERS and fail_fast:
                return {**node, "fail_fast": True}
            for step in steps:
                node = step(node)
            return _taking_what_is_published(node)

        return self._build(SchemaValidator, change)

    def _build(self, kind: Callable[..., T], change: Change) -> T:
        config = self._innermost(self._core).get("config")
        # Otherwise each model inside would bring the validator that its class already has.
        return kind(_changed(self._core, change, {}), config, _use_prebuilt=False)

    def _once(self, node: Node) -> Node:
        """Pydantic would run a model's own validators again on a finished instance."""
        if node["type"] not in ("function-after", "function-wrap"):
            return node
        shape = self._innermost(node)
        decorators = getattr(shape.get("cls"), "__pydantic_decorators__", None)
        own = [each.func for each in decorators.model_validators.values()] if decorators else []
        asks_again = shape.get("config", {}).get("revalidate_instances", "never") != "never"
        if asks_again or node["function"]["function"] not in own:
            return node
        cls, reference = shape["cls"], node.pop("ref", None)
        return core_schema.tagged_union_schema(
            {"instance": core_schema.is_instance_schema(cls), _UNFINISHED: node},
            lambda value: "instance" if isinstance(value, cls) else _UNFINISHED,
            ref=reference,
        )

    def _discriminated(self, union: Node, original: Node, distance: Distance) -> Node:
        """Give an object only to the members that it fits best.

        Pydantic tries every member in full. That takes exponential time if they recurse, and a
        smaller member would take an object by dropping the very field that is wrong.
        """
        choices = [
            (_unlabelled(choice), self._label(before))
            for choice, before in zip(union["choices"], original["choices"], strict=True)
        ]
        members = {
            index: member
            for index, member in enumerate(map(_unlabelled, original["choices"]))
            if self._innermost(member)["type"] in _OBJECTS
        }
        if len(members) < 2:
            return {**union, "choices": choices}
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
        for index in members:
            member, label = choices[index]
            choices[index] = (_gated(member, index, candidates), label)
        reference = union.pop("ref", None)
        several = {_ANY_MEMBER: {**union, "choices": choices}}
        return core_schema.tagged_union_schema(sole | several, choose, ref=reference)

    def _label(self, choice: Any) -> str:
        """A member's step in the location of an error. Pydantic's own spells out its validators."""
        if isinstance(choice, tuple):
            return str(choice[1])
        shape = self._innermost(choice)
        if shape["type"] in _OBJECTS and "cls" in shape:
            return str(shape["cls"].__name__)
        return str(shape["type"]) if shape["type"] in _NAMED_TYPES else UNSHOWN_STEP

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
        if _UNFINISHED in node.get("choices", ()):
            return self._innermost(node["choices"][_UNFINISHED])
        is_wrapper = "schema" in node and "cls" not in node
        return self._innermost(node["schema"]) if is_wrapper else node


class _MemberGenerator(Generator):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JSON:
        return {}  # A result's field need not have a JSON form on the way in.


@cache
def adapter_for(shape: Any) -> Adapter:
    return Adapter(shape)


def _changed(part: Any, change: Change, config: JSON) -> Any:
    if isinstance(part, list | tuple):
        return type(part)(_changed(each, change, config) for each in part)
    if not isinstance(part, dict):
        return part
    if not isinstance(part.get("type"), str):  # Fields or members, by name.
        return {key: _changed(each, change, config) for key, each in part.items()}
    config = part.get("config", config)
    node = part | {key: _changed(part[key], change, config) for key in _PARTS & part.keys()}
    if "schema" in (serialization := part.get("serialization", {})):
        node["serialization"] = {
            **serialization,
            "schema": _changed(serialization["schema"], change, config),
        }
    return change(node, part, config)


def _configured(node: Node, original: Node, config: JSON) -> Node:
    """With what its class or its model's config says of it, for the JSON Schema."""
    if node["type"] == "float" and config.get("allow_inf_nan"):
        return {"allow_inf_nan": True, **node}
    if node["type"] == "bytes":
        return {**node, "config": config}
    if node["type"] in ("call", "named-tuple"):
        names = getattr(node.get("cls") or node["function"], "_fields", ())
        updates = {"pydantic_js_updates": {ITEM_NAMES: list(names)}}
        return {**node, "metadata": updates | node.get("metadata", {})}
    return node


def _for_argument(node: Node) -> Node:
    if node["type"] not in _EARLY_VALIDATORS:
        return node
    inner = _changed(node["schema"], lambda each, *_: without_timestamps(each), {})
    return {**node, "schema": inner}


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
