"""The view behind a file's link.

Whoever has the link may download, for as long as its caller could still get the file themselves.
"""

import json
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from asgiref.sync import sync_to_async
from django.core import signing
from django.core.exceptions import PermissionDenied
from django.core.handlers.asgi import ASGIRequest
from django.http import FileResponse, Http404, HttpRequest, HttpResponseBase, HttpResponseNotFound
from django.urls import URLPattern, path
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from mcp_tools import files, tenants
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller, is_oauth_token
from mcp_tools.conf import get_settings
from mcp_tools.declarations.registry import by_key
from mcp_tools.declarations.tools import Declaration, Tool
from mcp_tools.exceptions import ToolError
from mcp_tools.secrets.sealing import BrokenSeal, seal, unseal
from mcp_tools.stored import callers


def download_pattern(endpoint_route: str) -> URLPattern:
    route = f"{endpoint_route}/{files.SEGMENT}/<str:token>".lstrip("/")
    return path(route, download, name=files.URL_NAME)


@never_cache
@require_safe
@tenants.guarded
def download(request: HttpRequest, token: str, **kwargs: Any) -> HttpResponseBase:
    try:
        ticket = files.Ticket.from_token(token)
    except signing.BadSignature:
        return _not_found()
    if ticket.tenant != tenants.current() and not tenants.is_undecided():
        return _not_found()
    with tenants.activated(ticket.tenant):
        file = files.open_file(ticket) if _still_holds(files.read_grant(ticket)) else None
    if file is None:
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


def _grant(declaration: Declaration, caller: Caller) -> str:
    """Who got the file, and from what. It is sealed, as the storage may be public."""
    try:
        who = callers.dump(caller)
    except ToolError:
        raise ToolError(
            "The file is too large to embed, and a link needs a user and a credential that are in "
            "the site's database, to check them again. Narrow the request."
        ) from None
    return seal(
        json.dumps([caller.registry.key, isinstance(declaration, Tool), declaration.name, who])
    )


files.make_grant = _grant


def _still_holds(grant: str) -> bool:
    try:
        key, is_tool, name, who = json.loads(unseal(grant))
    except BrokenSeal:
        return False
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
    if not is_tool:
        return name in registry.prompts and Gate(caller).allows(registry.prompts[name])
    if (tool := registry.tools.get(name)) is None:
        return False
    entry = caller.catalog.entry(registry, tool)
    return caller.has_scope(write=not entry.read_only) and not Gate(caller).refusal(entry)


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
