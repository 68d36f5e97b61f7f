"""The unit of work: a call's transaction, recorded changes, held effects and audit row.

It ends by committing or by discarding, and says only what is true of how it ended.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar

from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections, router

from mcp_tools.calls import failures
from mcp_tools.calls.audit import Record
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.effects import Effects
from mcp_tools.calls.state import CallState
from mcp_tools.changes.read_only import ADVICE, Guard
from mcp_tools.database import watcher
from mcp_tools.database.transactions import Transaction, check_intact, configured
from mcp_tools.models import SpentState, ToolCall
from mcp_tools.models.audit import Outcome
from mcp_tools.protocol import JSON

T = TypeVar("T")

NO_EFFECT = "It changed nothing."
UNFINISHED = "Its changes were saved, but its mail or its change to a file then failed."
_CHECK = "so check before calling it again."


class Unit:
    """As a context manager, it discards on the way out unless it has been committed."""

    _has_effects = True

    def __init__(
        self,
        state: CallState,
        name: str,
        databases: Sequence[str] = (),
        record: Record | None = None,
        *,
        is_read: bool = False,
        is_async: bool = False,
    ) -> None:
        """For async code the transaction begins at the first write, and otherwise now."""
        self._state, self._name, self._record, self._is_async = state, name, record, is_async
        self._log = record.changes if record else None
        self._is_lazy = is_async and bool(databases)
        self._has_ended = False
        # A read may have told a cache of a file that it made, such as a thumbnail.
        self._covers_all = not is_read and {*databases} >= {*configured()}
        self.effects, self.began = Effects(), time.time()
        self.transaction = Transaction(databases, lambda: state.cancelled)
        try:
            self.transaction.begin(*(() if is_async else databases))
        except BaseException:
            self.transaction.roll_back()
            raise
        self._guard = Guard(lambda: state.cancelled, is_async=is_async) if is_read else None
        if is_read:
            self.effects.hold()

    @classmethod
    def within(cls, state: CallState, entry: Entry) -> Self:
        """For one call of a batch, whose own unit has the transaction and a write's effects.

        Async code gets a savepoint, which is what notices a write from another thread.
        """
        is_read, is_async = entry.read_only, entry.tool.handler.is_async
        aliases = configured() if is_async and not is_read else ()
        unit = cls(state, entry.tool.name, aliases, is_read=is_read, is_async=is_async)
        unit._has_effects = is_read
        return unit

    def __enter__(self) -> Self:
        self._entered = ExitStack()
        self._entered.enter_context(self.watching())
        self._entered.callback(self.discard)
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.close()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For async code, whose work comes in stretches. It must end the unit itself."""
        with ExitStack() as stack:
            if self._has_effects:
                stack.enter_context(self.effects.collecting())
            if self._log:
                stack.enter_context(self._log.recording())
            if self._log or self._is_lazy:
                stack.enter_context(watcher.listening(self._listen, is_async=self._is_async))
            if self._guard:
                stack.enter_context(self._guard.watching())
            yield

    @property
    def has_begun(self) -> bool:
        """Whether it has a transaction open, which ties it to that thread."""
        return any(each.has_begun for each in self._transactions)

    async def end_async(self, end: Callable[[], T], *, succeeded: bool, blocks: bool = False) -> T:
        """Run `end`, which commits or discards, on the thread that has the transaction."""
        for each in self._transactions:
            each.close(will_commit=succeeded and not self._guard)
        effects = self.effects
        held = effects.mail or effects.if_kept or effects.files or effects.new_files
        blocks = blocks or self.has_begun or bool(held or effects.afterwards)
        return await sync_to_async(end)() if blocks else end()

    def end_reading(self) -> str:
        """Roll back what a read wrote, and give any notice of that. Raises ToolError."""
        if (guard := self._guard) is None:
            return ""
        guard.end()
        if notice := guard.verdict():
            with watcher.only():
                self.effects.drop()
            if self._record:
                self._record.note = f"{notice} {ADVICE}"
        return notice

    def commit(
        self, result: JSON, outcome: Outcome = Outcome.OK, also: Callable[[], object] | None = None
    ) -> str:
        """`also` writes what must commit with the rest. This gives any notice for the caller.

        Raises CommitFailed if an error at the commit leaves some writes in place, or in doubt.
        """
        if self.transaction.has_begun:
            check_intact()
        self._state.settle()
        if also:
            also()
        if self._record and self._record.is_stored and self.transaction.has_begun:
            self.transaction.begin(router.db_for_write(ToolCall))
            self._record.save_in_transaction(result, outcome)
        try:
            self.transaction.commit()
        except Exception as error:
            self._explain(error)
        self._has_ended = True
        if self.effects.has_ended:
            return ""
        with watcher.only():
            return "" if self.effects.release() else UNFINISHED

    def discard(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        try:
            if self._guard:
                self._guard.end(has_failed=True)
            self.transaction.roll_back()
        finally:
            may_have_kept = self.transaction.is_committing or not self._covers_all
            with watcher.only():
                self.effects.drop(with_new_files=not may_have_kept)

    @property
    def _transactions(self) -> list[Transaction]:
        return [self.transaction, self._guard.transaction] if self._guard else [self.transaction]

    def _listen(self, statement: watcher.Statement, run: Callable[[], Any]) -> Any:
        if self._is_lazy and (statement.is_write or statement.savepoint):
            self.transaction.include(statement)
        return self._log.listen(statement, run) if self._log else run()

    def _explain(self, error: Exception) -> None:
        own, committed = self.transaction.own, self.transaction.committed
        if own and len(committed) == len(own):
            # An on_commit() hook failed. The write stands, and an error would invite a second.
            failures.crash(error, self._name)
        elif own and self.transaction.is_committing and failures.is_outage(error):
            raise failures.CommitFailed(f"Its changes may have been saved, {_CHECK}") from error
        elif committed:
            effect = f"Any changes to {_named(committed)} were saved, and no others, {_CHECK}"
            raise failures.CommitFailed(effect) from error
        else:
            raise error


def databases(with_audit: bool, *, every: bool = False) -> list[str]:
    """Those that a tool's transaction covers, in the order in which they commit."""
    aliases = list(configured())
    if DEFAULT_DB_ALIAS in aliases:
        aliases = [
            each for each in aliases if every or connections.settings[each]["ATOMIC_REQUESTS"]
        ]
        aliases.append(DEFAULT_DB_ALIAS)
    aliases.append(router.db_for_write(SpentState))
    if with_audit:  # Last, so that no row claims a write that failed.
        aliases.append(router.db_for_write(ToolCall))
    return [alias for index, alias in enumerate(aliases) if alias not in aliases[index + 1 :]]


def effect_of_rollback(aliases: Sequence[str]) -> str:
    if not aliases:
        return f"It may have made changes, {_CHECK}"
    if others := [alias for alias in configured() if alias not in aliases]:
        return f"It may have made changes to {_named(others)}, though to no other, {_CHECK}"
    return NO_EFFECT


def _named(aliases: list[str]) -> str:
    return f"the database {' or '.join(map(repr, aliases))}"
