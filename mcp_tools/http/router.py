"""Serves an endpoint straight from ASGI, on a pool of threads, and screens uploads."""

import asyncio
import inspect
import io
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.core.handlers.asgi import ASGIHandler, ASGIRequest, get_script_prefix
from django.urls import Resolver404, ResolverMatch, URLResolver, get_resolver, set_script_prefix

from mcp_tools.http import uploads
from mcp_tools.http.authentication import may_use_cookies
from mcp_tools.http.responder import Reply, Responder
from mcp_tools.http.routes import Endpoint
from mcp_tools.http.rules import too_large
from mcp_tools.http.runners import SiteRunner
from mcp_tools.protocol.errors import MCPError
from mcp_tools.server.runners import PoolRunner

Scope = Mapping[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Mapping[str, Any]], Awaitable[None]]

LINGER = 30  # Seconds for which the rest of a refused upload is read and dropped.


def claim(scope: Scope, in_site: bool) -> ASGIRequest | None:
    """The request, if it is for an endpoint and can do without Django's own handler."""
    if scope["type"] != "http":
        return None
    if in_site and scope["method"] not in ("POST", "GET", "DELETE"):
        return None  # It would be answered with no thread, so the middleware would never see it.
    prefix = get_script_prefix(scope)
    match = _resolve(get_resolver(), scope["path"].removeprefix(prefix))
    if match is None:
        return None
    try:
        request = ASGIRequest(scope, io.BytesIO())
    except ValueError:  # Django has its own answer to a request that it cannot decode.
        return None
    if _needs_middleware(request):
        return None
    request.resolver_match = match
    if prefix:
        set_script_prefix(prefix)
    return request


@lru_cache(maxsize=256)
def _resolve(resolver: URLResolver, path: str) -> ResolverMatch | None:
    with suppress(Resolver404):
        match = resolver.resolve(path)
        # Not one wrapped in a decorator, which may be a guard.
        return match if isinstance(match.func, Endpoint) else None
    return None


def _needs_middleware(request: ASGIRequest) -> bool:
    meta = request.META
    agent, unwanted = meta.get("HTTP_USER_AGENT", ""), settings.DISALLOWED_USER_AGENTS
    return bool(
        ("HTTP_COOKIE" in meta and may_use_cookies())
        or (settings.SECURE_SSL_REDIRECT and not request.is_secure())
        or (settings.PREPEND_WWW and not meta.get("HTTP_HOST", "").startswith("www."))
        or (unwanted and any(pattern.search(agent) for pattern in unwanted))
    )


async def serve(request: Any, receive: Receive, send: Send, skipped: frozenset[str] | None) -> None:
    """Inside MIDDLEWARE, less what is `skipped`. With None, outside all of it."""
    request.skips_middleware, refusal = skipped is None, None
    try:
        if (body := await _read_body(request, receive)) is None:
            return
        request._body, request._stream = body, io.BytesIO(body)
    except MCPError as error:
        refusal = error
    runner = PoolRunner(request) if skipped is None else SiteRunner(request, skipped)
    responder = Responder(request.resolver_match.func.registry, runner)
    # A body that was refused is still unread, and to receive would be to ask for it.
    watcher = None if refusal else asyncio.create_task(_watch(receive, responder))
    try:
        reply = await responder.respond(refusal)
        if reply.stream is None and isinstance(runner, SiteRunner) and runner.answer is not None:
            await _Sender().send_response(runner.answer, send)
        else:
            await _send_reply(reply, send, responder)
    except OSError:  # How some servers say that the client has gone.
        responder.disconnected()
    except asyncio.CancelledError:
        responder.disconnected()
        raise
    finally:
        if watcher:
            watcher.cancel()


class _Sender(ASGIHandler):
    """Sends a response of the site's as Django would, cookies and all."""

    def __init__(self) -> None:
        pass  # Django's would load the middleware.


async def _watch(receive: Receive, responder: Responder) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    responder.disconnected()


async def _read_body(request: ASGIRequest, receive: Receive) -> bytes | None:
    """The body, or None if the client left. One too large is refused before it is read."""
    limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE or float("inf")
    length = request.META.get("CONTENT_LENGTH", "")
    if length.isdecimal() and int(length) > limit:
        raise too_large()
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > limit:
            raise too_large()
        if not message.get("more_body"):
            return bytes(body)
    return None


async def _send_reply(reply: Reply, send: Send, responder: Responder) -> None:
    await send({"type": "http.response.start", "status": reply.status, "headers": _headers(reply)})
    if reply.stream is not None:
        async for chunk in reply.stream:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            del chunk  # Or an idle stream would keep it.
    responder.sending()
    await send({"type": "http.response.body", "body": reply.body})


def _headers(reply: Reply) -> list[tuple[bytes, bytes]]:
    headers = [(name.encode(), value.encode("latin-1")) for name, value in reply.headers.items()]
    if reply.stream is None and reply.status != 204:
        headers.append((b"Content-Length", b"%d" % len(reply.body)))
    return headers


# Uploads. Django's handler writes a whole body to disk before any view can refuse it.


def is_large_upload(scope: Scope) -> bool:
    """Whether it is for an upload's link, with a body that Django might not keep in memory."""
    if scope["type"] != "http" or uploads.IN_PATH not in scope["path"]:
        return False
    headers = {name.decode("latin-1"): text.decode("latin-1") for name, text in scope["headers"]}
    size = uploads.length_of(headers)
    if size is not None and size <= settings.FILE_UPLOAD_MAX_MEMORY_SIZE:
        return False
    with suppress(Resolver404):
        match = get_resolver().resolve(scope["path"].removeprefix(get_script_prefix(scope)))
        return inspect.unwrap(match.func) is inspect.unwrap(uploads.upload)
    return False


async def screen_upload(application: Any, scope: Scope, receive: Receive, send: Send) -> None:
    """The site gets the request without its body first, so its middleware and tenants hold."""
    nothing: asyncio.Queue[Mapping[str, Any]] = asyncio.Queue()
    nothing.put_nowait({"type": "http.request"})
    reply: asyncio.Queue[Mapping[str, Any]] = asyncio.Queue()
    admitted = threading.Event()  # Not a status, which middleware may change.
    await application({**scope, uploads.ADMIT: admitted.set}, nothing.get, reply.put)
    if admitted.is_set():
        await application(scope, receive, send)
        return
    start, *parts = (reply.get_nowait() for _ in range(reply.qsize()))
    body = b"".join(part.get("body", b"") for part in parts)
    headers = [each for each in start["headers"] if each[0].lower() != b"content-length"]
    with suppress(OSError):  # The client has gone.
        await send({**start, "headers": [*headers, (b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body, "more_body": True})
        # Some clients read only once they have sent it all, and a closed socket tells them nothing.
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})
