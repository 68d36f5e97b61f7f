"""Keeping an error in one of recording's own queries from the tool's transaction."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import DatabaseError

from mcp_tools.models import sqlite

_MYSQL_DEADLOCK = 1213

logger = logging.getLogger("mcp_tools")


class TransactionLost(Exception):
    """The database has rolled the whole transaction back, so the error cannot be ignored."""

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
def contained(connection: Any, *, is_last: bool = False) -> Iterator[None]:
    """The transaction outlasts an error in here. Where it cannot, this raises TransactionLost.

    With `is_last` the transaction is about to end, so a savepoint need not be released.
    """
    if connection.autocommit:
        yield
    elif connection.vendor == "postgresql":  # Where any error would end it.
        # A cursor of the driver's, as Django's would add to a test's count of queries.
        with connection.wrap_database_errors, connection.connection.cursor() as cursor:
            cursor.execute("SAVEPOINT mcp_tools")
            try:
                yield
            except Exception:
                cursor.execute("ROLLBACK TO SAVEPOINT mcp_tools; RELEASE SAVEPOINT mcp_tools")
                raise
            if not is_last:
                cursor.execute("RELEASE SAVEPOINT mcp_tools")
    else:
        try:
            yield
        except DatabaseError as error:
            is_deadlock = connection.vendor == "mysql" and error.args[:1] == (_MYSQL_DEADLOCK,)
            if is_deadlock or sqlite.has_rolled_back(connection):
                raise TransactionLost(error) from None
            raise
