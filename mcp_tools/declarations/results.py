"""What a tool returned, as a CallToolResult for the latest revision."""

import math
from typing import Annotated, Any, get_args, get_origin

import mcp_types
from django.db.models import Model, QuerySet
from django.utils import timezone
from django.utils.dateparse import parse_datetime
from django.utils.functional import Promise
from pydantic import BaseModel, RootModel, TypeAdapter, ValidationError
from pydantic_core import to_json, to_jsonable_python

from mcp_tools.conf import get_settings
from mcp_tools.declarations.instances import is_shape, mentions_shape, read, simpler
from mcp_tools.declarations.schemas import readable, schema_of
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, subschemas

CONTENT_BLOCKS = get_args(mcp_types.ContentBlock)


class Returns:
    """A handler's return annotation: the schema it promises, and how values are read."""

    def __init__(self, annotation: Any = Any) -> None:
        self.annotation = readable(annotation)
        self.schema: JSON | None = None
        self._adapter: TypeAdapter[Any] | None = None
        self._needs_repair = False
        annotated = get_origin(self.annotation) is Annotated
        inner = get_args(self.annotation)[0] if annotated else self.annotation
        if _mentions_model(inner):
            raise ValueError(
                "a Django instance has no declared shape. Annotate the result with a pydantic "
                "model that lists the fields to show."
            )
        if _is_root_model(inner) or (mentions_shape(inner) and not _mentions_wire_type(inner)):
            self._adapter = TypeAdapter(self.annotation)
            schema = schema_of(self._adapter, "serialization")
            self.schema = schema if schema.get("type") == "object" else None
            self._needs_repair = any(map(_may_need_repair, subschemas(self.schema or {})))

    def data(self, value: Any) -> Any:
        """The value as plain JSON data."""
        if self._adapter is None:
            return jsonable(value)
        try:
            value = read(value, self.annotation)
            value = self._adapter.validate_python(value, from_attributes=True, by_name=True)
        except ValidationError as error:
            # Not the model's mistake, so it must not look like one.
            raise TypeError(f"The result does not fit the return annotation: {error}") from None
        data = self._adapter.dump_python(
            value, mode="json", by_alias=True, fallback=simpler, warnings="error"
        )
        return _repair(data, self.schema, self.schema or {}) if self._needs_repair else data

    def tool_result(self, value: Any) -> JSON:
        if isinstance(value, mcp_types.CallToolResult):
            if self.schema and not value.is_error:  # The promise stands, however it is packed.
                self.data(value.structured_content)
            return ready_result(value)
        if self.schema is None:
            if type(value) in (int, bool):
                return text_result(json_text(value))
            if isinstance(value, str | Promise):
                return text_result(str(value))
            if value is None and self.annotation in (None, type(None)):
                return text_result("Done.")
            items = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(item, CONTENT_BLOCKS) for item in items):
                return {"content": [content_block(item) for item in items]}
        data = self.data(value)
        structured = self._adapter is not None or is_shape(type(value))
        return data_result(data) if structured else text_result(json_text(data))


def jsonable(value: Any) -> Any:
    return to_jsonable_python(value, by_alias=True, fallback=simpler, bytes_mode="base64")


def json_text(data: Any) -> str:
    return to_json(data, inf_nan_mode="strings").decode()


def text_result(text: str) -> JSON:
    return {"content": [{"type": "text", "text": within_limit(text)}]}


def data_result(data: Any) -> JSON:
    result = text_result(json_text(data))
    if isinstance(data, dict):
        text = result["content"][0]["text"]
        if ("NaN" in text or "Infinity" in text) and not _is_finite(data):
            raise TypeError("Structured content cannot hold NaN or an infinity. Return None.")
        result["structuredContent"] = data
    return result


def error_result(message: str) -> JSON:
    return {"content": [{"type": "text", "text": _encodable(message)}], "isError": True}


def content_block(item: Any) -> JSON:
    if isinstance(item, CONTENT_BLOCKS):
        block = wire(item)
        within_limit(block.get("resource", block).get("text", ""))
        return block
    text = str(item) if isinstance(item, str | Promise) else json_text(jsonable(item))
    return {"type": "text", "text": within_limit(text)}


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


def ready_result(value: mcp_types.CallToolResult) -> JSON:
    result = {**wire(value), "content": [content_block(block) for block in value.content]}
    if not result["content"] and "structuredContent" in result:
        # Otherwise a revision without structured content would be sent nothing at all.
        result.update(text_result(json_text(result["structuredContent"])))
    return result


def _is_root_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, RootModel)


def _mentions_model(annotation: Any) -> bool:
    if isinstance(annotation, type) and issubclass(annotation, Model):
        return True
    is_queryset = get_origin(annotation) is QuerySet  # It may well be one of .values().
    return not is_queryset and any(map(_mentions_model, get_args(annotation)))


def _mentions_wire_type(annotation: Any) -> bool:
    module = getattr(annotation, "__module__", "")
    return module.startswith("mcp_types") or any(map(_mentions_wire_type, get_args(annotation)))


def _is_finite(data: Any) -> bool:
    if isinstance(data, dict | list):
        return all(map(_is_finite, data.values() if isinstance(data, dict) else data))
    return not isinstance(data, float) or math.isfinite(data)


def _may_need_repair(schema: JSON) -> bool:
    return schema.get("format") == "date-time"


def _repair(data: Any, schema: Any, root: JSON) -> Any:
    """Give an offset to each date-time that lacks one: clients check the format."""
    for option in branches(schema, root):
        if isinstance(data, str) and _may_need_repair(option):
            moment = parse_datetime(data)
            if moment is not None and timezone.is_naive(moment):
                return timezone.make_aware(moment).isoformat()
        elif isinstance(data, list) and "items" in option:
            first = option.get("prefixItems", ())
            data = [
                _repair(item, first[index] if index < len(first) else option["items"], root)
                for index, item in enumerate(data)
            ]
        elif isinstance(data, dict) and "properties" in option:
            fields, others = option["properties"], option.get("additionalProperties")
            data = {key: _repair(item, fields.get(key, others), root) for key, item in data.items()}
    return data
