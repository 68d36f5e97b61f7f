"""A sleep that can be cut short. Every idle stream has two, so it is built to be small."""

import asyncio
import math
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import Context

TICK = 0.1  # Sleeps that end within one tick share a timer of the event loop's.

Sleepers = set[asyncio.Future[None]]

_ticks: dict[tuple[asyncio.AbstractEventLoop, int], Sleepers] = {}


class Alarm:
    __slots__ = ("_sleeper", "_tick")

    def __init__(self) -> None:
        self._sleeper: asyncio.Future[None] | None = None
        self._tick: Sleepers | None = None

    def set(self) -> None:
        """From here on a ring counts, even one that comes before the sleep."""
        if self._tick:
            self._tick.discard(self._sleeper)
        self._sleeper = asyncio.get_running_loop().create_future()

    def sleep(self, seconds: float) -> Awaitable[None]:
        assert self._sleeper is not None
        self._tick = _tick_after(self._sleeper.get_loop(), seconds)
        self._tick.add(self._sleeper)
        return self._sleeper

    def ring(self) -> None:
        """From any thread."""
        if (sleeper := self._sleeper) is not None and not sleeper.done():
            with suppress(RuntimeError):  # A tool's thread can outlive the loop.
                sleeper.get_loop().call_soon_threadsafe(_wake, sleeper)


def _tick_after(loop: asyncio.AbstractEventLoop, seconds: float) -> Sleepers:
    number = math.ceil((loop.time() + seconds) / TICK)
    if (loop, number) not in _ticks:
        _ticks[loop, number] = set()
        loop.call_at(number * TICK, _wake_all, loop, number, context=Context())
    return _ticks[loop, number]


def _wake_all(loop: asyncio.AbstractEventLoop, number: int) -> None:
    for sleeper in _ticks.pop((loop, number)):
        _wake(sleeper)


def _wake(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.done():
        sleeper.set_result(None)
