"""The view behind a file's link.

Whoever has the link may download, for as long as its caller could still get the file themselves.
"""

from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from typing import Any

from asgiref.sync import sync_to_async
from django.core.files import File
from django.core.handlers.asgi import ASGIRequest
from django.http import (
    FileResponse,
    HttpRequest,
    HttpResponse,
    HttpResponseBase,
    HttpResponseNotFound,
    HttpResponseRedirect,
)
from django.urls import URLPattern, path
from django.utils.http import content_disposition_header
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from mcp_tools import tenants
from mcp_tools.calls import links
from mcp_tools.database.rows import digest
from mcp_tools.models import StoredFile

REDIRECT_LIFETIME = 60  # Seconds. We cannot withdraw a storage's own URL.


def download_pattern(endpoint_route: str) -> URLPattern:
    route = f"{endpoint_route}/{links.SEGMENT}/<str:token>".lstrip("/")
    return path(route, download, name=links.URL_NAME)


@never_cache
@require_safe
@tenants.guarded
def download(request: HttpRequest, token: str, **kwargs: Any) -> HttpResponseBase:
    if (row := links.find(digest(token))) is None:
        return _not_found()
    with row.in_own_tenant():
        return attachment(row, request) if links.still_holds(row.grant) else _not_found()


download.login_required = False  # type: ignore[attr-defined]  # For LoginRequiredMiddleware.


def attachment(row: StoredFile, request: HttpRequest) -> HttpResponseBase:
    storage = links.storage()
    if not storage.exists(row.path):
        return _not_found()
    if request.method == "HEAD":  # A storage signs its URL for one method.
        response: HttpResponseBase = HttpResponse()
    elif url := _signed_url(storage, row):
        return HttpResponseRedirect(url)
    else:
        response = _streamed(storage.open(row.path), request)
    response["Content-Type"], response["Content-Length"] = row.media_type, row.size
    response["Content-Disposition"] = _disposition(row)
    # It may be a user's upload, and must not run as a page of this site.
    response["Content-Security-Policy"] = "sandbox; default-src 'none'"
    response["X-Content-Type-Options"] = "nosniff"
    return response


def _signed_url(storage: Any, row: StoredFile) -> str:
    """That of django-storages' backends, which would fetch the whole object before its first byte.

    It is empty unless the URL expires, and can give the file its name.
    """
    backends = links.backends_of(storage)
    disposition, kind, seconds = _disposition(row), row.media_type, REDIRECT_LIFETIME
    parameters: dict[str, Any]
    if "s3" in backends and storage.querystring_auth:
        if not storage.custom_domain:
            parameters = {"ResponseContentDisposition": disposition, "ResponseContentType": kind}
        elif storage.cloudfront_signer:
            parameters = {
                "response-content-disposition": disposition,
                "response-content-type": kind,
            }
        else:
            return ""
        return str(storage.url(row.path, parameters=parameters, expire=seconds))
    if "gcloud" in backends and storage.querystring_auth and storage.default_acl != "publicRead":
        parameters = {"response_disposition": disposition, "response_type": kind}
        return str(storage.url(row.path, {**parameters, "expiration": timedelta(seconds=seconds)}))
    if "azure_storage" in backends and storage.expiration_secs:
        parameters = {"content_disposition": disposition, "content_type": kind}
        return str(storage.url(row.path, expire=seconds, parameters=parameters))
    return ""


def _disposition(row: StoredFile) -> str:
    return content_disposition_header(True, row.name) or "attachment"


def _streamed(file: "File[bytes]", request: HttpRequest) -> HttpResponseBase:
    response = FileResponse(file)
    if isinstance(request, ASGIRequest):  # Where Django would read a sync iterator into memory.
        response.streaming_content = _in_threads(file.chunks())
    return response


def _not_found() -> HttpResponseBase:
    message = "This link has expired, or is not complete. Ask for the file again."
    return HttpResponseNotFound(message, content_type="text/plain")


async def _in_threads(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    while chunk := await sync_to_async(lambda: next(chunks, b""))():
        yield chunk
