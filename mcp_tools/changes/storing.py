"""Inserting a call's changes.

In plain SQL, as bulk_create() is slower, and any error in it dooms the transaction.
"""

from functools import cache
from itertools import chain
from typing import Any

from django.db import connections, router

from mcp_tools.changes.containment import contained, harmless
from mcp_tools.changes.data import Changes, RowChange
from mcp_tools.database import watcher
from mcp_tools.models import ToolCall
from mcp_tools.models.changes import MAX_SEARCH_TEXT, Action, Change
from mcp_tools.models.search import search_form

LOST = "Its changes could not be recorded."

_COLUMNS = [
    "action",
    "database",
    "model",
    "object_pk",
    "name",
    "keywords",
    "search_text",
    "fields",
    "count",
]
_MARKS = ", ".join(["%s"] * len(_COLUMNS))
_BATCH_SIZE = 90  # Older SQLite takes 999 parameters.


def store(call: ToolCall, changes: Changes) -> None:
    """For a call that has been saved."""
    connection = connections[router.db_for_write(ToolCall)]
    rows = [[call.pk, *values] for values in _values(changes, connection)]
    insert = _insert_into(Change._meta.db_table, connection.alias)
    for start in range(0, len(rows), _BATCH_SIZE):
        batch = rows[start : start + _BATCH_SIZE]
        sql = insert + ", ".join([f"(%s, {_MARKS})"] * len(batch))
        _execute(connection, sql, list(chain(*batch)))


def mark_as_lost(call: ToolCall) -> None:
    """Or its page would say that it changed nothing."""
    connection = connections[router.db_for_write(ToolCall)]
    table, quote = ToolCall._meta.db_table, connection.ops.quote_name
    call.detail = f"{LOST} {call.detail}".strip()
    sql = f"UPDATE {quote(table)} SET {quote('detail')} = %s WHERE {quote('id')} = %s"
    with harmless(f"the loss of the changes of {call}"):
        _execute(connection, sql, [call.detail, call.pk])


def _execute(connection: Any, sql: str, params: list[Any]) -> None:
    with watcher.only(), contained(connection), connection.cursor() as cursor:
        cursor.execute(sql, params)


def _values(changes: Changes, connection: Any) -> list[list[Any]]:
    """In the order of _COLUMNS."""
    as_json, rows = connection.ops.adapt_json_value, []
    for row in changes["rows"]:
        names = [row["pk"], row["name"], row["keywords"], _search_text(row)]
        fields = as_json(row["fields"], None)
        rows.append([row["action"], row["database"], row["model"], *names, fields, None])
    for each in changes["unlisted"]:
        names, fields = ["", "", "", ""], as_json([], None)
        rows.append([Action.UNLISTED.value, "", each["model"], *names, fields, each["count"]])
    return rows


def _search_text(row: RowChange) -> str:
    """Shortest first, so that a long name does not push out an SKU."""
    texts = sorted(row["keywords"].split("\n"), key=len)
    return search_form("\n".join(texts))[:MAX_SEARCH_TEXT]


@cache
def _insert_into(table: str, alias: str) -> str:
    quote = connections[alias].ops.quote_name
    return f"INSERT INTO {quote(table)} ({', '.join(map(quote, ['call_id', *_COLUMNS]))}) VALUES "
