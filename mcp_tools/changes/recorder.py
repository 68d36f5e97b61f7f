"""Recording what some code writes to the database. It stores nothing, and never fails that code."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from mcp_tools.changes import entries, writes
from mcp_tools.changes.containment import harmless
from mcp_tools.changes.data import Changes, RowChange
from mcp_tools.changes.ledger import Layer, Ledger
from mcp_tools.changes.statements import Statement
from mcp_tools.changes.tables import table_of
from mcp_tools.changes.values import Masking
from mcp_tools.database import watcher

MAX_ROWS = 500
MAX_CHARACTERS = 1_000_000


class Recorder:
    """A context manager, which may be entered again, or inside another.

    With `is_async` it follows sync_to_async() to other threads. `scrub` masks secrets in a text.
    """

    def __init__(
        self,
        *,
        is_async: bool = False,
        scrub: Callable[[str], str] | None = None,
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
            rows += entries.as_data(layer.entries.values(), alias)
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
        connection, table = seen.connection, table_of(seen.model)
        statement = Statement(seen.compiler, seen.verb, seen.sql, seen.params, seen.cursor)
        write = writes.Write(statement, 0)
        with harmless(f"the rows of {table.label}"):
            write = writes.plan(statement, self._room())
        result, effects = write.perform(run)
        if write.count:
            layer = self._ledger(connection).current()
            count_instead = partial(layer.count, table.label, write.count)
            with harmless(f"the rows of {table.label}", count_instead):
                for effect in effects:
                    self._note(effect, connection, layer)
        return result

    def _note(self, effect: writes.Effect, connection: Any, layer: Layer) -> None:
        if not self._records(effect.table.model):
            return
        layer.count(effect.table.label, effect.unlisted)
        for entry in entries.entries_of(effect, connection, self.masking):
            if self._room():
                layer.add(entry)
            elif effect.table.link or not entry.is_link:  # Or its row has an entry of its own.
                layer.count(effect.table.label, 1)

    def _note_raw(self, statement: watcher.Statement) -> None:
        ledger, model, cursor = (
            self._ledger(statement.connection),
            statement.model,
            statement.cursor,
        )
        if name := statement.savepoint:
            steps = {"RELEASE": ledger.release, "ROLLBACK": ledger.roll_back_to}
            steps.get(statement.verb, ledger.savepoint)(name)
        elif self._records(model) if model else not statement.is_for_a_cache:
            # SQLite counts what a statement returns only once that has been fetched.
            has_count = statement.verb in watcher.ROW_VERBS and not cursor.description
            count = cursor.rowcount if has_count and cursor.rowcount >= 0 else None
            ledger.current().count(model._meta.label if model else "", count)

    def _ledger(self, connection: Any) -> Ledger:
        if connection not in self._ledgers:
            self._ledgers[connection] = Ledger(connection)
        return self._ledgers[connection]

    def _layers(self) -> list[Layer]:
        layers = []
        for ledger in list(self._ledgers.values()):  # A copy, as another thread may add one.
            layers += ledger.layers()
        return layers

    def _room(self) -> int:
        """For how many more rows."""
        rows = characters = 0
        for layer in self._layers():
            rows += len(layer.entries)
            characters += layer.size
        return max(0, MAX_ROWS - rows) if characters < MAX_CHARACTERS else 0
