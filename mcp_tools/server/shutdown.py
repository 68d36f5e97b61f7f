"""Ends open requests when the worker is about to exit.

Servers wait for open responses before they exit, and say nothing to the application until then:
uvicorn sends its lifespan event afterwards, and daphne sends none. So we watch the signals too.
A uvicorn worker that has served its --limit-max-requests gets no signal. It just stops listening.
"""

import asyncio
import signal
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

GRACE = 3  # Seconds that a running handler gets to finish after a signal.
RECYCLING_GRACE = 30  # And when the worker is only being replaced, which is routine.
POLL_INTERVAL = 0.5

_open: dict[Callable[[float], None], float] = {}  # With the grace that each has been given.
_loop: asyncio.AbstractEventLoop | None = None


def register(loop: asyncio.AbstractEventLoop, callback: Callable[[float], None]) -> None:
    """`callback` is told how many seconds are left, if the worker is to exit."""
    if threading.current_thread() is threading.main_thread():  # No other may handle signals.
        _open[callback] = float("inf")
        if loop is not _loop:
            _watch(loop)


def unregister(callback: Callable[[float], None]) -> None:
    _open.pop(callback, None)


def _watch(loop: asyncio.AbstractEventLoop) -> None:
    global _loop
    if _loop is None:
        # uvicorn's handler is a method of its Server, which has no other way of being found.
        owner = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        if getattr(owner, "servers", None):
            _poll(loop, owner)
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(previous := signal.getsignal(number)):
                signal.signal(number, partial(_on_signal, previous))
    _loop = loop


def _poll(loop: asyncio.AbstractEventLoop, uvicorn: Any) -> None:
    if any(server.is_serving() for server in uvicorn.servers):
        loop.call_later(POLL_INTERVAL, _poll, loop, uvicorn)
    else:
        _end_all(loop, RECYCLING_GRACE)


def _on_signal(previous: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    if _loop is not None and not _loop.is_closed():
        _loop.call_soon_threadsafe(_end_all, _loop, GRACE)
    previous(number, frame)


def _end_all(loop: asyncio.AbstractEventLoop, grace: float) -> None:
    for callback, given in _open.copy().items():
        if grace < given:
            _open[callback] = grace
            callback(grace)
    # Again, for requests that were already on their way in.
    loop.call_later(POLL_INTERVAL, _end_all, loop, grace)
