"""Keeping a call's changes with its audit row, and reading them back."""

import json
import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.db import InterfaceError, OperationalError, connections, router, transaction
from django.db.models import Count, Min, Q, Window
from django.db.models.functions import RowNumber

from mcp_tools.changes.data import Changes, RowChange, log_labels, map_values, shown_rows
from mcp_tools.changes.recorder import Recorder
from mcp_tools.changes.values import Masking
from mcp_tools.database import compiled, watcher, write_later, write_without_waiting
from mcp_tools.database.search import among, search_form
from mcp_tools.database.transactions import is_doomed, reconnecting
from mcp_tools.database.watcher import Statement
from mcp_tools.models import ToolCall
from mcp_tools.models.audit import MAX_SEARCH_TEXT, Action, Change
from mcp_tools.secrets.masking import MASK
from mcp_tools.secrets.sealing import BrokenSeal, seal, unseal
from mcp_tools.threads import pool

LOST = "Its changes could not be recorded."
BATCH_CHARACTERS = 500_000
FEW = 50  # So many changes fit in one statement on any database.

logger = logging.getLogger("mcp_tools")

_current: ContextVar["ChangeLog | None"] = ContextVar("change_log", default=None)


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
        self.when_saved: list[Callable[[ToolCall], object]] = []

    @property
    def is_empty(self) -> bool:
        return self._all.is_empty

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._recording, token = True, _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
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
            with _or_marked_as_lost(call):
                store(call, self._all)
        for hook in self.when_saved:
            hook(call)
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


def when_saved(hook: Callable[[ToolCall], object]) -> None:
    """Give `hook` the running call's row, inside its transaction, if its changes are recorded."""
    if log := _current.get():
        log.when_saved.append(hook)


def changes_of(call: Any) -> Changes:
    """Those that are stored for a ToolCall, or that were prefetched for it, ready to be shown."""
    return _changes(call, partial(_as_shown_row, Masking()))


def first_changes(
    calls: Iterable[ToolCall], limit: int, condition: Q | None = None
) -> defaultdict[int, list[RowChange]]:
    """Some rows of each call, by its primary key and ready to be shown. Logs are left out."""
    changes = Change.objects.filter(condition or Q(), call__in=[call.pk for call in calls])
    changes = changes.exclude(action=Action.UNLISTED).exclude(model__in=log_labels())
    numbered = changes.annotate(number=Window(RowNumber(), partition_by="call", order_by="pk"))
    keys = list(numbered.filter(number__lte=limit).values_list("pk", flat=True))
    rows, masking = defaultdict[int, list[RowChange]](list), Masking()
    for change in Change.objects.filter(among("pk", keys)).defer("sealed").order_by("pk"):
        rows[change.call_id].append(_as_shown_row(masking, change))
    return rows


def exact_changes_of(call: Any) -> Changes:
    """With secrets in clear. A row whose exact values were not kept, or are lost, is unlisted."""
    return _changes(call, _as_exact_row)


def count_changes(calls: Iterable[ToolCall]) -> defaultdict[int, Counter[tuple[str, str]]]:
    """Each call's number of rows by action and model, but for those of logs, in one query."""
    changes = Change.objects.filter(call__in=[call.pk for call in calls])
    changes = changes.exclude(model__in=log_labels())
    groups = changes.values_list("call", "action", "model").annotate(Count("pk"), first=Min("pk"))
    counts: defaultdict[int, Counter[tuple[str, str]]] = defaultdict(Counter)
    for call, action, model, count, _ in groups.order_by("first"):
        counts[call][action, model] = count
    return counts


def store(call: ToolCall, recorder: Recorder) -> None:
    """All or nothing, for a call that has been saved."""
    changes, batch, size = recorder.changes(), [], 0
    rows, alias = changes["rows"], router.db_for_write(Change)
    with watcher.only(), transaction.atomic(alias):
        for row, shown in zip(rows, shown_rows(rows, recorder.masking), strict=True):
            batch.append(change := _as_change(call, row, shown))
            size += 1_000 + len(change.sealed) + len(str(change.fields))
            if size > BATCH_CHARACTERS:
                _insert(batch, alias)
                batch, size = [], 0
        rest = (Change(call=call, action=Action.UNLISTED, **each) for each in changes["unlisted"])
        _insert([*batch, *rest], alias)


def _insert(changes: list[Change], alias: str) -> None:
    """Most calls have a few, for which bulk_create() spends most of its time on building SQL."""
    if 0 < len(changes) <= FEW and connections[alias].features.can_return_rows_from_bulk_insert:
        compiled.insert_all(changes, alias)
    else:
        Change.objects.bulk_create(changes)


def _as_change(call: ToolCall, row: RowChange, shown: RowChange) -> Change:
    exact = [row["pk"], row["fields"]]
    # A JSON column may round a float, and reorder an object's keys.
    is_whole = [shown["pk"], shown["fields"]] == exact and not any(
        isinstance(change.get(side), float | dict | list)
        for change in row["fields"]
        for side in ("old", "new")
    )
    # Shortest first, so that a long name does not push out an SKU.
    texts = sorted(shown["keywords"].split("\n"), key=len)
    return Change(
        call=call,
        action=shown["action"],
        database=shown["database"],
        model=shown["model"],
        object_pk=shown["pk"],
        name=shown["name"],
        keywords=shown["keywords"],
        search_text=search_form("\n".join(texts))[:MAX_SEARCH_TEXT],
        fields=shown["fields"],
        is_exact=True,
        sealed="" if is_whole else seal(json.dumps(exact, ensure_ascii=False)),
    )


def _as_row(change: Change) -> RowChange:
    return RowChange(
        database=change.database,
        model=change.model,
        pk=change.object_pk,
        name=change.name,
        keywords=change.keywords,
        action=change.action,
        fields=change.fields,
    )


def _as_shown_row(masking: Masking, change: Change) -> RowChange:
    def masked(field: Any, value: Any) -> Any:  # It may have been declared secret since.
        return MASK if masking.hides(field, value) else value

    return map_values(_as_row(change), masked)


def _as_exact_row(change: Change) -> RowChange | None:
    row = _as_row(change)
    if change.sealed:
        try:
            row["pk"], row["fields"] = json.loads(unseal(change.sealed))
        except BrokenSeal:
            return None
    return row if change.is_exact else None


def _changes(call: Any, read: Callable[[Change], RowChange | None]) -> Changes:
    changes = Changes(rows=[], unlisted=[], complete=False)
    for each in sorted(call.changes.all(), key=lambda change: change.pk):
        if each.action == Action.UNLISTED:
            changes["unlisted"].append({"model": each.model, "count": each.count})
        elif row := read(each):
            changes["rows"].append(row)
        else:
            changes["unlisted"].append({"model": each.model, "count": 1})
    changes["complete"] = not (changes["unlisted"] or call.detail.startswith(LOST))
    return changes


def _store_when_free(call: ToolCall, recorder: Recorder) -> None:
    def store_again() -> None:
        if call.changes.exists():  # They may be these, or an earlier round's.
            _mark_as_lost(call)
        else:
            store(call, recorder)

    def write() -> None:
        with _or_marked_as_lost(call):
            try:
                store(call, recorder)
            except (InterfaceError, OperationalError):  # Its connection may have broken.
                reconnecting(ToolCall, store_again)

    if call.pk is None:  # The call's own row is waiting, or was lost.
        write_later(call, write)
    else:
        write_without_waiting(call, write)


@contextmanager
def _or_marked_as_lost(call: ToolCall) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        connection = connections[router.db_for_write(Change)]
        if connection.in_atomic_block and is_doomed(connection):  # The tool's writes are gone too.
            raise
        # With no message or traceback, which might hold a row's values.
        logger.warning("Could not store the changes of %s: %s.", call, type(error).__name__)
        _mark_as_lost(call)


def _mark_as_lost(call: ToolCall) -> None:
    """Or its page would say that it changed nothing."""
    call.detail = f"{LOST} {call.detail}".strip()
    with watcher.only():
        ToolCall.objects.filter(pk=call.pk).update(detail=call.detail)
