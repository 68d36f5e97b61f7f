"""Keeping an error in one of recording's own queries from the tool's transaction."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from django.db import DatabaseError

from mcp_tools.models import sqlite

_POSTGRES_CANCELLED = "due to user request"  # It has the same code as a statement's timeout.
_POSTGRES_LOCK_TIMEOUT = "55P03"
_MYSQL_LOCK_TIMEOUT, _MYSQL_DEADLOCK = 1205, 1213

logger = logging.getLogger("mcp_tools")


class ForTheTool(Exception):
    """Carries an error that the tool would have met without recording, or that it cannot ignore."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def harmless(subject: str, instead: Callable[[], None] = lambda: None) -> Iterator[None]:
    try:
        yield
    except ForTheTool as carrier:
        raise carrier.error from carrier.error.__cause__
    except Exception as error:
        # With no message or traceback, which might hold a row's values.
        logger.warning("Could not record %s: %s.", subject, type(error).__name__)
        instead()


@contextmanager
def contained(connection: Any, *, locks: bool = False, is_last: bool = False) -> Iterator[None]:
    """The transaction outlasts an error in here. Use it inside harmless().

    `locks` says that the query takes the locks of the tool's write, and so waits in its place.
    With `is_last` the transaction is about to end, so a savepoint need not be released.
    """
    if connection.get_autocommit():
        yield
        return
    is_fragile = connection.vendor == "postgresql"  # Any error would end its transaction.
    try:
        with _savepoint(connection, is_last) if is_fragile else nullcontext():
            yield
    except DatabaseError as error:
        if _ends_the_call(error, connection) or (locks and _is_lock_timeout(error)):
            raise ForTheTool(error) from None
        raise


@contextmanager
def _savepoint(connection: Any, is_last: bool) -> Iterator[None]:
    """On a cursor of the driver's, as Django's would add to a test's count of queries."""
    with connection.wrap_database_errors, connection.connection.cursor() as cursor:
        cursor.execute("SAVEPOINT mcp_tools")
        try:
            yield
        except Exception:
            with suppress(connection.Database.Error):  # If the connection broke, that is the news.
                cursor.execute("ROLLBACK TO SAVEPOINT mcp_tools; RELEASE SAVEPOINT mcp_tools")
            raise
        if not is_last:
            cursor.execute("RELEASE SAVEPOINT mcp_tools")


def _ends_the_call(error: DatabaseError, connection: Any) -> bool:
    """The transaction is gone or could not begin, or an operator has cancelled the query."""
    if connection.vendor == "postgresql":
        return bool(connection.connection.closed) or _POSTGRES_CANCELLED in str(error)
    if connection.vendor == "mysql":
        return error.args[:1] == (_MYSQL_DEADLOCK,)
    return isinstance(error, sqlite.Locked) or sqlite.has_rolled_back(connection)


def _is_lock_timeout(error: DatabaseError) -> bool:
    code = getattr(getattr(error.__cause__, "diag", None), "sqlstate", None)
    return code == _POSTGRES_LOCK_TIMEOUT or error.args[:1] == (_MYSQL_LOCK_TIMEOUT,)
