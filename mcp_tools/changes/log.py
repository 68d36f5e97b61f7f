"""Keeping a call's changes with its audit row, and reading them back."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from django.db.models import Count, Min

from mcp_tools.changes import storing
from mcp_tools.changes.containment import harmless
from mcp_tools.changes.data import Changes, RowChange, Unlisted, summary
from mcp_tools.changes.recorder import Recorder
from mcp_tools.database.watcher import Statement
from mcp_tools.models import ToolCall, retries, sqlite
from mcp_tools.models.changes import Action, Change
from mcp_tools.threads import pool


class ChangeLog:
    """The changes of one run of a tool. Each round of a call that asks adds its own.

    `scrub` takes the call's secret arguments out of a text.
    """

    def __init__(self, scrub: Callable[[str], str]) -> None:
        self._new_recorder = partial(Recorder, scrub=scrub)
        self._all = self._since_saving = self._new_recorder()
        self._saved: ToolCall | None = None
        self._recording = False
        self._abandoned: ToolCall | None = None
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return self._all.is_empty

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._recording = True
        try:
            yield
        finally:
            with self._lock:
                self._recording, call = False, self._abandoned
            if call and not self._all.is_empty:  # This may be the event loop.
                pool.shared().submit(_store_when_free, call, self._all)

    def listen(self, statement: Statement, run: Callable[[], Any]) -> Any:
        if not self._recording:  # A task that a tool left running still has its context.
            return run()
        if self._saved:
            run = partial(self._since_saving.listen, statement, run)
        return self._all.listen(statement, run)

    def save_in_transaction(self, call: ToolCall) -> None:
        """What the tool's on_commit() hooks write is left for finish()."""
        if not self._all.is_empty:
            with harmless(f"the changes of {call}", partial(storing.mark_as_lost, call)):
                storing.store(call, self._all.changes())
        self._saved, self._since_saving = call, self._new_recorder()

    def finish(self, call: ToolCall) -> None:
        """Store whatever else stands, even if the tool failed. It never raises."""
        with self._lock:
            if self._recording:  # It was given up on, and what stands is known only when it ends.
                self._abandoned = call
                return
        # After a failed commit, the call has another row than the one that was saved.
        recorder = self._since_saving if call is self._saved else self._all
        if not recorder.is_empty:
            _store_when_free(call, recorder)


def changes_of(call: Any) -> Changes:
    """Those that are stored for a ToolCall, or that were prefetched for it."""
    rows: list[RowChange] = []
    unlisted: list[Unlisted] = []
    for each in sorted(call.changes.all(), key=lambda change: change.pk):
        if each.action == Action.UNLISTED:
            unlisted.append({"model": each.model, "count": each.count})
            continue
        rows.append(
            RowChange(
                database=each.database,
                model=each.model,
                pk=each.object_pk,
                name=each.name,
                keywords=each.keywords,
                action=each.action,
                fields=each.fields,
            )
        )
    is_complete = not (unlisted or call.detail.startswith(storing.LOST))
    return {"rows": rows, "unlisted": unlisted, "complete": is_complete}


def summaries(calls: Iterable[ToolCall]) -> dict[int, str]:
    """By the call's primary key, in one query."""
    changes = Change.objects.filter(call__in=[call.pk for call in calls])
    groups = changes.values_list("call", "action", "model").annotate(Count("pk"), first=Min("pk"))
    counts: defaultdict[int, Counter[tuple[str, str]]] = defaultdict(Counter)
    for call, action, model, count, _ in groups.order_by("first"):
        counts[call][action, model] = count
    return {call: summary(each) for call, each in counts.items()}


def _store_when_free(call: ToolCall, recorder: Recorder) -> None:
    def store() -> None:
        storing.store(call, recorder.changes())

    def store_again() -> None:
        if call.changes.exists():  # They may be these, or some of them, or an earlier round's.
            storing.mark_as_lost(call)
        else:
            store()

    def write() -> None:
        with harmless(f"the changes of {call}", partial(storing.mark_as_lost, call)):
            retries.reconnecting(store, store_again)

    if call.pk is None:  # The call's own row is waiting, or was lost.
        sqlite.write_later(call, write)
    else:
        sqlite.write_without_waiting(call, write)
