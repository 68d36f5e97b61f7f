"""What a function returned, read as its return annotation says."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from types import GenericAlias, UnionType
from typing import Any, Union, get_args, get_origin

from django.core.files import File
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponseBase
from pydantic import RootModel, ValidationError

from mcp_tools.files.results import ReturnedFile, is_file
from mcp_tools.protocol import JSON, wire_types
from mcp_tools.schemas.adapters import Adapter, Binary
from mcp_tools.schemas.introspection import bare, mentions, readable
from mcp_tools.schemas.json_schema import published_output
from mcp_tools.schemas.problems import Path
from mcp_tools.schemas.results import (
    as_text,
    blocks_result,
    data_result,
    is_shape,
    json_text,
    jsonable,
    read,
    ready_result,
    simpler,
    text_block,
    text_result,
)

_PLAIN = frozenset({bool, dict, float, int, str, type(None)})


class Returns:
    """A handler's return annotation: the schema it promises, and how values are read."""

    def __init__(self, annotation: Any = Any) -> None:
        self.annotation = readable(annotation)
        if get_origin(kind := bare(self.annotation)) is Iterator:  # Pydantic has no such type.
            self.annotation = GenericAlias(list, get_args(kind) or Any)
        self.schema: JSON | None = None
        self._adapter: Adapter | None = None
        # A queryset may well be one of .values().
        if mentions(self.annotation, _is_model, skipping=QuerySet):
            raise ValueError(
                "a Django instance has no declared shape. Annotate the result with a pydantic "
                "model that lists the fields to show."
            )
        if mentions(self.annotation, _has_fields) and not mentions(self.annotation, _is_wire_type):
            self._adapter = Adapter(_without_files(self.annotation))
            schema = published_output(self._adapter.schema("serialization"))
            is_promised = schema.get("type") == "object" and not mentions(self.annotation, _is_file)
            self.schema = schema if is_promised else None

    def data(self, value: Any, fallback: Callable[[Any], Any] = simpler) -> Any:
        """The value as plain JSON data."""
        if self._adapter is None:
            return jsonable(value, fallback)
        try:
            value = read(value, self.annotation)
            value = self._adapter.validate_result(value, by_name=True)
        except ValidationError as error:
            # Not the model's mistake, so it must not look like one.
            raise TypeError(f"The result does not fit the return annotation: {error}") from None
        return self._adapter.dump(
            value, is_promised=self.schema is not None, fallback=fallback, warnings="error"
        )

    def tool_result(self, value: Any) -> JSON:
        if isinstance(value, wire_types.CallToolResult):
            if self.schema and not value.is_error:  # Raises if it breaks the output schema.
                self.data(value.structured_content)
            return ready_result(value)
        if self.schema is None:
            if type(value) in (int, bool):
                return data_result(value)
            if (text := as_text(value)) is not None:
                return text_result(text)
            if value is None and bare(self.annotation) in (None, type(None)):
                return text_result("Done.")
            items = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(item, (wire_types.ContentBlock, ReturnedFile)) for item in items):
                return blocks_result(items)
        return self._data_result(value)

    def _data_result(self, value: Any) -> JSON:
        encoded: set[str] = set()

        def fallback(part: Any) -> Any:
            if isinstance(part, Binary):
                encoded.add(part.base64)
            return simpler(part)

        data = self.data(value, fallback)
        if isinstance(data, dict) and self._adapter is None and not is_shape(type(value)):
            result = {"content": [text_block(json_text(data))]}
        else:
            result = data_result(data)
        if encoded:  # Nothing in the data itself tells these from bytes that are text.
            places = ", ".join(".".join(map(str, path)) for path in _paths_to(encoded, data))
            result["content"].append(text_block(f"Binary, in URL-safe base64: {places}"))
        return result


def _paths_to(texts: set[str], data: Any, path: Path = ()) -> Iterator[Path]:
    if isinstance(data, dict | list):
        for step, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _paths_to(texts, item, (*path, step))
    elif data in texts:
        yield path


def with_files(value: Any, request: HttpRequest) -> Any:
    """What a handler returned, with each file in it tied to the request that may link to it."""
    if type(value) in _PLAIN:
        return value
    if inspect.isawaitable(value):
        return _with_files_later(value, request)
    if isinstance(value, list | tuple) and any(map(is_file, value)):
        return [with_files(item, request) for item in value]
    if isinstance(value, HttpResponseBase) and value.status_code // 100 == 3:
        return f"See {value.get('Location')}"
    return ReturnedFile(value, request) if is_file(value) else value


async def _with_files_later(value: Awaitable[Any], request: HttpRequest) -> Any:
    return with_files(await value, request)


def _without_files(annotation: Any) -> Any:
    """A union of a shape and a file, less the file, which pydantic knows nothing of."""
    if not mentions(annotation, _is_file):
        return annotation
    others = tuple(each for each in get_args(bare(annotation)) if not mentions(each, _is_file))
    return Union[others] if get_origin(bare(annotation)) in (Union, UnionType) else Any  # noqa: UP007


def _has_fields(kind: Any) -> bool:
    return is_shape(kind) or (isinstance(kind, type) and issubclass(kind, RootModel))


def _is_model(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Model)


def _is_file(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, File | HttpResponseBase)


def _is_wire_type(kind: Any) -> bool:
    return str(getattr(kind, "__module__", "")).startswith("mcp_types")
