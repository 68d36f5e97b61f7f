"""The entry point that runs inside the project's middleware, under ASGI or WSGI."""

import asyncio
from typing import Any

from asgiref.sync import markcoroutinefunction, sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.urls import ResolverMatch, URLPattern
from django.urls.resolvers import RoutePattern

from mcp_tools import tenants
from mcp_tools.declarations.registry import Registry
from mcp_tools.http.responder import Responder
from mcp_tools.http.routes import registry_of
from mcp_tools.http.view_body import Body
from mcp_tools.http.view_runner import ViewRunner
from mcp_tools.server.runners import Runner
from mcp_tools.site.passes import exempt, pass_of
from mcp_tools.threads.coroutines import run_without_loop, running_loop


class Endpoint:
    """The view for one registry."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        # On the instance, so that a decorator around the view carries the marks along. An
        # authenticator that trusts cookies makes the CSRF check itself.
        exempt(self)


class SyncEndpoint(Endpoint):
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
        markcoroutinefunction(self)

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
            if reply.stream is None:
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
