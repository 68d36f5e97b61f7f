"""Text, data and content blocks, as a CallToolResult for the latest revision."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from typing import Any

from django.utils.functional import Promise
from pydantic import BaseModel
from pydantic_core import from_json, to_json, to_jsonable_python

from mcp_tools.conf import get_settings
from mcp_tools.declarations.adapters import adapter_for
from mcp_tools.declarations.instances import simpler
from mcp_tools.declarations.schemas import is_finite, raw_validator
from mcp_tools.exceptions import ToolError
from mcp_tools.files.results import ReturnedFile
from mcp_tools.protocol import JSON, wire_types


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
    return _with_wrapped_text({"content": [text_block(text)]})


def blocks_result(items: Iterable[Any]) -> JSON:
    return _with_wrapped_text({"content": [content_block(item) for item in items]})


def data_result(data: Any) -> JSON:
    text = json_text(data)
    if ("NaN" in text or "Infinity" in text) and not is_finite(data):
        if isinstance(data, dict):
            raise TypeError("Structured content cannot hold NaN or an infinity. Return None.")
        data = from_json(text)  # Which has them as text.
    structured = data if isinstance(data, dict) else {"result": data}
    return {"content": [text_block(text)], "structuredContent": structured}


def with_notice(result: JSON, notice: str, output_schema: JSON | None = None) -> JSON:
    """With a further block of text. It is a field too, as some clients show only the data."""
    result = {**result, "content": [*result["content"], text_block(notice)]}
    if isinstance(data := result.get("structuredContent"), dict):
        name = "notice"
        while name in data:
            name = f"mcp_{name}"
        noticed = {**data, name: notice}
        if not (output_schema and raw_validator(output_schema)(noticed)):
            result["structuredContent"] = noticed
    return result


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
    return text_block(json_text(jsonable(item)) if text is None else text)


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
        result["content"] = [text_block(json_text(result["structuredContent"]))]
    return result if value.is_error else _with_wrapped_text(result)


def text_block(text: str) -> JSON:
    return {"type": "text", "text": within_limit(text)}


def _with_wrapped_text(result: JSON) -> JSON:
    """Without structured content, Gemini CLI parses the text into it, and rejects a non-object."""
    text = result["content"][0].get("text") if result["content"] else None
    if text and "structuredContent" not in result and not text.lstrip().startswith("{"):
        with suppress(ValueError):
            from_json(text, allow_inf_nan=False)
            return {**result, "structuredContent": {"result": text}}
    return result
