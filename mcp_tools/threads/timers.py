"""Waiting for a time: Timer needs no event loop, and Alarm is a sleep on one."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache

from mcp_tools import tenants

TICK = 0.05

logger = logging.getLogger("mcp_tools")

_due: dict["Timer", float] = {}


class Timer:
    """Calls back on the one timer thread, at most a tick late. The callback must not block."""

    __slots__ = ("callback",)

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self.callback = tenants.bound(callback)
        _due[self] = time.monotonic() + seconds
        if not (wanted := _start()).is_set():
            wanted.set()

    def cancel(self) -> None:
        _due.pop(self, None)


@cache
def _start() -> threading.Event:
    wanted = threading.Event()
    threading.Thread(target=_run, args=[wanted], name="mcp-timers", daemon=True).start()
    return wanted


def _run(wanted: threading.Event) -> None:
    while wanted.wait():
        time.sleep(TICK)
        wanted.clear()
        _fire(time.monotonic())
        if _due:
            wanted.set()


def _fire(now: float) -> None:
    for timer, due in _due.copy().items():
        if due <= now and _due.pop(timer, None) is not None:
            try:
                timer.callback()
            except Exception:
                logger.exception("A timer failed.")


class Alarm:
    """A sleep on the event loop, which any thread can cut short."""

    _sleeper: asyncio.Future[None] | None = None

    def set(self) -> None:
        """From here on a ring counts, even one that comes before the sleep."""
        self._sleeper = asyncio.get_running_loop().create_future()

    def sleep(self, seconds: float) -> Awaitable[None]:
        assert self._sleeper is not None
        timer = self._sleeper.get_loop().call_later(seconds, _wake, self._sleeper)
        self._sleeper.add_done_callback(lambda _: timer.cancel())
        return self._sleeper

    def ring(self) -> None:
        if (sleeper := self._sleeper) is not None and not sleeper.done():
            with suppress(RuntimeError):  # A tool's thread can outlive the loop.
                sleeper.get_loop().call_soon_threadsafe(_wake, sleeper)


def _wake(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.done():
        sleeper.set_result(None)
