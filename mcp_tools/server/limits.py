"""Rate limits, and caps on what one user has going at once."""

import math
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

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
    limiter = _throttle_class()(rate, f"mcp_tools.throttle.{digest(f'{identity} {scope}')}")
    with _locks[hash(limiter.key) % len(_locks)]:
        if limiter.allow_request(None, None):
            return
    # The history is newest first, and can be longer than a rate that staff have just lowered.
    wait = limiter.history[limiter.num_requests - 1] + limiter.duration - limiter.now
    raise Limited(f"The rate limit{f' of {scope}' if scope else ''}, {rate}, is used up.", wait)


@cache
def _throttle_class() -> Any:
    from rest_framework.throttling import SimpleRateThrottle  # Reads DRF's settings on import.

    class Throttle(SimpleRateThrottle):
        def __init__(self, rate: str, key: str) -> None:
            self.rate, self.key = rate, key
            super().__init__()

        def get_cache_key(self, request: Any, view: Any) -> str | None:
            return self.key

    return Throttle


class Slots:
    """Counts what each user holds in this process, whose threads and memory are at stake."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._held: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def hold(self, identity: str, limit: int | None) -> Iterator[None]:
        with self._lock:
            if limit is not None and self._held[identity] >= limit:
                raise Limited(f"You already have {limit} {self._what}, which is the limit.", 1)
            self._held[identity] += 1
        try:
            yield
        finally:
            with self._lock:
                self._held[identity] -= 1
                if not self._held[identity]:
                    del self._held[identity]


calls = Slots("calls running")
streams = Slots("streams open")
