"""What HTTP alone decides about a request: its host, origin, size and media types."""

from functools import lru_cache

from django.conf import settings
from django.core.exceptions import DisallowedHost, RequestDataTooBig
from django.http import HttpRequest, UnreadablePostError
from django.http.request import split_domain_port

from mcp_tools.conf import get_settings
from mcp_tools.protocol.errors import InvalidRequest, quoted

JSON_TYPE, SSE_TYPE = "application/json", "text/event-stream"

_LOOPBACK = {"localhost", "127.0.0.1", "[::1]"}


def check_host_and_origin(request: HttpRequest) -> dict[str, str]:
    """The CORS headers for the reply. Raises InvalidRequest."""
    try:
        host = request.get_host()
    except DisallowedHost:
        raise InvalidRequest("The Host header is not in the site's ALLOWED_HOSTS.") from None
    origin = request.META.get("HTTP_ORIGIN")
    if origin is None:
        return {}
    if headers := cors_headers(request):
        return headers
    # After DNS rebinding a page is its own origin, so this rests on the host having been checked.
    host_is_checked = "*" not in settings.ALLOWED_HOSTS or split_domain_port(host)[0] in _LOOPBACK
    if host_is_checked and origin.lower() == f"{request.scheme}://{host}".lower():
        return {}
    raise InvalidRequest(
        f"The origin {quoted(origin)} is not in MCP_TOOLS['ALLOWED_ORIGINS'].", status=403
    )


def cors_headers(request: HttpRequest) -> dict[str, str]:
    origin = request.META.get("HTTP_ORIGIN", "")
    if origin.lower() not in (each.lower().rstrip("/") for each in get_settings().ALLOWED_ORIGINS):
        return {}
    return {
        "Access-Control-Allow-Origin": origin,
        "Access-Control-Expose-Headers": "Mcp-Session-Id, Retry-After, WWW-Authenticate",
        "Vary": "Origin",
    }


def preflight_headers(request: HttpRequest) -> dict[str, str]:
    # Echoed, since each tool can name Mcp-Param-* headers of its own.
    requested = request.META.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", "")
    return {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": requested if requested.isascii() else "",
        "Access-Control-Max-Age": "86400",
    }


def read_body(request: HttpRequest) -> bytes:
    media_type = (request.content_type or JSON_TYPE).lower()
    # WSGI servers report a missing Content-Type as text/plain.
    if media_type not in (JSON_TYPE, "text/plain"):
        raise InvalidRequest(f"The Content-Type must be {JSON_TYPE}.", status=415)
    if "wsgi.input" in request.META and "HTTP_TRANSFER_ENCODING" in request.META:
        raise InvalidRequest("Under WSGI, Django needs a Content-Length header.", status=411)
    try:
        return request.body
    except RequestDataTooBig:
        raise too_large() from None
    except (UnreadablePostError, ValueError):
        raise InvalidRequest("The body could not be read.") from None


def too_large() -> InvalidRequest:
    limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    return InvalidRequest(
        f"The body is too large: the limit is {limit:,} bytes (DATA_UPLOAD_MAX_MEMORY_SIZE).",
        status=413,
    )


@lru_cache(maxsize=32)
def accepted_types(header: str | None) -> tuple[bool, bool]:
    """Whether the client takes JSON, and whether it takes a stream. If it names neither, JSON."""
    accept = (header or "*/*").lower()
    takes_stream = SSE_TYPE in accept or "*/*" in accept or "text/*" in accept
    takes_json = JSON_TYPE in accept or "*/*" in accept or "application/*" in accept
    return takes_json or not takes_stream, takes_stream
