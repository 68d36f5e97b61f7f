"""A viewset's response as a tool's result, read as a REST client would read it."""

from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, urlsplit

from django.http import HttpRequest
from pydantic_core import from_json
from rest_framework.exceptions import APIException

from mcp_tools.conf import get_settings
from mcp_tools.declarations.instances import too_many_rows
from mcp_tools.declarations.results import data_result, text_result
from mcp_tools.files.results import ReturnedFile, chunks_of, error_text
from mcp_tools.protocol import JSON

ArgumentsFor = Callable[[dict[str, list[str]]], JSON]


class Refusal(APIException):
    def __init__(self, status: int, detail: Any) -> None:
        self.status_code, self.detail = status, detail


def result_of(response: Any, request: HttpRequest, url: str, arguments_for: ArgumentsFor) -> JSON:
    media_type = response.get("Content-Type", "").partition(";")[0].strip()
    if _is_file(response, media_type):
        return {"content": [ReturnedFile(response, request).block()]}
    content = _content_of(response)
    is_json = content and media_type.endswith(("/json", "+json"))
    data = from_json(content) if is_json else None
    if response.status_code >= 400:
        raise Refusal(response.status_code, data if is_json else error_text(response))
    if response.has_header("Location") and response.status_code >= 300:
        return text_result(f"See {response['Location']}")
    if not content or response.status_code == 204:
        return text_result("Done.")
    if is_json:
        if isinstance(data, list) and len(data) > get_settings().MAX_ROWS:
            raise too_many_rows()
        return data_result(_relink(data, url, arguments_for))
    return text_result(content.decode(response.charset))


def _is_file(response: Any, media_type: str) -> bool:
    """Whether it is a download, or else something that cannot be read as text."""
    if response.status_code >= 300 or not (response.streaming or response.content):
        return False
    is_text = media_type.startswith("text/") or media_type.endswith(
        ("/json", "+json", "/xml", "+xml")
    )
    return response.has_header("Content-Disposition") or not is_text


def _content_of(response: Any) -> bytes:
    if not response.streaming and not response.has_header("Content-Encoding"):
        return bytes(response.content)
    return b"".join(chunks_of(response, 4 * get_settings().MAX_TEXT_LENGTH))


def _relink(data: Any, url: str, arguments_for: ArgumentsFor, key: str = "") -> Any:
    """A model cannot follow a URL, so each link to a page becomes the arguments for it."""
    if isinstance(data, dict):
        return {key: _relink(value, url, arguments_for, key) for key, value in data.items()}
    is_page = key.startswith(("next", "prev", "first", "last"))
    if is_page and isinstance(data, str) and data.partition("?")[0] == url:
        return arguments_for(parse_qs(urlsplit(data).query))
    return data
