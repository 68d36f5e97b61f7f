"""Keeping an error in one of recording's own queries from the tool's transaction."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import DatabaseError

MAX_PROVEN = 1_000
_POSTGRES_ABORTED = 3  # libpq's PQTRANS_INERROR.
_MYSQL_DEADLOCK = 1213

_proven: set[int] = set()  # The hashes of queries that have worked on PostgreSQL.

logger = logging.getLogger("mcp_tools")


class TransactionLost(Exception):
    """An error has ended the transaction, as a deadlock does, and so cannot be ignored."""

    def __init__(self, error: DatabaseError) -> None:
        self.error = error


@contextmanager
def harmless(subject: str, instead: Callable[[], None] = lambda: None) -> Iterator[None]:
    try:
        yield
    except TransactionLost as lost:
        raise lost.error from lost.error.__cause__
    except Exception as error:
        # With no message or traceback, which might hold a row's values.
        logger.warning("Could not record %s: %s.", subject, type(error).__name__)
        instead()


@contextmanager
def contained(connection: Any, sql: str) -> Iterator[None]:
    """On PostgreSQL any error ends the transaction, such as a column that is yet to be migrated.

    A savepoint costs two more round trips, so a query has one only until it has worked once.
    """
    query = hash((connection.alias, sql))
    is_fragile = connection.vendor == "postgresql" and not connection.autocommit
    try:
        if is_fragile and query not in _proven:
            with savepoint(connection):
                yield
            _prove(query)
        else:
            yield
    except DatabaseError as error:
        doubt(connection, sql)
        if is_fragile and connection.connection.info.transaction_status == _POSTGRES_ABORTED:
            raise TransactionLost(error) from None
        if connection.vendor == "mysql" and error.args[:1] == (_MYSQL_DEADLOCK,):
            raise TransactionLost(error) from None
        raise


def is_valid(connection: Any, kind: str, sql: str, params: list[Any]) -> bool:
    """Whether PostgreSQL accepts a statement. It is asked until it has, once for each `kind`."""
    query = hash((connection.alias, kind))
    if query not in _proven:
        with suppress(DatabaseError), savepoint(connection) as cursor:
            cursor.execute(f"EXPLAIN {sql}", params)
            _prove(query)
    return query in _proven


def doubt(connection: Any, kind: str) -> None:
    """Such a statement has failed, so the next one is tried with care again."""
    _proven.discard(hash((connection.alias, kind)))


def _prove(query: int) -> None:
    if len(_proven) >= MAX_PROVEN:
        _proven.clear()
    _proven.add(query)


@contextmanager
def savepoint(connection: Any) -> Iterator[Any]:
    """Gives a cursor of the driver's. Django's would make a test's count of queries vary."""
    with connection.wrap_database_errors, connection.connection.cursor() as cursor:
        if connection.autocommit:
            yield cursor
            return
        cursor.execute("SAVEPOINT mcp_tools")
        try:
            yield cursor
        except Exception:
            cursor.execute("ROLLBACK TO SAVEPOINT mcp_tools")
            raise
        finally:
            cursor.execute("RELEASE SAVEPOINT mcp_tools")
