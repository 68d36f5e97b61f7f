"""A viewset's response as a tool's result, read as a REST client would read it."""

import base64
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, urlsplit

from pydantic_core import from_json
from rest_framework.exceptions import APIException

from mcp_tools.conf import get_settings
from mcp_tools.declarations.instances import too_many_rows
from mcp_tools.declarations.results import data_result, text_result, within_limit
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON

ArgumentsFor = Callable[[dict[str, list[str]]], JSON]


class Refusal(APIException):
    def __init__(self, status: int, detail: Any) -> None:
        self.status_code, self.detail = status, detail


def result_of(response: Any, url: str, arguments_for: ArgumentsFor) -> JSON:
    content = _content_of(response)
    media_type = response.get("Content-Type", "").partition(";")[0].strip()
    is_json = content and media_type.endswith(("/json", "+json"))
    data = from_json(content) if is_json else None
    if response.status_code >= 400:
        raise Refusal(response.status_code, data if is_json else response.reason_phrase)
    if response.has_header("Location") and response.status_code >= 300:
        return text_result(f"See {response['Location']}")
    if not content or response.status_code == 204:
        return text_result("Done.")
    if is_json:
        if isinstance(data, list) and len(data) > get_settings().MAX_ROWS:
            raise too_many_rows()
        return data_result(_relink(data, url, arguments_for))
    if media_type.startswith("text/") or media_type.endswith("xml"):
        return text_result(content.decode(response.charset))
    encoded = within_limit(base64.b64encode(content).decode())
    if media_type.startswith("image/"):
        return {"content": [{"type": "image", "data": encoded, "mimeType": media_type}]}
    file = {"uri": "response:body", "mimeType": media_type, "blob": encoded}
    return {"content": [{"type": "resource", "resource": file}]}


def _content_of(response: Any) -> bytes:
    if not response.streaming:
        return bytes(response.content)
    content = bytearray()
    try:
        for chunk in response:
            content += chunk
            if len(content) > 4 * get_settings().MAX_TEXT_LENGTH:
                raise ToolError("The response is too large to return. Narrow the request.")
    finally:
        # Not response.close(), which would tell Django that the request has finished.
        for close in response._resource_closers:
            close()
    return bytes(content)


def _relink(data: Any, url: str, arguments_for: ArgumentsFor, key: str = "") -> Any:
    """A model cannot follow a URL, so each link to a page becomes the arguments for it."""
    if isinstance(data, dict):
        return {key: _relink(value, url, arguments_for, key) for key, value in data.items()}
    is_page = key.startswith(("next", "prev", "first", "last"))
    if is_page and isinstance(data, str) and data.partition("?")[0] == url:
        return arguments_for(parse_qs(urlsplit(data).query))
    return data
