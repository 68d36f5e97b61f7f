"""Putting a request through the site to an API's view, and reading the response as a client."""

from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, urlsplit
from weakref import WeakKeyDictionary

from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest
from pydantic_core import from_json
from rest_framework.exceptions import APIException

from mcp_tools.conf import get_settings
from mcp_tools.declarations.context import Context
from mcp_tools.exceptions import ToolError
from mcp_tools.files import ReturnedFile, chunks_of, error_text
from mcp_tools.protocol import JSON
from mcp_tools.schemas.results import data_result, text_result, too_many_rows
from mcp_tools.site.passes import SitePass, answer_to, bare_response, refusal

Auth = Callable[[Context], Any] | None  # It gives the caller's credential for the API.

_STATUSES: dict[type, int] = {PermissionDenied: 403, Http404: 404}

# One list of tools asks for each of them, and the project's function may well query.
_known: WeakKeyDictionary[Context, dict[Auth, Any]] = WeakKeyDictionary()


def credential(auth: Auth, context: Context) -> Any:
    if auth is None:
        return None
    known = _known.setdefault(context, {})
    if auth not in known:
        known[auth] = auth(context)
    return known[auth]


def keep_apart_in_caches(request: HttpRequest, user: Any) -> None:
    """A caller without this header must not share a cache that varies on it with the others."""
    request.META.setdefault("HTTP_AUTHORIZATION", f"MCP {user.pk}")


def call_view(site_pass: SitePass[Any], view: Callable[[], Any]) -> bool:
    """Give the pass its response. False if the middleware made that of the view's exception."""
    try:
        site_pass.response = view()
    except ToolError:
        raise
    except Exception as error:
        site_pass.response = answer_to(error, site_pass.request)
        if site_pass.response is None:
            site_pass.response = bare_response(_STATUSES.get(type(error), 500))
            raise
        return False
    return True


def send(site_pass: SitePass[bool], *, takes_cached: bool) -> bool:
    """Leave the pass with a reply that can be used, or raise. False if that is from a cache.

    Its work says whether the view was reached.
    """
    site_pass.send()
    if site_pass.outcome.done() and site_pass.outcome.result():
        return site_pass.result()
    reply = site_pass.reply
    is_data = reply.has_header("Age") or "json" in reply.get("Content-Type", "")
    if not (takes_cached and reply.status_code == 200 and is_data):
        raise refusal(reply)
    return False


ArgumentsFor = Callable[[dict[str, list[str]]], JSON]


class Refusal(APIException):
    def __init__(self, status: int, detail: Any) -> None:
        self.status_code, self.detail = status, detail


def result_of(
    response: Any, request: HttpRequest, method: str, url: str, arguments_for: ArgumentsFor
) -> JSON:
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
        return text_result("The API answered with no content." if method == "get" else "Done.")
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
