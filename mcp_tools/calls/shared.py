"""The queries that every call makes: one for its token or session, and one for its audit row.

Simultaneous requests share them, since a round trip costs far more than one more row in it. Only
those that skip the site's middleware may, as middleware can point a connection at another schema.
"""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any, Generic, TypeVar, cast

from django.db import Error, connections, models, router
from django.db.models.signals import post_save, pre_save

from mcp_tools.database import compiled, in_turn
from mcp_tools.database.rows import primary, require_tables
from mcp_tools.database.transactions import reconnecting
from mcp_tools.models.audit import ToolCall
from mcp_tools.threads import pool

T = TypeVar("T")
R = TypeVar("R")
M = TypeVar("M", bound=models.Model)
MakeRow = Callable[[], ToolCall]

PATIENCE = 0.25  # Seconds that a batch waits for the one before it.
DRIFT = timedelta(seconds=1)  # How far apart two rows that are made for one call may say it began.


class Batcher(Generic[T, R]):
    """Does one batch of work at a time. Items that arrive meanwhile make up the next.

    So a caller who is alone never waits, and no item gets a result from before it arrived.
    """

    def __init__(self, work: Callable[[list[T]], Sequence[R]]) -> None:
        """`work` gives one result for each item, in order. Its error is raised for them all."""
        self._work = work
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._items: list[T] = []

    def run(self, item: T) -> R:
        """The first thread to join a batch does the work."""
        results, position = self._join(item)
        if position == 0:
            self._do_batch()
        return results.result()[position]

    async def run_async(self, item: T) -> R:
        """Needs one thread of the pool for the batch, not one for each item."""
        results, position = self._join(item)
        if position == 0:
            try:
                pool.shared().submit(self._do_batch)
            except RuntimeError as error:  # No thread could start. Later items must not join this.
                self._end_batch()
                results.set_exception(error)
        return (await asyncio.wrap_future(results))[position]

    def _join(self, item: T) -> tuple[Future[Sequence[R]], int]:
        with self._lock:
            if not self._items:
                self._results: Future[Sequence[R]] = Future()
                self._results.set_running_or_notify_cancel()  # So that no one waiter can cancel it.
            self._items.append(item)
            return self._results, len(self._items) - 1

    def _end_batch(self) -> tuple[list[T], Future[Sequence[R]]]:
        with self._lock:
            items, self._items = self._items, []
            return items, self._results

    def _do_batch(self) -> None:
        has_turn = self._turn.acquire(timeout=PATIENCE)
        items, results = self._end_batch()
        try:
            results.set_result(self._work(items))
        except BaseException as error:
            results.set_exception(error)
        if has_turn:
            self._turn.release()


def find(model: type[M], digest: str, request: Any, related: str | None = None) -> M | None:
    """The token or session with a digest, read after this call began."""
    require_tables()
    connection = connections[router.db_for_write(model)]
    lookup = compiled.lookup(model, "digest", related, connection.alias)
    if getattr(request, "skips_middleware", False) and not connection.in_atomic_block:
        row = _lookups(lookup, _holds_connection(connection)).run(digest)
        return cast(M | None, lookup.instance(row))
    return cast(M | None, lookup.find_all([digest])[0])


def can_insert(request: Any, connection: Any) -> bool:
    """Receivers of a row's signals are to run on its own request's thread, as in save()."""
    return (
        getattr(request, "skips_middleware", False)
        and connection.features.can_return_rows_from_bulk_insert
        and not (pre_save.has_listeners(ToolCall) or post_save.has_listeners(ToolCall))
    )


def insert(row: ToolCall, alias: str) -> None:
    """If the batch fails, the row still has no key, and is for insert_if_missing()."""
    with suppress(Exception):
        _inserts(alias, _holds_connection(connections[alias])).run(lambda: row)


async def insert_async(make_row: MakeRow, alias: str) -> ToolCall | None:
    """The saved row, or None if the batch failed. The row is made on the batch's thread."""
    with suppress(Exception):
        return await _async_inserts(alias).run_async(make_row)
    return None


def _holds_connection(connection: Any) -> bool:
    """A thread that holds a pooled connection must not wait for one that is waiting to get one."""
    return connection.connection is not None and connection.vendor != "sqlite"


@cache
def _lookups(lookup: compiled.Lookup, holds_connection: bool) -> Batcher[str, Any]:
    return Batcher(lookup.fetch_all)


@cache
def _inserts(alias: str, holds_connection: bool) -> Batcher[MakeRow, ToolCall]:
    return Batcher(partial(_insert_all, alias))


@cache
def _async_inserts(alias: str) -> Batcher[MakeRow, ToolCall]:
    """Apart from the others, whose threads could fill the pool as they waited for one of these."""
    return Batcher(partial(_insert_all, alias))


def _insert_all(alias: str, makers: list[MakeRow]) -> list[ToolCall]:
    rows = [make() for make in makers]
    with in_turn(ToolCall, patience=0):
        keys = compiled.insert_all(rows, alias)
    for row, key in zip(rows, keys, strict=True):
        compiled.mark_saved(row, key, alias)
    return rows


# Storing a row exactly once, although its connection may break before a commit or after.


def insert_if_missing(row: ToolCall) -> None:
    """For a row whose insert failed, or seemed to."""
    stored = primary(ToolCall).filter(
        started_at__range=(row.started_at - DRIFT, row.started_at + DRIFT),  # It has an index.
        call_id=row.call_id,
        outcome=row.outcome,
    )
    if key := stored.values_list("pk", flat=True).first():
        compiled.mark_saved(row, key, router.db_for_write(ToolCall))
    else:
        compiled.insert(row)


def amend_if_stored(row: ToolCall, detail: str, reference: str) -> bool:
    """For a row whose commit failed, or seemed to. Says whether it is there all the same."""
    stored = primary(ToolCall).filter(pk=row.pk, call_id=row.call_id, outcome=row.outcome)
    with suppress(Error):
        if reconnecting(ToolCall, stored.exists):
            stored.update(detail=detail, reference=reference)
            row.detail, row.reference = detail, reference
            return True
    return False
