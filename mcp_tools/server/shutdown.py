"""Ends open streams when the process is told to stop.

Servers wait for open responses before they exit, and say nothing to the application until then:
uvicorn sends its lifespan event afterwards, and daphne sends none. So we watch the signals too.
"""

import asyncio
import signal
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

_open: set[Callable[[], None]] = set()
_loop: asyncio.AbstractEventLoop | None = None


def register(callback: Callable[[], None]) -> None:
    global _loop
    if threading.current_thread() is not threading.main_thread():
        return  # Only the main thread may handle signals. A WSGI worker has no stream to end.
    _open.add(callback)
    if _loop is None:
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(previous := signal.getsignal(number)):
                signal.signal(number, partial(_on_signal, previous))
    _loop = asyncio.get_running_loop()


def unregister(callback: Callable[[], None]) -> None:
    _open.discard(callback)


def _on_signal(previous: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    if _loop is not None and not _loop.is_closed():
        _loop.call_soon_threadsafe(_end_all, _loop)
    previous(number, frame)


def _end_all(loop: asyncio.AbstractEventLoop) -> None:
    for callback in list(_open):
        callback()
    loop.call_later(0.5, _end_all, loop)  # For requests that were already on their way in.
