"""Rate limits, counted in Django's default cache, and caps on what one user has going at once."""

import logging
import math
import threading
import time
from contextlib import suppress
from typing import Any, ClassVar

from django.core.cache import DEFAULT_CACHE_ALIAS, BaseCache, caches
from django.core.signals import setting_changed
from django.dispatch import receiver

from mcp_tools.conf import get_settings
from mcp_tools.models.base import digest
from mcp_tools.protocol.errors import Unavailable

logger = logging.getLogger("mcp_tools")

_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}

_thread = threading.local()
_counting = threading.Lock()


class Limited(Exception):
    def __init__(self, reason: str, wait: float) -> None:
        self.retry_after = max(1, math.ceil(wait))
        unit = "second" if self.retry_after == 1 else "seconds"
        super().__init__(f"{reason} Retry in {self.retry_after} {unit}.")


def throttle(rate: str, identity: str, scope: str = "") -> None:
    """Count one call against a rate, whose period begins with the first call.

    Raises Limited, or Unavailable if the cache is down.
    """
    count, period = rate.split("/")
    seconds, now = _SECONDS[period[0]], time.time()
    key = f"mcp_tools.rate.{digest(f'{identity} {scope}')}.{seconds}"
    try:
        cache = _cache()
        ends: Any = cache.get_or_set(key, now + seconds, seconds)
        # The count outlasts its period, so that it cannot expire while that is being counted.
        if _add(cache, f"{key}.{ends}", 1, 2 * seconds) <= int(count):
            return
        _add(cache, f"{key}.{ends}", -1, 2 * seconds)  # Staff may yet raise the rate.
    except Exception as error:  # Each backend has errors of its own.
        raise _outage(error) from None
    reason = f"The rate limit{f' of {scope}' if scope else ''}, {rate}, is used up."
    raise Limited(reason, ends - now)


def throttle_tool(rate: str, identity: str, label: str) -> None:
    throttle(rate, identity, label)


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
        return _cache().add(f"mcp_tools.once.{key}", True, math.ceil(seconds))
    except Exception as error:
        raise _outage(error) from None


def count_refusal(identity: str) -> int | None:
    """Which of the caller's refusals in this minute this one is, or None if the cache is down."""
    key = f"mcp_tools.refusals.{digest(identity)}.{_minute()}"
    with suppress(Exception):  # The request that meets the outage logs it.
        return _add(_cache(), key, 1, 120)
    return None


def _add(cache: BaseCache, key: str, step: int, lifetime: int) -> int:
    """Change a count, and return it."""
    if type(cache).incr is BaseCache.incr:
        # As in the database and file caches. It is not atomic, and it forgets the key's lifetime.
        with _counting:
            count: int = cache.get(key, 0) + step
            cache.set(key, count, lifetime)
            return count
    try:
        return cache.incr(key, step)
    except ValueError:
        return step if cache.add(key, step, lifetime) else cache.incr(key, step)


def _cache() -> BaseCache:
    """This thread's own. Under ASGI, Django would make one, and connect it, for each request."""
    if not hasattr(_thread, "cache"):
        _thread.cache = caches.create_connection(DEFAULT_CACHE_ALIAS)
    cache: BaseCache = _thread.cache
    return cache


@receiver(setting_changed)
def _forget_caches(*, setting: str, **kwargs: Any) -> None:
    global _thread
    if setting == "CACHES":
        _thread = threading.local()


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
