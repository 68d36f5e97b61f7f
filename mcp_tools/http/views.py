"""The entry point that runs inside the project's middleware, under ASGI or WSGI."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any
from weakref import finalize, ref

from asgiref.sync import ThreadSensitiveContext, markcoroutinefunction, sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.core.signals import request_finished
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.urls import ResolverMatch, URLPattern
from django.urls.resolvers import RoutePattern

from mcp_tools import tenants
from mcp_tools.declarations.registry import Registry
from mcp_tools.http.responder import Reply, Responder
from mcp_tools.http.routes import Endpoint, registry_of
from mcp_tools.http.runners import ViewRunner, close_connections
from mcp_tools.server.repeats import Delivery
from mcp_tools.server.runners import Runner
from mcp_tools.site.passes import exempt, pass_of
from mcp_tools.threads import pool
from mcp_tools.threads.coroutines import run_without_loop, running_loop


class SyncEndpoint(Endpoint):
    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        # On the instance, so that a decorator around the view carries the marks along. An
        # authenticator that trusts cookies makes the CSRF check itself.
        exempt(self)

    def __call__(self, request: HttpRequest, *args: Any, **route: Any) -> HttpResponseBase:
        # Middleware may have sent a pass to another registry's endpoint than it set out for.
        if (site_pass := pass_of(request)) and _first_registry(request) is self.registry:
            return site_pass.arrive(request)
        reply = run_without_loop(Responder(self.registry, Runner(request)).respond())
        return HttpResponse(reply.body, status=reply.status, headers=reply.headers)


class AsyncEndpoint(Endpoint):
    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self.sync = SyncEndpoint(registry)
        markcoroutinefunction(exempt(self))

    async def __call__(self, request: HttpRequest, *args: Any, **route: Any) -> HttpResponseBase:
        if not isinstance(request, ASGIRequest):  # A decorator has kept Django from the sync view.
            return await sync_to_async(self.sync)(request)
        await tenants.carry_into_view()
        runner = ViewRunner(request)
        responder = Responder(self.registry, runner)
        try:
            reply = await responder.respond()
            if runner.holds_response:
                await runner.until_free(responder.task)
        except asyncio.CancelledError:
            await Body(responder, runner).abandon()
            raise
        if runner.is_free(responder.task):
            runner.pass_context_back()
            held_up = [each for each in responder.unsent if each.awaits_commit]
            for delivery in held_up:
                delivery.hold_up()
            if reply.stream is None and not held_up:  # Only a stream learns whether it was sent.
                return HttpResponse(reply.body, status=reply.status, headers=reply.headers)
        if reply.stream is None:
            reply.headers["Content-Length"] = str(len(reply.body))
        chunks = await Body(responder, runner).chunks(reply)
        return StreamingHttpResponse(chunks, status=reply.status, headers=reply.headers)


class _EndpointPattern(URLPattern):
    """Gives WSGI the sync view. For the async one, Django would start an event loop each time."""

    def resolve(self, path: str) -> ResolverMatch | None:
        match = super().resolve(path)
        if match and isinstance(match.func, AsyncEndpoint) and not running_loop():
            match.func = match.func.sync
        return match


def _first_registry(request: Any) -> Registry | None:
    return registry_of((request.repeats or request).resolver_match.func)


def endpoint_pattern(route: str, view: AsyncEndpoint, name: str | None = None) -> URLPattern:
    return _EndpointPattern(RoutePattern(route, name=name, is_endpoint=True), view, name=name)


class Body:
    """That of a response which the view returns while the request's work may still be going on.

    Django never starts on it if the client has left, or if middleware sends something else. The
    work has to stop all the same, and its database connections have to be given back.
    """

    __slots__ = ("_lender", "_responder", "_runner", "_way_out")

    def __init__(self, responder: Responder, runner: ViewRunner) -> None:
        self._responder, self._runner = responder, runner
        self._lender: asyncio.Task[Any] | None = None

    async def chunks(self, reply: Reply) -> AsyncGenerator[bytes]:
        if not self._runner.is_free(self._responder.task):
            # Middleware needs a thread on its way out, and a handler still has the request's own.
            self._way_out, self._lender = AsyncExitStack(), asyncio.current_task()
            await self._way_out.enter_async_context(ThreadSensitiveContext(executor=pool.shared()))
        chunks = self._send(reply)
        responder = self._responder
        _when_let_go(chunks, partial(_drop, ref(responder), ref(self._runner), responder.unsent))
        return chunks

    async def abandon(self) -> None:
        """If the handler runs on, keep the request, and so its thread, until it is done."""
        self._responder.disconnected()
        if self._responder.task:
            await asyncio.wait([self._responder.task])
        if self._runner.task:
            await asyncio.wait([self._runner.task])

    async def _send(self, reply: Reply) -> AsyncGenerator[bytes]:
        if self._lender is asyncio.current_task():  # Or it has ended, with its context.
            await self._way_out.aclose()  # So that Django ends the request on its own thread.
        try:
            if reply.stream is None:
                self._responder.sending()
                yield reply.body
                return
            if self._runner.is_at_rest:  # Middleware may have opened one on the way out.
                await sync_to_async(close_connections)()
            async for chunk in reply.stream:
                yield chunk
        finally:
            if self._responder.task and not self._responder.task.done():
                await self.abandon()


def _drop(
    weak_responder: ref[Responder], weak_runner: ref[ViewRunner], unsent: list[Delivery]
) -> None:
    """From any thread: Django is done with the request, whether or not it sent the body.

    Work that is still going on keeps both alive. A finalizer must not: they can lead back to the
    body, as a cancelled task's traceback does, and then nothing would ever be freed.
    """
    for delivery in unsent:
        delivery.lose()
    responder, runner = weak_responder(), weak_runner()
    if runner is None:
        return
    runner.has_outlived_request = True
    if responder and responder.task and not responder.task.done():
        with suppress(RuntimeError):  # The loop has closed.
            runner.loop.call_soon_threadsafe(responder.disconnected)


def _when_let_go(chunks: object, callback: Callable[[], None]) -> None:
    """Django 5.2 frees an unsent body. 6.1 keeps it, but ends the request in the view's context."""
    once = finalize(chunks, callback)
    once.atexit = False
    _on_request_finished().set(once)


@cache
def _on_request_finished() -> ContextVar[Callable[[], object]]:
    callback = ContextVar[Callable[[], object]]("on_request_finished", default=lambda: None)
    request_finished.connect(lambda **kwargs: callback.get()(), weak=False)
    return callback
