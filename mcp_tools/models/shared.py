"""Lets simultaneous requests share one query for their tokens, and one for their audit rows.

A round trip to the database costs far more than one more row in it. Only requests that skip the
site's middleware may share, since middleware can point a connection at a tenant's own schema.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any, TypeVar, cast

from django.db import connections, models, router
from django.db.models.signals import post_save, pre_save

from mcp_tools.models import compiled, sqlite
from mcp_tools.models.audit import ToolCall
from mcp_tools.threads.batching import Batcher

M = TypeVar("M", bound=models.Model)
MakeRow = Callable[[], ToolCall]

DRIFT = timedelta(seconds=1)  # How far apart two rows that are made for one call may say it began.


def find(model: type[M], digest: str, request: Any, related: str | None = None) -> M | None:
    """The token or session with a digest, read after this call began."""
    connection = connections[router.db_for_write(model)]
    lookup = compiled.lookup(model, "digest", related, connection.alias)
    if _skips_middleware(request) and not connection.in_atomic_block:
        row = _lookups(lookup, _holds_connection(connection)).run(digest)
        return cast(M | None, lookup.instance(row))
    return cast(M | None, lookup.find_all([digest])[0])


def can_insert(request: Any, connection: Any) -> bool:
    """Receivers of a row's signals are to run on its own request's thread, as in save()."""
    return (
        _skips_middleware(request)
        and connection.features.can_return_rows_from_bulk_insert
        and not (pre_save.has_listeners(ToolCall) or post_save.has_listeners(ToolCall))
    )


def insert(row: ToolCall, alias: str) -> None:
    """If the batch fails, the row still has no key, and should be given to retry()."""
    with suppress(Exception):
        _inserts(alias, _holds_connection(connections[alias])).run(lambda: row)


async def insert_async(make_row: MakeRow, alias: str) -> ToolCall | None:
    """The saved row, or None if the batch failed. The row is made on the batch's thread."""
    with suppress(Exception):
        return await _async_inserts(alias).run_async(make_row)
    return None


def retry(row: ToolCall, alias: str) -> None:
    """The row's batch failed. It may have lost its connection, before its commit or after."""
    connection = connections[alias]
    if not connection.is_usable():
        connection.close()
    stored = ToolCall.objects.using(alias).filter(
        started_at__range=(row.started_at - DRIFT, row.started_at + DRIFT),  # It has an index.
        call_id=row.call_id,
        outcome=row.outcome,
    )
    if key := stored.values_list("pk", flat=True).first():
        compiled.mark_saved(row, key, alias)
    else:
        compiled.insert(row)


def _skips_middleware(request: Any) -> bool:
    return getattr(request, "skips_middleware", False)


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
    with sqlite.writing(ToolCall, patience=0):
        keys = compiled.insert_all(rows, alias)
    for row, key in zip(rows, keys, strict=True):
        compiled.mark_saved(row, key, alias)
    return rows
