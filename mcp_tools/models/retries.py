"""Storing an audit row exactly once, although its connection may break before a commit or after."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

from django.db import Error, InterfaceError, OperationalError, connections, router

from mcp_tools.models import compiled
from mcp_tools.models.audit import ToolCall
from mcp_tools.models.base import primary

T = TypeVar("T")

DRIFT = timedelta(seconds=1)  # How far apart two rows that are made for one call may say it began.


def reconnecting(query: Callable[[], T], again: Callable[[], T] | None = None) -> T:
    """If `query` finds the log's connection broken, run it, or else `again`, on a new one."""
    try:
        return query()
    except (InterfaceError, OperationalError):
        connection = connections[router.db_for_write(ToolCall)]
        if connection.in_atomic_block or (connection.connection and connection.is_usable()):
            raise
        connection.close()
        return (again or query)()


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
        if reconnecting(stored.exists):
            stored.update(detail=detail, reference=reference)
            row.detail, row.reference = detail, reference
            return True
    return False
