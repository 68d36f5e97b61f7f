"""The link to a stored file, and the view behind it. Whoever has the link may download."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core import signing
from django.core.handlers.asgi import ASGIRequest
from django.http import FileResponse, HttpRequest, HttpResponseBase, HttpResponseNotFound
from django.urls import NoReverseMatch, Resolver404, URLPattern, get_resolver, path, reverse
from django.utils.encoding import escape_uri_path
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from mcp_tools.files.storage import Ticket, open_file

URL_NAME = "mcp_tools_file"
SEGMENT = "files"

_source: ContextVar[tuple[Any, Any]] = ContextVar("source")


@contextmanager
def returned_by(declaration: Any, caller: Any) -> Iterator[None]:
    """A link that is made in here works for as long as that caller may use that tool or prompt."""
    token = _source.set((declaration, caller))
    try:
        yield
    finally:
        _source.reset(token)


def download_pattern(endpoint_route: str) -> URLPattern:
    route = f"{endpoint_route}/{SEGMENT}/<str:token>".lstrip("/")
    return path(route, download, name=URL_NAME)


@never_cache
@require_safe
def download(request: HttpRequest, token: str, **kwargs: Any) -> HttpResponseBase:
    try:
        ticket = Ticket.from_token(token)
    except signing.BadSignature:
        return _not_found()
    if (file := open_file(ticket)) is None:
        return _not_found()
    response = FileResponse(
        file, as_attachment=True, filename=ticket.name, content_type=ticket.media_type
    )
    # What a tool returns may be a user's upload, and must not run as a page of this site.
    response["Content-Security-Policy"] = "sandbox; default-src 'none'"
    response["X-Content-Type-Options"] = "nosniff"
    if isinstance(request, ASGIRequest):  # Where Django would read a sync iterator into memory.
        response.streaming_content = _in_threads(file.chunks())
    return response


download.login_required = False  # type: ignore[attr-defined]  # For LoginRequiredMiddleware.


def link_to(ticket: Ticket, request: HttpRequest) -> str | None:
    """Under the endpoint that was called, or else under any. None if the site routes none."""
    urlconf = getattr(request, "urlconf", None) or getattr(settings, "ROOT_URLCONF", None)
    if urlconf is None:
        return None
    resolver, tail = get_resolver(urlconf), f"/{SEGMENT}/{ticket.token}"
    with suppress(Resolver404):
        if resolver.resolve(request.path_info.rstrip("/") + tail).func is download:
            return request.build_absolute_uri(escape_uri_path(request.path.rstrip("/")) + tail)
    for name in _names(resolver):
        with suppress(NoReverseMatch):
            return request.build_absolute_uri(
                reverse(name, urlconf, kwargs={"token": ticket.token})
            )
    return None


def _names(resolver: Any, prefix: str = "") -> Iterator[str]:
    """The route's name in each namespace."""
    yield prefix + URL_NAME
    for namespace, (_, inner) in resolver.namespace_dict.items():
        yield from _names(inner, f"{prefix}{namespace}:")


def _not_found() -> HttpResponseBase:
    message = "This link has expired, or is not complete. Ask for the file again."
    return HttpResponseNotFound(message, content_type="text/plain")


async def _in_threads(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    while chunk := await sync_to_async(lambda: next(chunks, b""))():
        yield chunk
