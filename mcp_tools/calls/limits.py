"""Rate limits, counted in Django's default cache, and caps on what one user has going at once."""

import logging
import math
import threading
import time
from contextlib import suppress
from typing import ClassVar

from django.core.cache import cache

from mcp_tools.conf import get_settings
from mcp_tools.models.base import digest
from mcp_tools.protocol.errors import Unavailable

logger = logging.getLogger("mcp_tools")

_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}
# A history is read and then written, so parallel calls would overwrite each other's.
_locks = [threading.Lock() for _ in range(64)]


class Limited(Exception):
    def __init__(self, reason: str, wait: float) -> None:
        self.retry_after = max(1, math.ceil(wait))
        unit = "second" if self.retry_after == 1 else "seconds"
        super().__init__(f"{reason} Retry in {self.retry_after} {unit}.")


def throttle(rate: str, identity: str, scope: str = "") -> None:
    """Count one call against a rate. Raises Limited, or Unavailable if the cache is down."""
    count, period = rate.split("/")
    limit, seconds, now = int(count), _SECONDS[period[0]], time.time()
    key = f"mcp_tools.throttle.{digest(f'{identity} {scope}')}"
    try:
        with _locks[hash(key) % len(_locks)]:
            history = cache.get(key, [])  # Newest first.
            while history and history[-1] <= now - seconds:
                history.pop()
            if len(history) < limit:
                cache.set(key, [now, *history], seconds)
                return
    except Exception as error:  # Each backend has errors of its own.
        raise _outage(error) from None
    # The history can be longer than a rate that staff have just lowered.
    wait = history[limit - 1] + seconds - now
    raise Limited(f"The rate limit{f' of {scope}' if scope else ''}, {rate}, is used up.", wait)


def throttle_user(identity: str) -> None:
    if rate := get_settings().THROTTLE:
        throttle(rate, identity)


def throttle_upkeep(identity: str, what: str) -> None:
    """For a request that runs nothing but stores a row. It goes ahead if the cache is down."""
    if rate := get_settings().THROTTLE:
        with suppress(Unavailable):
            throttle(rate, identity, what)


def is_first_use(key: str, seconds: float) -> bool:
    try:
        return cache.add(f"mcp_tools.once.{key}", True, math.ceil(seconds))
    except Exception as error:
        raise _outage(error) from None


def count_refusal(identity: str) -> int | None:
    """Which of the caller's refusals in this minute this one is, or None if the cache is down."""
    key = f"mcp_tools.refusals.{digest(identity)}.{_minute()}"
    with suppress(Exception):  # The request that meets the outage logs it.
        return 1 if cache.add(key, 1, 120) else cache.incr(key)
    return None


def _minute() -> int:
    return int(time.time() // 60)


def _outage(error: Exception) -> Unavailable:
    logger.error("The default cache, which counts rate limits, failed: %r", error, exc_info=error)
    return Unavailable("The site's cache is down, so the call did not run. Retry.")


class Slot:
    """One of what a user may hold at once. Counted per process, whose threads are at stake."""

    __slots__ = ("_is_held", "_key", "_limit")
    _held: ClassVar[dict[tuple[str, str], int]] = {}
    _lock = threading.Lock()

    def __init__(self, identity: str, what: str, limit: int | None) -> None:
        self._key, self._limit, self._is_held = (identity, what), limit, False

    def take(self) -> None:
        with self._lock:
            held = self._held.get(self._key, 0)
            if self._limit is not None and held >= self._limit:
                raise Limited(f"You already have {held} {self._key[1]}, which is the limit.", 1)
            self._held[self._key], self._is_held = held + 1, True

    def release(self) -> None:
        with self._lock:
            if self._is_held and (others := self._held.pop(self._key) - 1):
                self._held[self._key] = others
            self._is_held = False

    def __enter__(self) -> None:
        self.take()

    def __exit__(self, *error: object) -> None:
        self.release()


def call_slot(identity: str) -> Slot:
    return Slot(identity, "calls running", get_settings().MAX_CALLS_PER_USER)


def queue_slot(identity: str) -> Slot:
    return Slot(identity, "calls waiting to run", get_settings().MAX_CALLS_PER_USER)


def stream_slot(identity: str) -> Slot:
    return Slot(identity, "streams open", get_settings().MAX_STREAMS_PER_USER)


def question_slot(identity: str) -> Slot:
    return Slot(identity, "questions open", get_settings().MAX_STREAMS_PER_USER)
