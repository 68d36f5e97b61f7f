"""The view behind an upload's link: a PUT takes the file, and a GET gives a page that sends one.

The link is the whole credential. No cookie counts here, so a page of any origin may send to it.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from django.apps import apps
from django.core.files import File
from django.http import HttpRequest, HttpResponse, JsonResponse, UnreadablePostError
from django.shortcuts import render
from django.urls import URLPattern, path
from django.utils.module_loading import import_string
from django.views.decorators.cache import never_cache

from mcp_tools import tenants
from mcp_tools.calls import links, uploads
from mcp_tools.calls.uploads import Refusal
from mcp_tools.conf import get_settings
from mcp_tools.protocol import JSON
from mcp_tools.site.passes import exempt

IN_PATH = f"/{links.SEGMENT}/{uploads.PREFIX}"
ADMIT = "mcp_tools.admit"  # In the scope, while MCPRouter holds the body back: what lets it come.

_METHODS = "GET, HEAD, OPTIONS, PUT"
_AS_IT_IS = "Send the whole file, as it is, as the body of a PUT: curl -T FILE URL"

logger = logging.getLogger("mcp_tools")


def upload_pattern(endpoint_route: str) -> URLPattern:
    """It lies under the downloads' route, so a proxy or a firewall needs one rule for both."""
    if apps.is_installed("corsheaders"):  # Its middleware answers every preflight by itself.
        import_string("corsheaders.signals.check_request_enabled").connect(_is_for_a_link)
    return path(f"{endpoint_route}{IN_PATH}<str:rest>".lstrip("/"), upload)


@exempt
@never_cache
@tenants.guarded
def upload(request: HttpRequest, rest: str, **kwargs: Any) -> HttpResponse:
    token = uploads.PREFIX + rest
    if request.method == "OPTIONS":
        response = HttpResponse(status=204)
        response["Access-Control-Allow-Methods"] = _METHODS
        response["Access-Control-Allow-Headers"] = "*"
    elif request.method in ("GET", "HEAD"):
        response = _page(request, token)
    else:
        try:
            response = _receive(request, token)
        except Refusal as refusal:
            _drain(request)
            response = _json(refusal.status, {"error": str(refusal)})
    response["Allow"], response["Access-Control-Allow-Origin"] = _METHODS, "*"
    response["Referrer-Policy"] = "no-referrer"
    # Django would log the path of a refusal, and the link may still work.
    response._has_been_logged = True  # type: ignore[attr-defined]
    return response


def _receive(request: Any, token: str) -> HttpResponse:
    if request.method != "PUT":
        raise Refusal(405, _AS_IT_IS)
    row, headers = uploads.find_link(token), request.headers
    is_encoded = headers.get("Content-Encoding", "identity").lower() != "identity"
    if is_encoded or request.content_type == "multipart/form-data" or "Content-Range" in headers:
        raise Refusal(415, _AS_IT_IS)
    if (size := length_of(headers)) is None:
        raise Refusal(411, f"The request has no Content-Length. {_AS_IT_IS}")
    name = request.GET.get("name", "")
    try:
        if admit := getattr(request, "scope", {}).get(ADMIT):
            uploads.check(row, size, name)
            admit()
            return HttpResponse(status=202)
        uploads.receive(row, request, size, name)
    except UnreadablePostError:
        raise Refusal(400, "The transfer broke off. Send the file again.") from None
    except Refusal:
        raise
    except Exception:  # An error page would tell the sender nothing, and would report the link.
        logger.exception("Could not store the upload %s.", row.pk)
        raise Refusal(503, "The site could not store the file. Try again later.") from None
    return _json(201, {"name": row.name, "size": row.size})


def length_of(headers: Mapping[str, str]) -> int | None:
    length = headers.get("content-length", "")
    is_number = length.isascii() and length.isdecimal() and len(length) < 20
    # With both, a server goes by the chunks.
    return int(length) if is_number and "transfer-encoding" not in headers else None


def _drain(request: HttpRequest) -> None:
    """A WSGI server hangs up on a body that is unread, and nginx then loses the reply.

    A sender that has said `Expect` is still waiting to send it.
    """
    size = length_of(request.headers)
    if size and size <= get_settings().MAX_UPLOAD_SIZE and "Expect" not in request.headers:
        with suppress(UnreadablePostError):
            while request.read(File.DEFAULT_CHUNK_SIZE):
                pass


def _page(request: HttpRequest, token: str) -> HttpResponse:
    try:
        row = uploads.find_link(token)
    except Refusal as refusal:
        return render(request, "mcp_tools/upload.html", {"error": refusal}, status=refusal.status)
    with row.in_own_tenant():
        context = {"name": row.name, "max_size": uploads.room_for(row), "user": links.user_of(row)}
    return render(request, "mcp_tools/upload.html", {"upload": context})


def _json(status: int, data: JSON) -> HttpResponse:
    style = {"ensure_ascii": False, "separators": (",", ":")}
    return JsonResponse(data, status=status, json_dumps_params=style)


def _is_for_a_link(request: HttpRequest, **kwargs: Any) -> bool:
    *_, folder, last = f"/{request.path_info}".split("/")
    return folder == links.SEGMENT and uploads.is_signed(last)
