"""The view behind a file's link.

Whoever has the link may download, for as long as its caller could still get the file themselves.
"""

import json
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from datetime import timedelta
from typing import Any

from asgiref.sync import sync_to_async
from django.core.exceptions import PermissionDenied
from django.core.files import File
from django.core.handlers.asgi import ASGIRequest
from django.http import (
    FileResponse,
    Http404,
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
from mcp_tools.calls import callers, links
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import is_oauth_token
from mcp_tools.conf import get_settings
from mcp_tools.declarations.registry import by_key
from mcp_tools.models import StoredFile

REDIRECT_LIFETIME = 60  # Seconds. We cannot withdraw a storage's own URL.


def download_pattern(endpoint_route: str) -> URLPattern:
    route = f"{endpoint_route}/{links.SEGMENT}/<str:token>".lstrip("/")
    return path(route, download, name=links.URL_NAME)


@never_cache
@require_safe
@tenants.guarded
def download(request: HttpRequest, token: str, **kwargs: Any) -> HttpResponseBase:
    row = links.find(token)
    is_reachable = not tenants.shares_tables() or tenants.is_undecided()
    if row is None or not (is_reachable or row.tenant == tenants.current()):
        return _not_found()
    with row.in_own_tenant():
        storage = links.storage()
        if not (row.grant and _still_holds(row.grant) and storage.exists(row.path)):
            return _not_found()
        if request.method == "HEAD":  # A storage signs its URL for one method.
            response: HttpResponseBase = HttpResponse()
        elif url := _signed_url(storage, row):
            return HttpResponseRedirect(url)
        else:
            response = _streamed(storage.open(row.path), request)
    response["Content-Type"], response["Content-Length"] = row.media_type, row.size
    response["Content-Disposition"] = _disposition(row)
    # What a tool returns may be a user's upload, and must not run as a page of this site.
    response["Content-Security-Policy"] = "sandbox; default-src 'none'"
    response["X-Content-Type-Options"] = "nosniff"
    return response


download.login_required = False  # type: ignore[attr-defined]  # For LoginRequiredMiddleware.


def _signed_url(storage: Any, row: StoredFile) -> str:
    """That of django-storages' backends, which would fetch the whole object before its first byte.

    It is empty unless the URL expires, and can give the file its name.
    """
    modules = {kind.__module__.removeprefix("storages.backends.") for kind in type(storage).__mro__}
    disposition, kind, seconds = _disposition(row), row.media_type, REDIRECT_LIFETIME
    parameters: dict[str, Any]
    if "s3" in modules and storage.querystring_auth:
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
    if "gcloud" in modules and storage.querystring_auth and storage.default_acl != "publicRead":
        parameters = {"response_disposition": disposition, "response_type": kind}
        return str(storage.url(row.path, {**parameters, "expiration": timedelta(seconds=seconds)}))
    if "azure_storage" in modules and storage.expiration_secs:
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


def _still_holds(grant: str) -> bool:
    key, is_tool, names, who = json.loads(grant)
    registry = by_key.get(key)
    if registry is None or (caller := callers.load(who, registry)) is None:
        return False
    if _has_expired(caller.auth) or not caller.has_scope(write=False):
        return False
    if not (caller.request.user.is_authenticated or get_settings().ALLOW_ANONYMOUS):
        return False
    try:
        caller.in_site(lambda: None)
    except (PermissionDenied, Http404):  # The site's middleware would refuse the call.
        return False
    gate = Gate(caller)
    if not is_tool:
        return all(
            name in registry.prompts and gate.allows(registry.prompts[name]) for name in names
        )
    entries = [caller.catalog.find(registry, name) for name in names]
    return all(
        entry and caller.has_scope(write=not entry.read_only) and not gate.refusal(entry)
        for entry in entries
    )


def _has_expired(auth: Any) -> bool:
    """A waiting call outlives these, as its client need not be there to refresh them."""
    if isinstance(auth, Mapping):
        return bool(auth.get("exp")) and float(auth["exp"]) < time.time()
    return is_oauth_token(auth) and bool(auth.is_expired())


def _not_found() -> HttpResponseBase:
    message = "This link has expired, or is not complete. Ask for the file again."
    return HttpResponseNotFound(message, content_type="text/plain")


async def _in_threads(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    while chunk := await sync_to_async(lambda: next(chunks, b""))():
        yield chunk
