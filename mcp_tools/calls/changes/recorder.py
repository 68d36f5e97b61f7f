"""Recording what some code writes to the database. It stores nothing, and never fails that code."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Self

from mcp_tools.calls.changes import entries, watching, writes
from mcp_tools.calls.changes.containment import harmless
from mcp_tools.calls.changes.data import Changes, RowChange
from mcp_tools.calls.changes.internals import Statement
from mcp_tools.calls.changes.ledger import Layer, Ledger
from mcp_tools.calls.changes.tables import is_a_cache, table_named, table_of
from mcp_tools.calls.changes.values import Masking

MAX_ROWS = 500
MAX_CHARACTERS = 1_000_000

_VERB = re.compile(r"(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*+(\w*)", re.DOTALL)
_WRITES = {"INSERT", "UPDATE", "DELETE", "REPLACE", "MERGE"}
_UNCOUNTABLE = {"ALTER", "CALL", "CREATE", "DO", "DROP", "TRUNCATE"}
_TARGET = re.compile(
    r"\b(?:INTO|DELETE\s+FROM|TRUNCATE(?:\s+TABLE)?|(?<!FOR )(?<!KEY )UPDATE)\s+[\"`]?(\w+)",
    re.IGNORECASE,
)
_SAVEPOINT = re.compile(r"\s*(?:RELEASE|ROLLBACK TO)?\s*SAVEPOINT\s+(\S+)", re.IGNORECASE)


class Recorder:
    """A context manager, which may be entered again, or inside another.

    With `is_async` it follows sync_to_async() to other threads. `scrub` masks secrets in a text.
    """

    def __init__(
        self, *, is_async: bool = False, scrub: Callable[[str], str] | None = None
    ) -> None:
        self._is_async, self._scrub = is_async, scrub
        self._ledgers: dict[Any, Ledger] = {}
        self._watching: list[watching.Watch] = []

    def __enter__(self) -> Self:
        self._watching.append(watching.Watch(self._watch, is_async=self._is_async))
        return self

    def __exit__(self, *error: object) -> None:
        self._watching.pop().close()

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

    @cached_property
    def _masking(self) -> Masking:
        return Masking(self._scrub)

    def _watch(self, execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
        connection, cursor = context["connection"], context["cursor"]
        text = _text(sql, connection)
        # A task that a tool left running still has its context.
        if text.startswith(("SELECT", "BEGIN")) or not self._watching:
            return execute(sql, params, many, context)
        verb = match[1].upper() if (match := _VERB.match(text)) else ""
        statement = Statement.find(verb, text, params, cursor) if verb in _WRITES else None
        if statement is None:
            result = execute(sql, params, many, context)
            self._note_raw(verb, text, connection, cursor)
            return result
        table = table_of(statement.model)
        if not table.is_recorded:
            return execute(sql, params, many, context)
        write = writes.Write(statement, 0)
        with harmless(f"the rows of {table.label}"):
            write = writes.plan(statement, self._room())
        result, effects = write.perform(execute, sql, params, many, context)
        if write.count:
            layer = self._ledger(connection).current()
            count_instead = partial(layer.count, table.label, write.count)
            with harmless(f"the rows of {table.label}", count_instead):
                for effect in effects:
                    self._note(effect, connection, layer)
        return result

    def _note(self, effect: writes.Effect, connection: Any, layer: Layer) -> None:
        if not effect.table.is_recorded:
            return
        layer.count(effect.table.label, effect.unlisted)
        for entry in entries.entries_of(effect, connection, self._masking):
            if self._room():
                layer.add(entry)
            elif effect.table.link or not entry.is_link:  # Or its row has an entry of its own.
                layer.count(effect.table.label, 1)

    def _note_raw(self, verb: str, text: str, connection: Any, cursor: Any) -> None:
        if match := _SAVEPOINT.match(text):
            ledger = self._ledger(connection)
            if verb == "RELEASE":
                ledger.release(match[1])
            elif verb == "ROLLBACK":
                ledger.roll_back_to(match[1])
            else:
                ledger.savepoint(match[1])
        elif verb in _WRITES or verb in _UNCOUNTABLE or (verb == "WITH" and _TARGET.search(text)):
            name = match[1] if (match := _TARGET.search(text)) else ""
            table = table_named(name)
            is_recorded = table.is_recorded if table else not is_a_cache(name)
            if is_recorded:
                # SQLite counts what a statement returns only once that has been fetched.
                is_counted = verb in _WRITES and not cursor.description and cursor.rowcount >= 0
                count = cursor.rowcount if is_counted else None
                self._ledger(connection).current().count(table.label if table else "", count)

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


def _text(sql: Any, connection: Any) -> str:
    if isinstance(sql, bytes):
        return sql.decode(errors="replace")
    # Composed with psycopg.sql.
    return str(sql.as_string(connection.connection) if hasattr(sql, "as_string") else sql)
