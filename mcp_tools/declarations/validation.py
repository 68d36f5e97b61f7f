"""How one node of a core schema is validated, where pydantic's own way does not suit a tool."""

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

from pydantic_core import core_schema

from mcp_tools.declarations.conversions import without_rewriting, without_timestamps
from mcp_tools.declarations.core_schemas import (
    CONTAINERS,
    WITH_FIELDS,
    Definitions,
    Node,
    changed,
    fields_of,
    innermost,
    paths_of,
)
from mcp_tools.declarations.discriminators import discriminated
from mcp_tools.declarations.problems import UNSHOWN_STEP
from mcp_tools.declarations.unions import argument_distance, result_distance
from mcp_tools.protocol import JSON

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
