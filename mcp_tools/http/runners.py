"""Runners that keep a request's blocking code inside the site's middleware, under ASGI.

MCPRouter's makes a site pass for each piece of work, on the pool. The view's begins on the
request's own thread, which is inside the middleware already. After a long wait it does the same.
"""

import asyncio
import inspect
import operator
import threading
import weakref
from collections.abc import Sequence
from contextvars import Context, copy_context
from functools import cache
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.http import HttpRequest, HttpResponseBase
from django.utils.module_loading import import_string

from mcp_tools.protocol.errors import MCPError
from mcp_tools.server.runners import Place, PoolRunner, Runner, Work
from mcp_tools.site.passes import SitePass, bare_response, describe
from mcp_tools.site.requests import SiteRequest

T = TypeVar("T")

_thread = threading.local()
_on_request_thread: Any = sync_to_async(operator.call)


class SiteRunner(PoolRunner):
    answer: HttpResponseBase | None = None  # The site's own, if it refused the first pass.
    _has_passed = False

    def __init__(self, request: HttpRequest, skipped: frozenset[str] = frozenset()) -> None:
        super().__init__(request)
        self._skipped = skipped

    def place_for(self, *, is_async: bool, streams: bool) -> Place:
        # The middleware is on this thread, so even an async handler stays.
        return super().place_for(is_async=False, streams=streams)

    def _in_pool(self, work: Work[T]) -> T:
        def arrive(site_pass: SitePass[T]) -> T:
            try:
                return work(site_pass.request)
            except MCPError as error:
                site_pass.response = bare_response(error.status)
                raise
            except BaseException:  # A question is no failure, and its audit row has to stay.
                site_pass.response = bare_response(200)
                raise

        # Not signed in: the credentials are checked inside the middleware.
        match = self.request.resolver_match
        is_decorated = match is not None and inspect.unwrap(match.func) is not match.func
        site_pass = SitePass(SiteRequest(self.request), arrive, in_view=is_decorated)
        site_pass.is_outermost, site_pass.skipped = True, self._skipped
        super()._in_pool(lambda request: site_pass.send())
        is_first, self._has_passed = not self._has_passed, True
        outcome, reply = site_pass.outcome, site_pass.reply
        if outcome.done() and (reply.status_code < 300 or outcome.exception()):
            return outcome.result()
        if is_first:
            self.answer = reply
        raise MCPError(f"The site refused to go on. It answered {describe(reply)}.")


class ViewRunner(SiteRunner):
    context: Context

    def __init__(self, request: HttpRequest) -> None:
        super().__init__(request)
        # Sync-only middleware waits for the view on the request's thread, and its state is gone
        # once the view returns. So the view cannot return while a handler runs there.
        self.holds_response = _has_sync_only(tuple(settings.MIDDLEWARE))
        self._at_rest: asyncio.Future[None] = self.loop.create_future()
        self.context = copy_context()
        self.has_outlived_request = False

    def pass_context_back(self) -> None:
        """Middleware, such as django-reversion's, reads what a view left in context variables."""
        if not self.is_at_rest:  # After that, the work had a pass through it of its own.
            for variable, value in self.context.items():
                variable.set(value)

    @property
    def is_at_rest(self) -> bool:
        return self._at_rest.done()

    def is_free(self, task: asyncio.Task[Any] | None) -> bool:
        """Whether the request's thread has no more work coming, from `task` or from a round."""
        return self.is_at_rest or all(each is None or each.done() for each in (task, self.task))

    async def until_free(self, task: asyncio.Task[Any] | None) -> None:
        while not self.is_free(task):
            busy = [each for each in (task, self.task) if each and not each.done()]
            await asyncio.wait([*busy, self._at_rest], return_when=asyncio.FIRST_COMPLETED)

    async def run(self, work: Work[T], *, queued: bool = False) -> T:
        if queued:
            await self.rest()
        if self.is_at_rest:
            return await super().run(work, queued=queued)
        result: T = await _on_request_thread(self._on_thread, work)
        return result

    def place_for(self, *, is_async: bool, streams: bool) -> Place:
        if self.is_at_rest:
            return super().place_for(is_async=is_async, streams=streams)
        if streams and self.holds_response:
            return Place.QUEUE
        return Place.EVENT_LOOP if is_async else Place.THIS_THREAD

    lend_thread = Runner.lend_thread  # It has the request's own.

    async def rest(self) -> None:
        if not self.is_at_rest:
            await sync_to_async(close_connections)()
            self._at_rest.set_result(None)

    def _on_thread(self, work: Work[T]) -> T:
        try:
            return super()._on_thread(work)
        finally:
            _give_connections_back(now=self.has_outlived_request)


def close_connections(each: Sequence[BaseDatabaseWrapper] = ()) -> None:
    for connection in each or connections.all(initialized_only=True):
        if not connection.in_atomic_block:  # As it is under TestCase.
            connection.close()


def _give_connections_back(*, now: bool) -> None:
    """Django does it as the request ends, unless it never started on the response's body."""
    if now:  # This may be a new thread, which nothing will end.
        close_connections()
    elif not hasattr(_thread, "alive"):
        _thread.alive = threading.Event()  # Any object will do. It goes when the thread does.
        weakref.finalize(_thread.alive, close_connections, connections.all()).atexit = False


@cache
def _has_sync_only(middleware: tuple[str, ...]) -> bool:
    return not all(getattr(import_string(path), "async_capable", False) for path in middleware)
