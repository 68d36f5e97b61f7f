"""Rate limits, and caps on what one user has going at once.

A tool's own limit guards what the tool does, so it is counted exactly, in the database. THROTTLE
only keeps the load down, and every call pays for it, so it is counted in Django's default cache.
"""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, ClassVar

from django.core.cache import DEFAULT_CACHE_ALIAS, BaseCache, caches
from django.core.exceptions import PermissionDenied
from django.core.signals import setting_changed
from django.db import (
    IntegrityError,
    InterfaceError,
    OperationalError,
    connections,
    router,
    transaction,
)
from django.db.models import F
from django.dispatch import receiver
from django.utils import timezone

from mcp_tools import tenants
from mcp_tools.conf import get_settings
from mcp_tools.database import Locked, atomic, has_one_writer, write_later
from mcp_tools.database.internals import is_adopted
from mcp_tools.database.rows import digest, primary
from mcp_tools.models import RateCount, SpentState
from mcp_tools.protocol.errors import Unavailable
from mcp_tools.threads.pool import Pool

logger = logging.getLogger("mcp_tools")

_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}

_thread = threading.local()
_counting = threading.Lock()
_uncommitted: dict[str, tuple[str, float, int]] = {}  # Each key, period and count, by its receipt.


class Limited(Exception):
    def __init__(self, reason: str, wait: float) -> None:
        self.retry_after = max(1, math.ceil(wait))
        unit = "second" if self.retry_after == 1 else "seconds"
        super().__init__(f"{reason} Retry in {self.retry_after} {unit}.")


def _read(rate: str) -> tuple[int, int]:
    count, period = rate.split("/")
    return int(count), _SECONDS[period[0]]


def _used_up(rate: str, scope: str, wait: float) -> Limited:
    return Limited(f"The rate limit{f' of {scope}' if scope else ''}, {rate}, is used up.", wait)


# In the database.


def throttle_tool(
    rate: str, identity: str, label: str, give_up: Callable[[], bool], calls: int = 1
) -> None:
    """Count all of these calls against a rate, or none. Its period begins with the first call.

    `give_up` ends a wait for SQLite's lock. Raises Limited, or Unavailable if it cannot count.
    """
    limit, seconds = _read(rate)
    if calls > limit:
        raise PermissionDenied(
            f"The rate limit of {label} is {rate}, and these are {calls:,} calls."
        )
    if wait := _count(f"{identity} {label} {seconds}", limit, seconds, give_up, calls):
        if calls > 1:
            raise Limited(
                f"The rate limit of {label}, {rate}, has no room for {calls:,} calls.", wait
            )
        raise _used_up(rate, label, wait)


def is_first_use(name: str, seconds: float, give_up: Callable[[], bool]) -> bool:
    return not _count(name, 1, seconds, give_up)


def _count(
    name: str, limit: int, seconds: float, give_up: Callable[[], bool], calls: int = 1
) -> float:
    """0 if the call was counted, or else the seconds that are left of a period that is full."""
    using, key = router.db_for_write(RateCount), digest(name)
    connection, count = connections[using], partial(_increase, key, limit, seconds, calls)
    try:
        if connection.in_atomic_block and not is_adopted(using):
            # The site's middleware has opened it, and may roll it back.
            if has_one_writer(connection):
                return _count_in_transaction(key, limit, seconds, calls)
            return _counters().submit(_on_own_connection, using, count).result()
        if not has_one_writer(connection):
            return count()
        # A refusal writes nothing, so it need not wait for the lock.
        if wait := _time_left(RateCount.live().filter(key=key, count__gt=limit - calls).first()):
            return wait
        with atomic(using, give_up):
            _restore_counts()
            return count()
    except (InterfaceError, OperationalError) as error:
        if not isinstance(error, Locked):
            logger.exception("The database, which counts a tool's rate limit, failed.")
        raise Unavailable("The database is busy or down, so the call did not run. Retry.") from None


def _increase(key: str, limit: int, seconds: float, calls: int) -> float:
    """Each write is one statement that says what it expects, so two workers never both win."""
    rows = primary(RateCount).filter(key=key)
    while True:
        row = rows.first()
        if wait := _time_left(row):
            if row.count + calls > limit:
                return wait
            if rows.filter(pk=row.pk, count__lte=limit - calls).update(count=F("count") + calls):
                return 0
            continue
        if row:
            rows.filter(pk=row.pk).delete()
        with suppress(IntegrityError), transaction.atomic(rows.db):
            RateCount.add(seconds, key=key, count=calls)
            return 0


def _time_left(row: RateCount | None) -> float:
    return max(0, (row.expires_at - timezone.now()).total_seconds()) if row else 0


def _on_own_connection(using: str, count: Callable[[], float]) -> float:
    """Not one from a pool, all of whose connections may be held by calls that wait for this."""
    connection = connections[using]
    options = {**connection.settings_dict["OPTIONS"]}
    options.pop("pool", None)
    connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
    return count()


@cache
def _counters() -> Pool:
    return Pool("mcp-limits", 1)


def _count_in_transaction(key: str, limit: int, seconds: float, calls: int) -> float:
    """SQLite lets no second connection write meanwhile.

    So the count is written with a receipt. If that is missing afterwards, it is written again.
    """
    using, receipt = router.db_for_write(RateCount), secrets.token_hex(16)
    with transaction.atomic(using):
        _restore_counts()
        if wait := _increase(key, limit, seconds, calls):
            return wait
        row = SpentState.add(seconds, nonce=receipt)
    _uncommitted[receipt] = (key, time.time() + seconds, calls)
    transaction.on_commit(partial(_uncommitted.pop, receipt, None), using)
    write_later(row, _restore_counts)
    return 0


def _restore_counts() -> None:
    for receipt, (key, ends, calls) in _uncommitted.copy().items():
        left = ends - time.time()
        if left > 0 and not primary(SpentState).filter(nonce=receipt).exists():
            SpentState.add(left, nonce=receipt)
            _increase(key, 2**31 - 1, left, calls)
        transaction.on_commit(
            partial(_uncommitted.pop, receipt, None), router.db_for_write(RateCount)
        )


# In the cache.


def throttle(rate: str, identity: str, scope: str = "") -> None:
    """As throttle_tool(), but the count is lost if the cache drops it."""
    (limit, seconds), now = _read(rate), time.time()
    key = f"mcp_tools.rate.{digest(f'{tenants.home()}{identity} {scope}')}.{seconds}"
    try:
        cache = _cache()
        ends: Any = cache.get_or_set(key, now + seconds, seconds)
        # The count outlasts its period, so that it cannot expire while that is being counted.
        if _add(cache, f"{key}.{ends}", 1, 2 * seconds) <= limit:
            return
        _add(cache, f"{key}.{ends}", -1, 2 * seconds)  # The rate may yet be raised.
    except Exception as error:  # Each backend has errors of its own.
        logger.exception("The default cache, which counts rate limits, failed: %r", error)
        raise Unavailable("The site's cache is down, so the call did not run. Retry.") from None
    raise _used_up(rate, scope, ends - now)


def throttle_user(identity: str) -> None:
    if rate := get_settings().THROTTLE:
        throttle(rate, identity)


def throttle_upkeep(identity: str, what: str) -> None:
    """For a request that runs nothing but stores a row. It goes ahead if the cache is down."""
    if rate := get_settings().THROTTLE:
        with suppress(Unavailable):
            throttle(rate, identity, what)


def count_refusal(identity: str) -> int | None:
    """Which of the caller's refusals in this minute this one is, or None if the cache is down."""
    key = f"mcp_tools.refusals.{digest(tenants.home() + identity)}.{_minute()}"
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
        count = cache.incr(key, step)
    except ValueError:
        count = step if cache.add(key, step, lifetime) else cache.incr(key, step)
    if count is False or count is None:  # What pymemcache gives while it waits to try again.
        raise ConnectionError("It gave no count.")
    return count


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


# In this process.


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
