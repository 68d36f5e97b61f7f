"""What has been written on one connection, less what has been rolled back."""

from dataclasses import dataclass, field
from typing import Any

from mcp_tools.changes.entries import Entry
from mcp_tools.changes.tables import Key, Table
from mcp_tools.database.internals import awaits_commit, first_on_commit
from mcp_tools.models.base import is_in_a_test


@dataclass
class Layer:
    """Writes that stand or fall together. A row that is written again takes no more room."""

    savepoint: str = ""
    entries: dict[tuple[Table, Key], Entry] = field(default_factory=dict)
    unlisted: dict[str, int | None] = field(default_factory=dict)
    size: int = 0

    def add(self, entry: Entry) -> None:
        if earlier := self.entries.get((entry.table, entry.key)):
            self.size -= earlier.size
            entry = earlier.then(entry)
        self.entries[entry.table, entry.key] = entry
        self.size += entry.size

    def count(self, label: str, rows: int | None) -> None:
        if rows != 0:
            earlier = self.unlisted.get(label, 0)
            self.unlisted[label] = None if rows is None or earlier is None else earlier + rows

    def absorb(self, *later: "Layer") -> None:
        for layer in later:
            for entry in layer.entries.values():
                self.add(entry)
            for label, rows in layer.unlisted.items():
                self.count(label, rows)


class Ledger:
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._committed = Layer()
        self._open: list[Layer] = []  # The transaction's since its first write, then savepoints'.
        self._is_hooked = False

    def layers(self) -> list[Layer]:
        """Those that stand so far, oldest first. Any thread may ask."""
        return [self._committed] if self._has_rolled_back() else [self._committed, *self._open]

    def current(self) -> Layer:
        """Where a write that has just been made belongs."""
        self._notice_rollback()
        if not self._open and self.connection.in_atomic_block:
            self._open = [Layer()]
            if not is_in_a_test(self.connection.alias):  # Whose hooks are the test's to inspect.
                first_on_commit(self.connection, self._commit)
                self._is_hooked = True
        return self._open[-1] if self._open else self._committed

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
        return self._is_hooked and not awaits_commit(self.connection, self._commit)

    def _notice_rollback(self) -> None:
        if self._has_rolled_back():
            self._open, self._is_hooked = [], False

    def _commit(self) -> None:
        self._committed.absorb(*self._open)
        self._open, self._is_hooked = [], False
