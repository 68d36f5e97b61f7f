"""A transaction that may span databases, each of which joins at once or at its first write."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

from django.db import InterfaceError, OperationalError, connections, router
from django.db.models import QuerySet
from django.db.transaction import TransactionManagementError

from mcp_tools.database import internals, sqlite
from mcp_tools.database.watcher import Statement
from mcp_tools.threads.pool import is_pool_thread

T = TypeVar("T")

_POSTGRES_ABORTED = 3  # libpq's PQTRANS_INERROR.
_ELSEWHERE = (
    "The tool wrote to the database from a thread that its transaction cannot follow. Use "
    "sync_to_async() without thread_sensitive=False, or declare the tool with atomic=False."
)


class _RollBack(Exception):
    pass


class Transaction:
    """Inside one that is open already, such as a test's, it is a savepoint."""

    def __init__(self, aliases: Sequence[str], give_up: Callable[[], bool]) -> None:
        """They commit in this order. `give_up` ends a wait for SQLite's lock."""
        self._aliases, self._give_up = aliases, give_up
        self._thread = threading.get_ident()
        opened = connections.all(initialized_only=True) if aliases else ()
        self._depths = {each: internals.depth_of(each) for each in opened if each.in_atomic_block}
        self._open: dict[Any, ExitStack] = {}
        self._lock = threading.Lock()
        self._will_commit: bool | None = None  # Until it is closed.
        self.own: list[str] = []  # The databases on which it is more than a savepoint.
        self.committed: list[str] = []
        self.is_committing = False

    @property
    def has_begun(self) -> bool:
        return bool(self._open)

    def begin(self, *aliases: str) -> None:
        for alias in aliases:
            if (connection := connections[alias]) not in self._open:
                self._open[connection] = ExitStack()
                self._enter(connection)

    def include(self, statement: Statement) -> None:
        """For a listener. A savepoint counts too, as ours has to be older than any other."""
        connection = statement.connection
        if connection in self._open or connection.alias not in self._aliases:
            return
        is_here = threading.get_ident() == self._thread or is_pool_thread()
        with self._lock:
            if self._will_commit or (not statement.is_write and self._will_commit is False):
                return
            if self._will_commit is False:
                raise TransactionManagementError("The call has ended, and keeps no more writes.")
            if not is_here:
                if statement.is_write:
                    raise TransactionManagementError(_ELSEWHERE)
                return
            self._open[connection] = stack = ExitStack()
        stack.enter_context(internals.kept_open(connection))
        self._enter(connection)
        if connection.vendor == "sqlite":  # Its lock is taken at the next query to begin.
            with connection.cursor() as cursor:
                cursor.execute("SELECT 1")

    def close(self, *, will_commit: bool) -> None:
        """From any thread. No database joins after this, so `has_begun` can be relied on.

        A task that is still running may go on writing only if the call succeeded.
        """
        with self._lock:
            self._will_commit = will_commit

    def commit(self) -> None:
        """If this raises, roll back what is left."""
        self.close(will_commit=True)
        if any(connections[each.alias] is not each for each in self._open):
            raise TransactionManagementError(_ELSEWHERE)
        # Deferred constraints are the usual cause of a failed commit, so find out before the first.
        for connection in sorted(self._open, key=self._turn)[1:]:
            # Elsewhere it would read every table.
            if connection.vendor == "postgresql" and connection.alias in self.own:
                connection.check_constraints()
        self.is_committing = True
        self._commit_rest()

    def roll_back(self) -> None:
        self.close(will_commit=False)
        with ExitStack() as each:
            for connection in list(self._open):
                stack = self._open.pop(connection)
                if connections[connection.alias] is connection:  # Or its thread has ended.
                    each.callback(stack.__exit__, _RollBack, _RollBack(), None)

    def _enter(self, connection: Any) -> None:
        stack, depth = self._open[connection], self._depths.get(connection, 0)
        after_commit = partial(self._after_commit, connection.alias)
        if internals.depth_of(connection) > depth:  # The code has an atomic block of its own.
            stack.push(internals.slip_under(connection, depth))
            if depth == 0:
                internals.first_on_commit(connection, after_commit)
        else:
            stack.enter_context(sqlite.atomic(connection.alias, self._give_up))
            if depth == 0:
                connection.on_commit(after_commit)
        if depth == 0:
            self.own.append(connection.alias)

    def _after_commit(self, alias: str) -> None:
        """Ahead of the project's hooks, which must not run until every database has committed."""
        self.committed.append(alias)
        self._commit_rest()

    def _commit_rest(self) -> None:
        while self._open:
            self._open.pop(min(self._open, key=self._turn)).close()

    def _turn(self, connection: Any) -> int:
        return self._aliases.index(connection.alias)


def ensure_atomic(alias: str, give_up: Callable[[], bool]) -> AbstractContextManager[Any]:
    """A transaction, unless one is open. A call's own may not cover this database."""
    return nullcontext() if connections[alias].in_atomic_block else sqlite.atomic(alias, give_up)


def rows_to_lock(model: Any, alias: str) -> QuerySet[Any]:
    """Reading these locks them as an UPDATE would, so new rows may still point to them.

    They are all of the table's rows, whatever the model's manager hides.
    """
    no_key = connections[alias].features.has_select_for_no_key_update
    rows: QuerySet[Any] = QuerySet(model, using=alias).order_by()
    return rows.select_for_update(no_key=no_key)


def check_intact() -> None:
    """A transaction in which an error was swallowed rolls back at its commit, with no word."""
    for connection in connections.all(initialized_only=True):
        if connection.in_atomic_block and is_doomed(connection):
            raise TransactionManagementError(
                f"The tool returned, but its transaction on {connection.alias!r} can only roll "
                "back. Wrap a query whose error you catch in transaction.atomic()."
            )


def is_doomed(connection: Any) -> bool:
    if connection.needs_rollback or sqlite.has_rolled_back(connection):
        return True
    is_postgres = connection.vendor == "postgresql"
    return is_postgres and bool(connection.connection.info.transaction_status == _POSTGRES_ABORTED)


def reconnecting(model: Any, query: Callable[[], T], again: Callable[[], T] | None = None) -> T:
    """If `query` finds the model's connection broken, run it, or else `again`, on a new one."""
    try:
        return query()
    except (InterfaceError, OperationalError):
        connection = connections[router.db_for_write(model)]
        if connection.in_atomic_block or (connection.connection and connection.is_usable()):
            raise
        connection.close()
        return (again or query)()


@cache
def configured() -> list[str]:
    """Every alias but an empty "default": {}, which a project with routers may have."""
    settings = connections.settings.items()
    return [alias for alias, each in settings if each["ENGINE"] != "django.db.backends.dummy"]
