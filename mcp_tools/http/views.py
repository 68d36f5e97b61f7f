"""The entry point that runs inside the project's middleware, under ASGI or WSGI."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from asgiref.sync import ThreadSensitiveContext, markcoroutinefunction, sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.core.signals import request_finished
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.urls import ResolverMatch, URLPattern
from django.urls.resolvers import RoutePattern

from mcp_tools.declarations.registry import Registry
from mcp_tools.http.replies import Reply
from mcp_tools.http.responder import Responder
from mcp_tools.http.view_runner import ViewRunner, close_connections
from mcp_tools.server.runners import Runner
from mcp_tools.site.handler import errand_of, exempt
from mcp_tools.threads import pool
from mcp_tools.threads.coroutines import run_without_loop, running_loop

_on_request_finished: ContextVar[Callable[[], None] | None] = ContextVar("drop", default=None)


class Endpoint:
    """The view for one registry."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        # On the instance, so that a decorator around the view carries the marks along. An
        # authenticator that trusts cookies makes the CSRF check itself.
        exempt(self)


class SyncEndpoint(Endpoint):
    def __call__(self, request: HttpRequest, *args: Any, **route: Any) -> HttpResponse:
        if errand := errand_of(request):
            return errand.run(request)
        reply = run_without_loop(Responder(self.registry, Runner(request)).respond())
        return HttpResponse(reply.body, status=reply.status, headers=reply.headers)


class AsyncEndpoint(Endpoint):
    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self.sync = SyncEndpoint(registry)
        markcoroutinefunction(self)

    async def __call__(self, request: HttpRequest, *args: Any, **route: Any) -> HttpResponseBase:
        if not isinstance(request, ASGIRequest):  # A decorator has kept Django from the sync view.
            return await sync_to_async(self.sync)(request)
        runner = ViewRunner(request)
        responder = Responder(self.registry, runner)
        try:
            reply = await responder.respond()
            if runner.holds_response:
                await runner.until_free(responder.task)
        except asyncio.CancelledError:
            await _abandon(responder, runner)
            raise
        is_busy = not runner.is_free(responder.task)
        if not is_busy:
            runner.pass_context_back()
        if reply.stream is None and not is_busy:
            return HttpResponse(reply.body, status=reply.status, headers=reply.headers)
        way_out = _WayOut()
        if is_busy:
            await way_out.enter()
        if reply.stream is None:
            reply.headers["Content-Length"] = str(len(reply.body))
        body = _send(reply, responder, runner, way_out)
        # Django never starts on it if the client has left, or if middleware sends something else.
        # Django 6.1 then ends the request in this context. On 5.2, the body is just let go.
        drop = partial(_drop, runner, responder)
        _on_request_finished.set(drop)
        weakref.finalize(body, drop).atexit = False
        return StreamingHttpResponse(body, status=reply.status, headers=reply.headers)


class _EndpointPattern(URLPattern):
    """Gives WSGI the sync view. For the async one, Django would start an event loop each time."""

    def resolve(self, path: str) -> ResolverMatch | None:
        match = super().resolve(path)
        if match and isinstance(match.func, AsyncEndpoint) and not running_loop():
            match.func = match.func.sync
        return match


def endpoint_pattern(route: str, view: AsyncEndpoint, name: str | None = None) -> URLPattern:
    return _EndpointPattern(RoutePattern(route, name=name, is_endpoint=True), view, name=name)


class _WayOut:
    """Lends middleware a thread on its way out, while a handler still has the request's own."""

    __slots__ = ("_stack", "_task")

    def __init__(self) -> None:
        self._task: asyncio.Task[Any] | None = None

    async def enter(self) -> None:
        self._stack, self._task = AsyncExitStack(), asyncio.current_task()
        await self._stack.enter_async_context(ThreadSensitiveContext(executor=pool.shared()))

    async def leave(self) -> None:
        """Or Django would close the connections of that thread, and not those of the request."""
        if self._task is asyncio.current_task():  # Or it has ended, with its context.
            await self._stack.aclose()


async def _send(
    reply: Reply, responder: Responder, runner: ViewRunner, way_out: _WayOut
) -> AsyncGenerator[bytes]:
    await way_out.leave()
    try:
        if reply.stream is None:
            yield reply.body
            return
        if runner.is_at_rest:  # Middleware may have opened one on the way out.
            await sync_to_async(close_connections)()
        async for chunk in reply.stream:
            yield chunk
    finally:
        if responder.task and not responder.task.done():
            await _abandon(responder, runner)


async def _abandon(responder: Responder, runner: ViewRunner) -> None:
    """If the handler runs on, keep the request, and so its thread, until it is done."""
    responder.disconnected()
    if responder.task:
        await asyncio.wait([responder.task])
    if runner.task:
        await asyncio.wait([runner.task])


@receiver(request_finished)
def _request_finished(**kwargs: Any) -> None:
    if drop := _on_request_finished.get():
        drop()


def _drop(runner: ViewRunner, responder: Responder) -> None:
    runner.has_outlived_request = True
    if responder.task and not responder.task.done():
        with suppress(RuntimeError):  # The loop has closed.
            runner.loop.call_soon_threadsafe(responder.disconnected)
