"""Rate limits, and caps on what one user has going at once."""

import math
import threading
from typing import Any, ClassVar

from rest_framework.throttling import SimpleRateThrottle

from mcp_tools.conf import get_settings
from mcp_tools.models.base import digest


class Limited(Exception):
    def __init__(self, reason: str, wait: float) -> None:
        self.retry_after = max(1, math.ceil(wait))
        unit = "second" if self.retry_after == 1 else "seconds"
        super().__init__(f"{reason} Retry in {self.retry_after} {unit}.")


# DRF reads and then writes its history, so parallel calls would overwrite each other's.
_locks = [threading.Lock() for _ in range(64)]


def throttle(rate: str, identity: str, scope: str = "") -> None:
    """Count one call against a rate, in Django's default cache. Raises Limited."""
    limiter: Any = _Throttle(rate, f"mcp_tools.throttle.{digest(f'{identity} {scope}')}")
    with _locks[hash(limiter.key) % len(_locks)]:
        if limiter.allow_request(None, None):
            return
    # The history is newest first, and can be longer than a rate that staff have just lowered.
    wait = limiter.history[limiter.num_requests - 1] + limiter.duration - limiter.now
    raise Limited(f"The rate limit{f' of {scope}' if scope else ''}, {rate}, is used up.", wait)


class _Throttle(SimpleRateThrottle):
    def __init__(self, rate: str, key: str) -> None:
        self.rate, self.key = rate, key
        super().__init__()

    def get_cache_key(self, request: Any, view: Any) -> str | None:
        return self.key


class Slot:
    """One of what a user may hold at once. Counted per process, whose threads are at stake."""

    __slots__ = ("_key", "_limit")
    _held: ClassVar[dict[tuple[str, str], int]] = {}
    _lock = threading.Lock()

    def __init__(self, identity: str, what: str, limit: int | None) -> None:
        self._key, self._limit = (identity, what), limit

    def __enter__(self) -> None:
        with self._lock:
            held = self._held.get(self._key, 0)
            if self._limit is not None and held >= self._limit:
                raise Limited(f"You already have {held} {self._key[1]}, which is the limit.", 1)
            self._held[self._key] = held + 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            if others := self._held.pop(self._key) - 1:
                self._held[self._key] = others


def call_slot(identity: str) -> Slot:
    return Slot(identity, "calls running", get_settings().MAX_CALLS_PER_USER)


def stream_slot(identity: str) -> Slot:
    return Slot(identity, "streams open", get_settings().MAX_STREAMS_PER_USER)


def throttle_user(identity: str) -> None:
    if rate := get_settings().THROTTLE:
        throttle(rate, identity)
