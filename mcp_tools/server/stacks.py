"""Where a call that has overrun its time is stuck."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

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
    if frame := (locator and locator()) or _running(coroutine):
        return "".join(traceback.format_stack(frame))
    frames = ((each, each.f_lineno) for each in _awaiting(coroutine))
    return "".join(traceback.StackSummary.extract(frames).format())


def _running(coroutine: Any) -> FrameType | None:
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
