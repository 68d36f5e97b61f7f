"""The body of a response that the view returns while the request's work may still be going on.

Django never starts on it if the client has left, or if middleware sends something else. The work
has to stop all the same, and its database connections have to be given back.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any
from weakref import finalize, ref

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.core.signals import request_finished

from mcp_tools.http.replies import Reply
from mcp_tools.http.responder import Responder
from mcp_tools.http.view_runner import ViewRunner, close_connections
from mcp_tools.server.repeats import Delivery
from mcp_tools.threads import pool


class Body:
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
                self._responder.unsent.clear()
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
