"""Everything that is particular to SQLite's one write lock. On other databases it does nothing.

SQLite starts a transaction as a reader. When two readers both go on to write, one fails at once
with "database is locked", whatever the busy timeout. Taking the write lock first avoids that. It
is taken at the first query, not at BEGIN, so that code which never queries still runs in parallel.
"""

import atexit
import logging
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

from django.db import OperationalError, connections, models, router, transaction
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from mcp_tools.threads.pool import Pool, is_pool_thread

PATIENCE = 60  # Seconds that the app's own writes wait for the lock.
BACKLOG_GRACE = 3  # Seconds that an exiting process waits for its backlog to be written.
CONNECTION_AGE = 10  # Seconds for which a thread of the pool uses one connection.

logger = logging.getLogger("mcp_tools")

# SQLite's waiters poll with growing pauses. Threads of one process can simply take turns.
_turns: defaultdict[str, threading.RLock] = defaultdict(threading.RLock)
_unwritten: defaultdict[str, list[tuple[models.Model, Callable[[], Any]]]] = defaultdict(list)


class Locked(OperationalError):
    """Gave up waiting for the write lock."""


def atomic(using: str, give_up: Callable[[], bool] | None) -> AbstractContextManager[None]:
    """As transaction.atomic(), but it waits for the lock. One that only reads has no `give_up`."""
    connection = connections[using]
    if connection.vendor != "sqlite" or connection.in_atomic_block:
        return transaction.atomic(using)
    return _atomic(connection, give_up)


def writing(model: type[models.Model], patience: float = PATIENCE) -> AbstractContextManager[None]:
    """A transaction that writes. Raises Locked if it cannot begin within `patience` seconds."""
    deadline = time.monotonic() + patience
    return atomic(router.db_for_write(model), lambda: time.monotonic() > deadline)


def in_turn(model: type[models.Model], patience: float = PATIENCE) -> AbstractContextManager[None]:
    """As writing(), for a write that needs no transaction or savepoint for its own sake."""
    connection = connections[router.db_for_write(model)]
    if connection.vendor != "sqlite" or connection.in_atomic_block:
        return nullcontext()
    return writing(model, patience)


def around_one_write(connection: Any) -> AbstractContextManager[None]:
    """A transaction, on any database, that waits for the lock as long as that write alone would."""
    deadline = time.monotonic() + connection.settings_dict["OPTIONS"].get("timeout", 5)
    return atomic(connection.alias, lambda: time.monotonic() > deadline)


def write_without_waiting(row: models.Model, write: Callable[[], Any]) -> None:
    """Write now or, if a slow tool has the lock, as soon as it is free. Never raises."""
    try:
        with in_turn(type(row), patience=0):
            write()
    except Locked:
        write_later(row, write)
    except Exception:
        logger.exception("Could not write the row %r.", row)


def write_later(row: models.Model, write: Callable[[], Any]) -> None:
    """After the writes that are waiting for the lock."""
    using = router.db_for_write(type(row))
    if connections[using].vendor == "sqlite":
        _unwritten[using].append((row, write))
        _backlog().submit(_write_backlog, using)


def wait_for_backlog() -> None:
    """For a process that is about to exit."""
    if _unwritten:
        wait([_backlog().submit(lambda: None)], BACKLOG_GRACE)


def has_one_writer(connection: Any) -> bool:
    """Whether a transaction that has written keeps every other connection from writing."""
    return bool(connection.vendor == "sqlite")


def file_of(connection: Any) -> str:
    """The path of the database, if it is one file."""
    if connection.vendor != "sqlite" or connection.is_in_memory_db():
        return ""
    name = str(connection.settings_dict["NAME"])
    return unquote(urlsplit(name).path) if name.startswith("file:") else name


def has_rolled_back(connection: Any) -> bool:
    """Whether SQLite has ended the transaction by itself, as it does after some errors."""
    return connection.vendor == "sqlite" and not connection.connection.in_transaction


def _write_backlog(using: str) -> None:
    """In one commit. With one for each row, a busy site would add rows faster than they left."""
    if not (writes := _unwritten[using][:]):
        return
    del _unwritten[using][: len(writes)]
    try:
        with _atomic(connections[using], give_up=lambda: False):
            for row, write in writes:
                try:
                    with transaction.atomic(using):
                        write()
                except Exception:
                    logger.exception("Could not write the row %r.", row)
    except Exception:
        logger.exception("Could not finish writing the rows %r.", [row for row, _ in writes])


@contextmanager
def _atomic(connection: Any, give_up: Callable[[], bool] | None) -> Iterator[None]:
    turn: threading.RLock | None = None

    def lock_first(execute: Callable[..., Any], *query: Any) -> Any:
        nonlocal turn, give_up
        if give_up:
            turn = turn or _take_turn(connection.alias, give_up)
            with connection.wrap_database_errors:
                _restart_as_writer(connection.connection, give_up)
            give_up = None  # There is nothing more to wait for.
        return execute(*query)

    def pass_turn() -> None:
        nonlocal turn
        if turn:
            turn.release()
            turn = None

    try:
        with ExitStack() as stack:
            _begin_deferred(connection, stack)
            # As the first hook, so that the project's slow ones run with the lock passed on.
            connection.on_commit(pass_turn)
            # Not last, where the end of an execute_wrapper() block that is open would take it off.
            connection.execute_wrappers.insert(0, lock_first)
            stack.callback(connection.execute_wrappers.remove, lock_first)
            yield
    finally:
        pass_turn()


def _begin_deferred(connection: Any, stack: ExitStack) -> None:
    # With "transaction_mode": "IMMEDIATE", BEGIN would take the lock ahead of its turn, and then
    # wait for the turn of a thread that is waiting for the lock.
    connection.ensure_connection()  # Which reads the mode from the settings.
    mode, connection.transaction_mode = connection.transaction_mode, None
    try:
        stack.enter_context(transaction.atomic(connection.alias))
    finally:
        connection.transaction_mode = mode


def _take_turn(using: str, give_up: Callable[[], bool]) -> threading.RLock:
    turn = _turns[using]
    while not turn.acquire(timeout=0.1):
        _check(give_up)
    return turn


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


@receiver(connection_created)
def _keep_open(*, connection: Any, **kwargs: Any) -> None:
    """A new connection reads the whole schema, and an idle one takes nothing from the site."""
    is_per_request = connection.settings_dict["CONN_MAX_AGE"] == 0
    if connection.vendor == "sqlite" and is_per_request and is_pool_thread():
        connection.close_at = time.monotonic() + CONNECTION_AGE


@cache
def _backlog() -> Pool:
    atexit.register(wait_for_backlog)
    return Pool("mcp-backlog", 1)
