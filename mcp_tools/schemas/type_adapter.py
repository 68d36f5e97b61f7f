"""Pydantic's validation and serialization of one type, with the changes that a tool needs.

The changes are made to a copy of the type's core schema, so they reach every depth and leave the
project's own models alone. That takes the private argument `_use_prebuilt`.
"""

import base64
import datetime
from collections.abc import Callable, Collection
from decimal import Decimal
from enum import Enum
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from django.utils import timezone
from django.utils.functional import Promise
from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode
from pydantic_core import (
    PydanticCustomError,
    SchemaSerializer,
    SchemaValidator,
    core_schema,
    to_json,
)

from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches
from mcp_tools.schemas.arguments import Distance, argument_distance, closest, result_distance
from mcp_tools.schemas.errors import MAX_COLLECTED, OTHER_MEMBER, UNSHOWN_STEP
from mcp_tools.schemas.generator import (
    WITH_FIELDS,
    Generator,
    Node,
    fields_of,
    paths_of,
    without_lazy_text,
)
from mcp_tools.schemas.json_schema import plain_schema
from mcp_tools.schemas.values import is_timestamp, timestamp_problem

T = TypeVar("T")
Definitions = dict[str, Node]  # What each reference in a core schema stands for.
# Gets a copy whose parts are changed, the original, and the config that applies to it.
Change = Callable[[Node, Node, JSON], Node]

_CONTAINERS = ("dict", "frozenset", "list", "set", "tuple")
_OBJECTS = ("dataclass", "dict", "model", "tagged-union", "typed-dict", "union")
_SCALARS = ("bool", "date", "datetime", "decimal", "float", "int", "str", "uuid")
_TEMPORAL = ("date", "datetime", "time")


class Adapter:
    """In place of a TypeAdapter. Each validator and serializer is built when first needed."""

    def __init__(self, annotation: Any) -> None:
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        adapter.rebuild()  # For a model that defers its build.
        self._core: Node = adapter.core_schema
        self._definitions = {each["ref"]: each for each in self._core.get("definitions", ())}

    def schema(self, mode: JsonSchemaMode = "validation") -> JSON:
        return plain_schema(Generator().generate(self._core, mode))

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
        return self._validator(_in_arguments, fail_fast=False)

    @cached_property
    def _for_many_arguments(self) -> SchemaValidator:
        return self._validator(_in_arguments, fail_fast=True)

    @cached_property
    def _for_results(self) -> SchemaValidator:
        return self._validator(_in_results, may_convert=False)

    @cached_property
    def _for_columns(self) -> SchemaValidator:
        return self._validator(_in_results, may_convert=True)

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        return self._build(SchemaSerializer, partial(_in_serializer, is_promised=False))

    @cached_property
    def _for_promises(self) -> SchemaSerializer:
        return self._build(SchemaSerializer, partial(_in_serializer, is_promised=True))

    def _validator(self, change: Callable[..., Node], **options: bool) -> SchemaValidator:
        change = partial(change, definitions=self._definitions, **options)
        return self._build(SchemaValidator, change)

    def _build(self, kind: Callable[..., T], change: Change) -> T:
        config = _innermost(self._core, self._definitions).get("config")
        # Otherwise each model inside would bring the validator that its class already has.
        return kind(_changed(self._core, change, {}), config, _use_prebuilt=False)


@cache
def adapter_for(shape: Any) -> Adapter:
    return Adapter(shape)


# Copying a core schema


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


def _changed(part: Any, change: Change, config: JSON) -> Any:
    """A copy with `change` applied to every node, from the innermost outwards."""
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


def _innermost(node: Node, definitions: Definitions) -> Node:
    """What is under any references and validator functions."""
    if node["type"] == "definition-ref":
        return _innermost(definitions[node["schema_ref"]], definitions)
    is_wrapper = "schema" in node and "cls" not in node
    return _innermost(node["schema"], definitions) if is_wrapper else node


# Validating


_UNFINISHED = f"{UNSHOWN_STEP}unfinished"
_HALF_A_CENT = Decimal("0.005")


def _in_arguments(
    node: Node, original: Node, config: JSON, *, definitions: Definitions, fail_fast: bool
) -> Node:
    if node["type"] == "union":
        return _discriminated(node, original, definitions, argument_distance)
    if node["type"] in _CONTAINERS and fail_fast:
        return {**node, "fail_fast": True}
    if node["type"] in ("function-before", "function-wrap"):
        inner = _changed(node["schema"], lambda each, *_: _without_timestamps(each), {})
        return {**node, "schema": inner}
    return _taking_what_is_published(node)


def _in_results(
    node: Node, original: Node, config: JSON, *, definitions: Definitions, may_convert: bool
) -> Node:
    if node["type"] == "union":
        return _discriminated(node, original, definitions, result_distance)
    if node["type"] in _CONTAINERS:
        return {**node, "fail_fast": True}
    if node["type"] in ("function-after", "function-wrap"):
        return _skipping_instances(node, _innermost(original, definitions))
    return _taking_what_is_published(node if may_convert else _without_lossy_conversion(node))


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


def _without_timestamps(node: Node) -> Node:
    """For an argument that a validator reads first, and may pass on as it came."""
    if node["type"] in _TEMPORAL:
        return _checked(node, partial(_refuse_timestamp, node["type"]))
    return node


def _without_lossy_conversion(node: Node) -> Node:
    """For a result, which may change its type but not its meaning."""
    check = {"datetime": _refuse_day, "float": _refuse_rounding, "int": _refuse_code}
    if node["type"] in check:
        return _checked(node, check[node["type"]])
    return _without_timestamps(node)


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


# Choosing a member of a union


_SEVERAL = UNSHOWN_STEP  # The tag of a value that more than one member may take.


def _discriminated(
    union: Node, original: Node, definitions: Definitions, distance: Distance
) -> Node:
    """A union that tries only the members that an object fits best.

    Pydantic tries every member in full. That takes exponential time if they recurse, and a smaller
    member would take an object by dropping the very field that is wrong.
    """
    members = [_unlabelled(choice) for choice in union["choices"]]
    labels = [_label(choice, definitions) for choice in original["choices"]]
    objects = {
        index: member
        for index, member in enumerate(map(_unlabelled, original["choices"]))
        if _innermost(member, definitions)["type"] in _OBJECTS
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
            _innermost(member, definitions).get("cls"): index for index, member in members.items()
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
    shape = _innermost(choice, definitions)
    if shape["type"] in _OBJECTS and "cls" in shape:
        return str(shape["cls"].__name__)
    return str(shape["type"]) if shape["type"] in _SCALARS + _CONTAINERS else UNSHOWN_STEP


def _unlabelled(choice: Any) -> Node:
    return choice[0] if isinstance(choice, tuple) else choice


# Serializing


_NEVER_NULL = {
    "bool",
    "bytes",
    "decimal",
    "enum",
    "float",
    "int",
    "str",
    "uuid",
    "date",
    "datetime",
    "time",
    "timedelta",
    "dataclass",
    "dict",
    "list",
    "model",
    "set",
    "tuple",
    "typed-dict",
}


class Binary:
    """Bytes that are not UTF-8 text. They go to the serializer's fallback, which notes them."""

    def __init__(self, value: bytes) -> None:
        self.base64 = base64.urlsafe_b64encode(value).decode()


def _in_serializer(node: Node, original: Node, config: JSON, *, is_promised: bool) -> Node:
    kind = node["type"]
    if kind == "default" and _may_be_lazy(node):
        lazy = core_schema.wrap_serializer_function_ser_schema(_lazy_text, schema=node["schema"])
        return {**node, "schema": core_schema.any_schema(serialization=lazy)}
    if "serialization" in node:
        return node
    is_utf8 = config.get("ser_json_bytes", "utf8") == "utf8"
    if kind == "any" and is_utf8:
        return {**node, "serialization": core_schema.plain_serializer_function_ser_schema(_binary)}
    if kind == "bytes" and is_utf8:
        return {**node, "serialization": core_schema.wrap_serializer_function_ser_schema(_bytes)}
    if kind == "datetime" and is_promised and node.get("tz_constraint") != "naive":
        return {**node, "serialization": core_schema.wrap_serializer_function_ser_schema(_aware)}
    if kind == "dataclass" and is_promised:
        fields = node["schema"].get("fields", ())
        names = [field["name"] for field in fields if _is_never_null(field["schema"])]
        check = core_schema.wrap_serializer_function_ser_schema(
            partial(_refuse_none, node["cls"], names)
        )
        return {**node, "serialization": check}
    return node


def _may_be_lazy(node: Node) -> bool:
    if "default_factory" in node:
        return bool(node["schema"]["type"] == "str")
    return _has_lazy_text(node.get("default"))


def _has_lazy_text(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_lazy_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Promise)


def _lazy_text(value: Any, encode: Callable[[Any], Any]) -> Any:
    return encode(without_lazy_text(value))


def _bytes(value: Any, encode: Callable[[Any], Any]) -> Any:
    return _binary(value) if isinstance(value, bytes) else encode(value)


def _binary(value: Any) -> Any:
    """A model would decode bytes as UTF-8, which most of them are not."""
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return bytes(value).decode()
        except UnicodeDecodeError:
            return Binary(bytes(value))
    if type(value) is dict:
        return {key: _binary(each) for key, each in value.items()}
    return type(value)(map(_binary, value)) if type(value) in (list, tuple) else value


def _aware(value: Any, encode: Callable[[Any], Any]) -> Any:
    """The date-time format demands an offset."""
    if isinstance(value, datetime.datetime) and timezone.is_naive(value):
        value = timezone.make_aware(value)
    return encode(value)


def _is_never_null(node: Node) -> bool:
    if node["type"] == "default":
        return node.get("default", ...) is not None and _is_never_null(node["schema"])
    return node["type"] in _NEVER_NULL


def _refuse_none(shape: type, names: list[str], value: Any, encode: Callable[[Any], Any]) -> Any:
    """Nothing validates an instance of a dataclass, and pydantic writes null for any None."""
    if isinstance(value, shape):
        for name in names:
            if getattr(value, name) is None:
                raise TypeError(f"{shape.__name__}.{name} is None. Add '| None' to its type.")
    return encode(value)
