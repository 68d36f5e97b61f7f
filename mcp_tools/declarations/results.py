"""What a tool returned, as a CallToolResult for the latest revision."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from enum import Enum
from types import GenericAlias, UnionType
from typing import Any, Union, get_args, get_origin

from django.core.files import File
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponseBase
from django.utils.functional import Promise
from pydantic import BaseModel, RootModel, ValidationError
from pydantic_core import from_json, to_json, to_jsonable_python

from mcp_tools.conf import get_settings
from mcp_tools.declarations.adapters import Adapter, adapter_for
from mcp_tools.declarations.annotations import bare, mentions, readable
from mcp_tools.declarations.encoding import Binary
from mcp_tools.declarations.instances import is_shape, read, simpler
from mcp_tools.declarations.problems import Path
from mcp_tools.declarations.schemas import is_finite, published_output
from mcp_tools.exceptions import ToolError
from mcp_tools.files.results import ReturnedFile, is_file
from mcp_tools.protocol import JSON, wire_types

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
            if self.schema and not value.is_error:  # The promise stands, however it is packed.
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
                return _with_wrapped_text({"content": [content_block(item) for item in items]})
        return self._data_result(value)

    def _data_result(self, value: Any) -> JSON:
        encoded: set[str] = set()

        def fallback(part: Any) -> Any:
            if isinstance(part, Binary):
                encoded.add(part.base64)
            return simpler(part)

        data = self.data(value, fallback)
        if isinstance(data, dict) and self._adapter is None and not is_shape(type(value)):
            result = {"content": [_text_block(json_text(data))]}
        else:
            result = data_result(data)
        if encoded:  # Nothing in the data itself tells these from bytes that are text.
            places = ", ".join(".".join(map(str, path)) for path in _paths_to(encoded, data))
            result["content"].append(_text_block(f"Binary, in URL-safe base64: {places}"))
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


def as_text(value: Any) -> str | None:
    """The value, if it is text."""
    if isinstance(value, Enum):
        value = value.value
    return str(value) if isinstance(value, str | Promise) else None


def jsonable(value: Any, fallback: Callable[[Any], Any] = simpler) -> Any:
    if isinstance(value, BaseModel):  # Its own serializer would take neither bytes nor lazy text.
        return adapter_for(type(value)).dump(value, fallback=fallback)
    if type(value) is list and value and isinstance(value[0], BaseModel):
        return [jsonable(item, fallback) for item in value]
    return to_jsonable_python(value, by_alias=True, fallback=fallback, bytes_mode="base64")


def json_text(data: Any) -> str:
    return to_json(data, inf_nan_mode="strings").decode()


def text_result(text: str) -> JSON:
    return _with_wrapped_text({"content": [_text_block(text)]})


def data_result(data: Any) -> JSON:
    text = json_text(data)
    if ("NaN" in text or "Infinity" in text) and not is_finite(data):
        if isinstance(data, dict):
            raise TypeError("Structured content cannot hold NaN or an infinity. Return None.")
        data = from_json(text)  # Which has them as text.
    structured = data if isinstance(data, dict) else {"result": data}
    return {"content": [_text_block(text)], "structuredContent": structured}


def error_result(message: str) -> JSON:
    return {"content": [{"type": "text", "text": _encodable(message)}], "isError": True}


def content_block(item: Any) -> JSON:
    if isinstance(item, wire_types.ContentBlock):
        block = wire(item)
        within_limit(block.get("resource", block).get("text", ""))
        return block
    if isinstance(item, ReturnedFile):
        return item.block()
    text = as_text(item)
    return _text_block(json_text(jsonable(item)) if text is None else text)


def wire(model: BaseModel) -> JSON:
    """An mcp_types model as JSON, less the fields that the server itself sets by revision."""
    return model.model_dump(
        mode="json",
        by_alias=True,
        exclude_none=True,
        exclude={"result_type", "ttl_ms", "cache_scope"},
        fallback=simpler,
    )


def within_limit(text: str) -> str:
    limit = get_settings().MAX_TEXT_LENGTH
    if len(text) > limit:
        raise ToolError(
            f"The result has {len(text):,} characters, and the limit is {limit:,}. "
            "Narrow the request, with a filter or a limit."
        )
    return _encodable(text)


def _encodable(text: str) -> str:
    """With the replacement character for half a surrogate pair, which UTF-8 cannot carry."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def ready_result(value: "wire_types.CallToolResult") -> JSON:
    result = {**wire(value), "content": [content_block(block) for block in value.content]}
    if not result["content"] and "structuredContent" in result:
        # Otherwise a revision without structured content would be sent nothing at all.
        result["content"] = [_text_block(json_text(result["structuredContent"]))]
    return result if value.is_error else _with_wrapped_text(result)


def _text_block(text: str) -> JSON:
    return {"type": "text", "text": within_limit(text)}


def _with_wrapped_text(result: JSON) -> JSON:
    """Without structured content, Gemini CLI parses the text into it, and rejects a non-object."""
    text = result["content"][0].get("text") if result["content"] else None
    if text and "structuredContent" not in result and not text.lstrip().startswith("{"):
        with suppress(ValueError):
            from_json(text, allow_inf_nan=False)
            return {**result, "structuredContent": {"result": text}}
    return result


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
