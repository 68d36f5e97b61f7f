"""The entry point that runs inside the project's middleware, under ASGI or WSGI."""

import asyncio
import io
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack
from functools import cache
from typing import Any, TypeVar

from asgiref.sync import ThreadSensitiveContext, markcoroutinefunction, sync_to_async
from django.conf import settings
from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.base import BaseHandler
from django.db import connections
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.utils.module_loading import import_string

from mcp_tools.declarations.registry import Registry
from mcp_tools.http.conversations import Conversation
from mcp_tools.protocol.errors import MCPError
from mcp_tools.server.hosts import Host
from mcp_tools.threads import pool as threads

T = TypeVar("T")


class _EveryDatabase:
    def __contains__(self, alias: str) -> bool:
        return True


class Endpoint:
    """The view for one registry."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        # On the instance, so that a decorator around the view carries them along.
        self.csrf_exempt = True  # An authenticator that trusts cookies makes the check itself.
        self.login_required = False
        self._non_atomic_requests = _EveryDatabase()  # Each tool has a transaction of its own.
        markcoroutinefunction(self)

    async def __call__(self, request: HttpRequest, **route: Any) -> HttpResponseBase:
        if isinstance(request, _Revisit):
            await request.resume(Host(request))
            return HttpResponse(status=204)
        host = _RequestHost(request)
        conversation = Conversation(self.registry, host, is_asgi=isinstance(request, ASGIRequest))
        try:
            reply = await conversation.respond()
            if reply.stream and conversation.task and host.holds_response:
                either: list[asyncio.Future[Any]] = [conversation.task, host.at_rest]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await _abandon(conversation)
            raise
        in_use = host.is_occupied or (reply.stream and not host.at_rest.done())
        if in_use and isinstance(request, ASGIRequest) and not host.holds_response:
            # A handler still has the request's thread, and middleware needs a thread on the way
            # out. The context is never left: it ends with the request's task.
            await AsyncExitStack().enter_async_context(
                ThreadSensitiveContext(executor=threads.control())
            )
        if reply.stream is None:
            return HttpResponse(reply.body, status=reply.status, headers=reply.headers)
        stream = _relay(reply.stream, conversation, host)
        return StreamingHttpResponse(stream, status=reply.status, headers=reply.headers)


async def _relay(
    stream: AsyncGenerator[bytes], conversation: Conversation, host: "_RequestHost"
) -> AsyncGenerator[bytes]:
    try:
        if host.at_rest.done():  # Middleware may have opened one on the way out.
            await sync_to_async(_close_connections)()
        async for chunk in stream:
            yield chunk
    finally:
        await _abandon(conversation)


async def _abandon(conversation: Conversation) -> None:
    """If the handler runs on, keep the request, and so its thread, until it is done."""
    if conversation.task and not conversation.task.done():
        conversation.disconnected()
        await asyncio.wait([conversation.task])


class _RequestHost(Host):
    def __init__(self, request: HttpRequest) -> None:
        super().__init__(request)
        # Sync-only middleware waits for the view on the request's thread, and its state is gone
        # once the view returns. So the view cannot return while a handler runs.
        self.holds_response = _has_sync_only(tuple(settings.MIDDLEWARE))
        self.at_rest: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.is_occupied = False

    async def run(self, func: Callable[[], T], *, slow: bool = False) -> T:
        if self.at_rest.done():  # The next message of a batch, after a question.
            return await self.again(lambda host: host.run(func), slow=slow)

        def occupy() -> T:
            self.is_occupied = True
            try:
                return func()
            finally:
                self.is_occupied = False

        return await super().run(occupy)

    async def rest(self) -> None:
        if not self.at_rest.done():
            await self.run(_close_connections)
            self.at_rest.set_result(None)

    async def again(self, work: Callable[[Host], Awaitable[T]], *, slow: bool = False) -> T:
        """Send a copy of the request through the middleware, so that it sets its tenant anew."""
        outcome: Future[T] = Future()

        async def resume(host: Host) -> None:
            try:
                outcome.set_result(await work(host))
            except asyncio.CancelledError:
                raise
            except BaseException as error:  # Ours to handle, and none of the middleware's.
                outcome.set_exception(error)

        assert isinstance(self.request, ASGIRequest)
        revisit = _Revisit(self.request.scope, io.BytesIO(self.request.body))
        revisit.resume = resume
        lease = threads.Lease(threads.handlers if slow else threads.control)
        try:
            # Also hides the executor of any sync-only middleware, which has since returned.
            async with ThreadSensitiveContext(executor=lease):
                response = await _handler(tuple(settings.MIDDLEWARE)).get_response_async(revisit)
        finally:
            lease.release()
        if not outcome.done():
            raise MCPError(f"The site refused to go on, with status {response.status_code}.")
        return outcome.result()


class _Revisit(ASGIRequest):
    resume: Callable[[Host], Awaitable[None]]


@cache
def _handler(middleware: tuple[str, ...]) -> BaseHandler:
    handler = BaseHandler()
    handler.load_middleware(is_async=True)
    return handler


@cache
def _has_sync_only(middleware: tuple[str, ...]) -> bool:
    return not all(getattr(import_string(path), "async_capable", False) for path in middleware)


def _close_connections() -> None:
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:  # As it is under TestCase.
            connection.close()
