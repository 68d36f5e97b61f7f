"""Transactions that queue for SQLite's one write lock instead of failing on it.

SQLite starts a transaction as a reader. When two readers both go on to write, one fails at once
with "database is locked", whatever the busy timeout. Taking the write lock first avoids that. It
is taken at the first query, not at BEGIN, so that code which never queries still runs in parallel.
"""

import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from django.db import OperationalError, connections, router, transaction
from django.db.models import Model

PATIENCE = 60  # Seconds that the app's own writes wait for the lock.

# SQLite's waiters poll with growing pauses. Threads of one process can simply take turns.
_turns: defaultdict[str, threading.RLock] = defaultdict(threading.RLock)


class Locked(OperationalError):
    """Gave up waiting for the write lock."""


@contextmanager
def atomic(using: str, give_up: Callable[[], bool]) -> Iterator[None]:
    connection = connections[using]
    with ExitStack() as stack:
        turn = stack.enter_context(ExitStack())  # Left last, after the commit.
        needs_lock = connection.vendor == "sqlite" and not connection.in_atomic_block
        stack.enter_context(transaction.atomic(using))

        def lock_first(execute: Callable[..., Any], *query: Any) -> Any:
            nonlocal needs_lock
            if needs_lock:
                while not _turns[using].acquire(timeout=0.1):
                    _check(give_up)
                turn.callback(_turns[using].release)
                with connection.wrap_database_errors:
                    _restart_as_writer(connection.connection, give_up)
                needs_lock = False
            return execute(*query)

        if needs_lock:
            stack.enter_context(connection.execute_wrapper(lock_first))
        yield


def writing(model: type[Model], patience: float = PATIENCE) -> AbstractContextManager[None]:
    """Wraps a write of the app's own. Other databases need nothing."""
    using = router.db_for_write(model)
    if connections[using].vendor != "sqlite":
        return nullcontext()
    deadline = time.monotonic() + patience
    return atomic(using, lambda: time.monotonic() > deadline)


def _restart_as_writer(database: sqlite3.Connection, give_up: Callable[[], bool]) -> None:
    (timeout,) = database.execute("PRAGMA busy_timeout").fetchone()
    database.execute("ROLLBACK")  # Nothing has happened in it yet.
    database.execute("PRAGMA busy_timeout = 100")
    try:
        while not database.in_transaction:
            try:
                database.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY"):
                    raise
                _check(give_up)
    finally:
        database.execute(f"PRAGMA busy_timeout = {timeout}")
        if not database.in_transaction:
            database.execute("BEGIN")


def _check(give_up: Callable[[], bool]) -> None:
    if give_up():
        raise Locked("database is locked")
