"""Recording what some code writes to the database. It stores nothing.

Rows that cannot be listed are counted. The code fails only if one of recording's own queries has
ended its transaction: to guard against that would cost PostgreSQL a subtransaction for each write.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from django.db import Error

from mcp_tools.changes import writes
from mcp_tools.changes.data import Changes, RowChange
from mcp_tools.changes.rows import Entry, as_data, differences, entries_of
from mcp_tools.changes.statements import Statement, fetch
from mcp_tools.changes.tables import Key, Table, table_of
from mcp_tools.changes.values import Masking, Scrub
from mcp_tools.database import Locked, around_one_write, has_one_writer, has_rolled_back, watcher
from mcp_tools.database.internals import CommitHook, is_adopted

MAX_ROWS = 10_000
MAX_CHARACTERS = 30_000_000
MAX_ROW_CHARACTERS = 2_000_000  # Sealed, that still fits in one of MariaDB's 16 MB packets.

_MYSQL_LOCK_TIMEOUT, _MYSQL_DEADLOCK = 1205, 1213

logger = logging.getLogger("mcp_tools")


class Recorder:
    """A context manager, which may be entered again, or inside another.

    With `is_async` it follows sync_to_async() to other threads. `scrub` masks secrets in a text.
    """

    def __init__(
        self,
        *,
        is_async: bool = False,
        scrub: Scrub | None = None,
        records: Callable[[Any], bool] = lambda model: table_of(model).is_recorded,
    ) -> None:
        self._is_async, self._records = is_async, records
        self.masking = Masking(scrub)  # It learns the secrets in each row that is written.
        self._ledgers: dict[Any, Ledger] = {}
        self._entered: list[ExitStack] = []

    def __enter__(self) -> Self:
        self._entered.append(stack := ExitStack())
        stack.enter_context(watcher.listening(self._listen_if_entered, is_async=self._is_async))
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().close()

    @property
    def is_empty(self) -> bool:
        return not any(layer.entries or layer.unlisted for layer in self._layers())

    def changes(self) -> Changes:
        """All that has not been rolled back so far. For a rehearsal, ask before rolling back."""
        databases: defaultdict[str, Layer] = defaultdict(Layer)
        for ledger in list(self._ledgers.values()):
            databases[ledger.connection.alias].absorb(*ledger.layers())
        rows: list[RowChange] = []
        rest = Layer()
        for alias, layer in databases.items():
            rows += as_data(layer.entries.values(), alias)
            for label, count in layer.unlisted.items():
                rest.count(label, count)
        return {
            "rows": rows,
            "unlisted": [{"model": label, "count": n} for label, n in rest.unlisted.items()],
            "complete": not rest.unlisted,
        }

    def _listen_if_entered(self, statement: watcher.Statement, run: Callable[[], Any]) -> Any:
        """A task that the code left running still has its context."""
        return self.listen(statement, run) if self._entered else run()

    def listen(self, seen: watcher.Statement, run: Callable[[], Any]) -> Any:
        """For another listener to pass statements on to, in place of entering this."""
        if not (seen.is_write or seen.savepoint):
            return run()
        if seen.compiler is None:
            result = run()
            self._note_raw(seen)
            return result
        if not self._records(seen.model):
            return run()
        statement, connection = Statement(seen), seen.connection
        ledger, table, listed = self._ledger(connection), table_of(seen.model), 0
        with ExitStack() as stack:
            write = None
            if planned := writes.plan(statement, self._room(), ledger.is_held):
                if connection.get_autocommit():  # Its locks must last until the rows are read.
                    stack.enter_context(around_one_write(connection))
                    if has_one_writer(connection):  # The next query to begin takes its lock.
                        fetch(connection, "SELECT 1", [])
                stack.callback(planned.close)
                with _or_counted(table, connection):
                    planned.prepare()
                    write = planned
            result = statement.run(run)
            if statement.count:
                layer = ledger.current()
                with _or_counted(table, connection):
                    for effect in write.effects() if write else ():
                        listed += self._note(effect, connection, layer)
                        if not (self._room().rows or table.database_cascades):
                            break
                layer.count(table.label, max(0, statement.count - listed))
                if listed < statement.count and statement.verb == "DELETE":
                    for each in table.database_cascades:
                        layer.count(each.model._meta.label, None)
        return result

    def _note(self, effect: writes.Effect, connection: Any, layer: "Layer") -> int:
        """It gives how many of the statement's own rows that accounts for."""
        table = effect.table
        if not self._records(table.model):
            return 0
        if effect.has_more:
            layer.count(table.label, None)
        before, after = differences(effect)
        layer.written.update((table, key) for key in before | after)
        for entry in entries_of(table, before, after, connection, self.masking):
            if self._room().rows and entry.size <= MAX_ROW_CHARACTERS:
                layer.add(entry)
            elif table.link or not entry.is_link:  # Or its row has an entry of its own.
                layer.count(table.label, 1)
        return 0 if effect.is_cascade else len(effect.before | effect.after)

    def _note_raw(self, statement: watcher.Statement) -> None:
        ledger, model = self._ledger(statement.connection), statement.model
        if name := statement.savepoint:
            steps = {"RELEASE": ledger.release, "ROLLBACK": ledger.roll_back_to}
            steps.get(statement.verb, ledger.savepoint)(name)
        elif self._records(model) if model else not statement.is_for_a_cache:
            # SQLite counts what a statement returns only once that has been fetched.
            cursor = statement.cursor
            has_count = statement.verb in watcher.ROW_VERBS and not cursor.description
            count = cursor.rowcount if has_count and cursor.rowcount >= 0 else None
            ledger.current().count(model._meta.label if model else "", count)

    def _ledger(self, connection: Any) -> "Ledger":
        if connection not in self._ledgers:
            self._ledgers[connection] = Ledger(connection)
        return self._ledgers[connection]

    def _layers(self) -> "list[Layer]":
        layers = []
        for ledger in list(self._ledgers.values()):  # A copy, as another thread may add one.
            layers += ledger.layers()
        return layers

    def _room(self) -> writes.Room:
        rows, characters = MAX_ROWS, MAX_CHARACTERS
        for layer in self._layers():
            rows -= len(layer.entries)
            characters -= layer.size
        return writes.Room(max(0, rows) if characters > 0 else 0, characters)


@dataclass
class Layer:
    """Writes that stand or fall together. A row that is written again takes no more room."""

    savepoint: str = ""
    entries: dict[tuple[Table, Key], Entry] = field(default_factory=dict)
    unlisted: dict[str, int | None] = field(default_factory=dict)
    written: set[tuple[Table, Key]] = field(default_factory=set)  # Rows, those of links too.
    size: int = 0

    def add(self, entry: Entry) -> None:
        if earlier := self.entries.get((entry.table, entry.key)):
            self.size -= earlier.size
            self.count(entry.table.label, 0 if earlier.leads_to(entry) else 1)
            entry = earlier.then(entry)
        self.entries[entry.table, entry.key] = entry
        self.size += entry.size

    def count(self, label: str, rows: int | None) -> None:
        if rows != 0:
            earlier = self.unlisted.get(label, 0)
            self.unlisted[label] = None if rows is None or earlier is None else earlier + rows

    def absorb(self, *later: "Layer") -> None:
        for layer in later:
            self.written |= layer.written
            for entry in layer.entries.values():
                self.add(entry)
            for label, rows in layer.unlisted.items():
                self.count(label, rows)


class Ledger:
    """What has been written on one connection, less what has been rolled back."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._committed = Layer()
        self._open: list[Layer] = []  # The transaction's since its first write, then savepoints'.
        self._hook: CommitHook | None = None

    def layers(self) -> list[Layer]:
        """Those that stand so far, oldest first. Any thread may ask."""
        return [self._committed] if self._has_rolled_back() else [self._committed, *self._open]

    def current(self) -> Layer:
        """Where a write that has just been made belongs."""
        self._notice_rollback()
        if not self._open and self.connection.in_atomic_block:
            self._open = [Layer()]
            if not is_adopted(self.connection.alias):  # Whose hooks are its owner's to inspect.
                self._hook = CommitHook(self.connection, self._commit)
        return self._open[-1] if self._open else self._committed

    def is_held(self, table: Table, key: Key) -> bool:
        """Whether the open transaction has written this row, which nobody else then can."""
        return any((table, key) in layer.written for layer in self.layers()[1:])

    def savepoint(self, name: str) -> None:
        self._notice_rollback()
        if self._open:
            self._open.append(Layer(name))

    def release(self, name: str) -> None:
        if index := self._index(name):
            self._open[index - 1].absorb(*self._open[index:])
            del self._open[index:]

    def roll_back_to(self, name: str) -> None:
        if self._open:
            index = self._index(name)
            self._open[index:] = [Layer(name if index else "")]

    def _index(self, savepoint: str) -> int:
        """0 if it is older than the transaction's first write."""
        for index in reversed(range(len(self._open))):
            if self._open[index].savepoint == savepoint:
                return index
        return 0

    def _has_rolled_back(self) -> bool:
        # Django has no signal for that, but it forgets the hooks that awaited the commit.
        return (hook := self._hook) is not None and not hook.is_waiting

    def _notice_rollback(self) -> None:
        if self._has_rolled_back():
            self._open, self._hook = [], None

    def _commit(self) -> None:
        self._committed.absorb(*self._open)
        self._open, self._hook = [], None


@contextmanager
def _or_counted(table: Table, connection: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) and _is_the_writes_too(error, connection):
            table.readable_in.clear()  # It may have lost a column.
            raise
        # With no message or traceback, which might hold a row's values.
        logger.warning("Could not record the rows of %s: %s.", table.label, type(error).__name__)


def _is_the_writes_too(error: Error, connection: Any) -> bool:
    """The transaction cannot go on, or it has waited in vain for the write's own lock."""
    if connection.vendor == "mysql":
        return error.args[:1] in ((_MYSQL_LOCK_TIMEOUT,), (_MYSQL_DEADLOCK,))
    if has_one_writer(connection):
        return isinstance(error, Locked) or has_rolled_back(connection)
    return True
