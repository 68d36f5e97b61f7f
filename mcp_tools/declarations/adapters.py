"""Pydantic's validation and encoding of one type, with the few changes that a tool needs.

The changes are made to a copy of the type's core schema, so they reach every depth and leave the
project's own models alone. This is the only module that uses a private name of pydantic.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode
from pydantic_core import SchemaSerializer, SchemaValidator, to_json

from mcp_tools.declarations.core_schemas import Change, Node, changed, innermost
from mcp_tools.declarations.encoding import encoding
from mcp_tools.declarations.generator import json_schema_of
from mcp_tools.declarations.problems import MAX_COLLECTED
from mcp_tools.declarations.validation import for_arguments, for_results
from mcp_tools.protocol import JSON

T = TypeVar("T")


class Adapter:
    def __init__(self, annotation: Any) -> None:
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        adapter.rebuild()  # For a model that defers its build.
        self._core: Node = adapter.core_schema
        self._definitions = {each["ref"]: each for each in self._core.get("definitions", ())}

    def schema(self, mode: JsonSchemaMode = "validation") -> JSON:
        return json_schema_of(self._core, mode)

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
        return self._validator(for_arguments, fail_fast=False)

    @cached_property
    def _for_many_arguments(self) -> SchemaValidator:
        return self._validator(for_arguments, fail_fast=True)

    @cached_property
    def _for_results(self) -> SchemaValidator:
        return self._validator(for_results, may_rewrite=False)

    @cached_property
    def _for_columns(self) -> SchemaValidator:
        return self._validator(for_results, may_rewrite=True)

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        return self._build(SchemaSerializer, partial(encoding, is_promised=False))

    @cached_property
    def _for_promises(self) -> SchemaSerializer:
        return self._build(SchemaSerializer, partial(encoding, is_promised=True))

    def _validator(self, change: Callable[..., Node], **options: bool) -> SchemaValidator:
        change = partial(change, definitions=self._definitions, **options)
        return self._build(SchemaValidator, change)

    def _build(self, kind: Callable[..., T], change: Change) -> T:
        config = innermost(self._core, self._definitions).get("config")
        # Otherwise each model inside would bring the validator that its class already has.
        return kind(changed(self._core, change, {}), config, _use_prebuilt=False)


@cache
def adapter_for(shape: Any) -> Adapter:
    return Adapter(shape)
