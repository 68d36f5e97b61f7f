"""Where a request's blocking code runs, and where it is stuck if it overruns its time."""

import asyncio
import atexit
import enum
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from contextvars import Context, ContextVar
from functools import cache, partial
from types import FrameType
from typing import Any, TypeVar

from asgiref.sync import ThreadSensitiveContext
from django.core.signals import request_finished, request_started
from django.http import HttpRequest

from mcp_tools.calls.state import CallState, Interruptible
from mcp_tools.conf import get_settings
from mcp_tools.protocol.errors import Unavailable
from mcp_tools.threads import pool
from mcp_tools.threads.coroutines import run_without_loop

Locator = Callable[[], FrameType | None]


def frame_of(thread_id: int) -> FrameType | None:
    return sys._current_frames().get(thread_id)


def locate_me() -> Locator:
    """A function with which another thread can see what this thread or greenlet is running."""
    thread_id = threading.get_ident()
    if "gevent" in sys.modules and frame_of(thread_id) is None:
        greenlet = sys.modules["gevent"].getcurrent()
        return lambda: greenlet.gr_frame
    return partial(frame_of, thread_id)


def format_stack(locator: Locator | None, task: asyncio.Task[Any] | None) -> str:
    """That of the thread, if one is running the call's code, or else that of the call's task."""
    coroutine = task.get_coro() if task else None
    if frame := (locator and locator()) or _running_frame(coroutine):
        return "".join(traceback.format_stack(frame))
    frames = ((each, each.f_lineno) for each in _awaiting(coroutine))
    return "".join(traceback.StackSummary.extract(frames).format())


def _running_frame(coroutine: Any) -> FrameType | None:
    """A coroutine tells what it awaits only while suspended. Otherwise its thread's stack does."""
    outermost = getattr(coroutine, "cr_frame", None)
    for innermost in sys._current_frames().values():
        if any(frame is outermost for frame, _ in traceback.walk_stack(innermost)):
            return innermost
    return None


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


T = TypeVar("T")
Work = Callable[[HttpRequest], T]

# The event loop holds tasks only weakly.
_running: set[asyncio.Task[Any]] = set()
_lease: ContextVar[pool.Lease] = ContextVar("lease")


class Place(enum.Enum):
    """Where a handler is to run."""

    THIS_THREAD = enum.auto()
    EVENT_LOOP = enum.auto()
    QUEUE = enum.auto()  # On a seated thread of the pool, once one is free.


class Runner:
    """Runs everything on the calling thread. It never waits, so it needs no event loop."""

    loop: asyncio.AbstractEventLoop | None = None
    locator: Locator | None = None  # Of the thread that is running the request's code, if one is.
    task: asyncio.Task[Any] | None = None  # That of the latest round.
    context: Context | None = None  # For the request's tasks to share, if not a copy each.

    def __init__(self, request: HttpRequest) -> None:
        self.request = request

    async def run(self, work: Work[T], *, queued: bool = False) -> T:
        return self._on_thread(work)

    def place_for(self, *, is_async: bool, streams: bool) -> Place:
        """Asked on the thread that has just identified the caller."""
        return Place.THIS_THREAD

    def check_room(self) -> None:
        """Raises Unavailable if no more calls may wait for a thread."""

    @contextmanager
    def lend_thread(self, when_idle: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Gives sync_to_async() a thread of its own, and yields a way to release that early."""
        try:
            yield lambda: None
        finally:
            when_idle()

    async def until_stopped(self, work: Coroutine[Any, Any, T], state: CallState) -> T:
        """Raises Stopped as soon as it can if the call is. The work always runs to its end."""
        return await work

    async def rest(self) -> None:
        """The request is about to wait for a person or for news, which may take long."""

    async def sleep(self, seconds: float) -> None:
        if self.loop:
            await asyncio.sleep(seconds)
        else:
            time.sleep(seconds)

    def _on_thread(self, work: Work[T]) -> T:
        self.locator = locate_me()
        try:
            return work(self.request)
        finally:
            self.locator = None


class PoolRunner(Runner):
    """Runs on an event loop, with blocking code on the shared pool."""

    loop: asyncio.AbstractEventLoop

    def __init__(self, request: HttpRequest) -> None:
        super().__init__(request)
        self.loop = asyncio.get_running_loop()

    async def run(self, work: Work[T], *, queued: bool = False) -> T:
        result: T = await pool.bridge(seated=queued)(self._in_pool, work)
        return result

    def place_for(self, *, is_async: bool, streams: bool) -> Place:
        if is_async:
            return Place.EVENT_LOOP
        return Place.THIS_THREAD if pool.shared().take_seat() else Place.QUEUE

    def check_room(self) -> None:
        if not pool.shared().has_room(get_settings().MAX_QUEUED_CALLS):
            raise Unavailable("The server is busy. Retry in a second.")

    @contextmanager
    def lend_thread(self, when_idle: Callable[[], None]) -> Iterator[Callable[[], None]]:
        lease = pool.Lease(lambda serve: self._in_pool(lambda request: serve()), when_idle)
        tokens = [_lease.set(lease), *(var.set(value) for var, value in _leasing().items())]
        try:
            yield lease.release
        finally:
            for token in tokens:
                token.var.reset(token)
            lease.release()

    async def until_stopped(self, work: Coroutine[Any, Any, T], state: CallState) -> T:
        self.task = task = start_task(work, self.context)
        with Interruptible(state):
            await asyncio.wait([task])  # To await the task itself would be to cancel it.
        self.task = None
        return task.result()

    def _in_pool(self, work: Work[T]) -> T:
        """On these signals Django closes old connections, and libraries clear thread-locals."""
        scope = getattr(self.request, "scope", None)
        self.locator = locator = partial(frame_of, threading.get_ident())
        try:
            details = {"environ": self.request.META} if scope is None else {"scope": scope}
            request_started.send(type(self), **details)
            return work(self.request)
        finally:
            if self.locator is locator:
                self.locator = None
            request_finished.send_robust(type(self))  # What a tool has done by now stands.


def start_task(
    coroutine: Coroutine[Any, Any, T], context: Context | None = None
) -> asyncio.Task[T]:
    """A task that may outlive whoever was waiting for it."""
    task = asyncio.create_task(coroutine, context=context)
    _running.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled():
        task.exception()  # It is logged by now, if it matters.


class _CurrentLease(Executor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return _lease.get().submit(fn, *args, **kwargs)


@cache
def _leasing() -> Context:
    """Context variables under which sync_to_async() runs on the current call's lease.

    All calls share one ThreadSensitiveContext, which is left when the process exits. One for each
    call would fail the queries of any task that a handler leaves running.
    """
    context = Context()
    manager: Any = ThreadSensitiveContext(executor=_CurrentLease())
    context.run(run_without_loop, manager.__aenter__())
    atexit.register(lambda: context.run(run_without_loop, manager.__aexit__(None, None, None)))
    return context
