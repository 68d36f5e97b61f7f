"""The private names of Django's compilers and connections that watching a statement relies on."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from django.db import connections, transaction
from django.db.models.sql import compiler

COMPILERS: dict[str, type[Any]] = {
    "INSERT": compiler.SQLInsertCompiler,
    "UPDATE": compiler.SQLUpdateCompiler,
    "DELETE": compiler.SQLDeleteCompiler,
    "SELECT": compiler.SQLCompiler,
}
_EXECUTORS = {"execute_sql", "execute_returning_sql"}
_adopted: WeakSet[transaction.Atomic] = WeakSet()


def running_compiler(verb: str, sql: str) -> Any:
    """An execute wrapper is given only text. The compiler that wrote it is a few frames up."""
    if verb not in COMPILERS:
        return None
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name not in _EXECUTORS:
        frame = frame.f_back
    source: Any = frame and frame.f_locals.get("self")
    if not isinstance(source, COMPILERS[verb]):
        return None
    if verb == "SELECT":
        return source
    # A field may run raw SQL of its own while a statement is being compiled.
    table = source.connection.ops.quote_name(source.query.model._meta.db_table)
    return source if table in sql[: len(table) + 30] else None


def first_on_commit(connection: Any, hook: Callable[[], None]) -> None:
    """As on_commit(), but neither a savepoint nor the failure of another hook can drop it."""
    connection.run_on_commit.insert(0, (set(), hook, False))


class CommitHook:
    """A hook that is first_on_commit(), and can tell whether a rollback has dropped it."""

    def __init__(self, connection: Any, hook: Callable[[], None]) -> None:
        first_on_commit(connection, hook)
        self._connection, self._hook, self._hooks = connection, hook, connection.run_on_commit

    @property
    def is_waiting(self) -> bool:
        # Django makes a new list whenever it drops any. To search it for every write would make
        # the time of a batch grow with the square of its size.
        hooks = self._connection.run_on_commit
        if hooks is not self._hooks and any(each[1] == self._hook for each in hooks):
            self._hooks = hooks
        return hooks is self._hooks


def depth_of(connection: Any) -> int:
    """How many atomic blocks are open."""
    return len(connection.atomic_blocks)


def adopt_transactions() -> None:
    """Take the transactions that this thread has open for the database itself, until they end.

    Their owner will discard them. So no write may go round them, and none may await their commit.
    """
    for connection in connections.all(initialized_only=True):
        _adopted.update(connection.atomic_blocks[:1])


def is_adopted(using: str) -> bool:
    blocks = connections[using].atomic_blocks
    return bool(blocks) and blocks[0] in _adopted


def slip_under(connection: Any, depth: int) -> transaction.Atomic:
    """Open an atomic block beneath those above `depth`, which have neither writes nor savepoints.

    They then end as inner blocks do, and commit nothing. The caller must exit the new one.
    """
    block: transaction.Atomic = transaction.atomic(connection.alias)
    savepoint = connection.savepoint()
    connection.atomic_blocks.insert(depth, block)
    # The outermost block has no savepoint. If that is the new one, this is for the block above.
    connection.savepoint_ids.insert(max(depth - 1, 0), savepoint)
    if depth == 0:
        for savepoints, *_ in connection.run_on_commit:
            savepoints.add(savepoint)
    return block


@contextmanager
def kept_open(connection: Any) -> Iterator[None]:
    """Channels' database_sync_to_async() would close it for being in a transaction."""
    vars(connection)["close_if_unusable_or_obsolete"] = lambda: None
    try:
        yield
    finally:
        vars(connection).pop("close_if_unusable_or_obsolete", None)
