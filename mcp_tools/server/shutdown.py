"""Ends open requests when the worker is about to exit.

Servers wait for open responses before they exit, and say nothing to the application until then:
uvicorn sends its lifespan event afterwards, and daphne sends none. So we watch the signals too.
A uvicorn worker that has served its --limit-max-requests gets no signal. It just stops listening.
"""

import asyncio
import signal
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from types import FrameType
from typing import Any

GRACE = 3  # Seconds that a running handler gets to finish after a signal.
RECYCLING_GRACE = 30  # And when the worker is only being replaced, which is routine.
POLL_INTERVAL = 0.5

_open: dict[Callable[[float], None], float] = {}  # With the grace that each has been given.
_loop: asyncio.AbstractEventLoop | None = None


def register(callback: Callable[[float], None]) -> None:
    """`callback` is told how many seconds are left, if the worker is to exit."""
    if asyncio.get_running_loop() is _loop:
        _open[callback] = float("inf")


def unregister(callback: Callable[[float], None]) -> None:
    _open.pop(callback, None)


@lru_cache(maxsize=1)
def watch(loop: asyncio.AbstractEventLoop) -> None:
    """Begin to look out for the end of the worker that runs this loop."""
    global _loop
    if threading.current_thread() is not threading.main_thread():  # No other may handle signals.
        return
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
