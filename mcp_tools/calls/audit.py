"""What operators get to know of each tool call: a row, a log record and two signals."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from django.db import connections, router
from django.utils import timezone
from django.utils.functional import SimpleLazyObject, cached_property
from pydantic_core import to_json

from mcp_tools.calls import limits, rounds, shared
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.state import CallState
from mcp_tools.changes.log import ChangeLog
from mcp_tools.conf import get_settings
from mcp_tools.database import compiled, watcher, write_without_waiting
from mcp_tools.database.internals import is_adopted
from mcp_tools.database.transactions import reconnecting
from mcp_tools.models import ToolCall
from mcp_tools.models.audit import OPEN, Outcome
from mcp_tools.protocol import JSON
from mcp_tools.secrets.arguments import Redaction, SecretMap
from mcp_tools.secrets.masking import mask_text
from mcp_tools.signals import tool_called, tool_finished
from mcp_tools.text import bounded, storable
from mcp_tools.threads import pool

REFUSALS_PER_MINUTE = 60

_LOGGED = [
    "registry",
    "tool",
    "username",
    "token_name",
    "client",
    "revision",
    "outcome",
    "reference",
    "duration_ms",
    "result_size",
]

logger = logging.getLogger("mcp_tools.calls")


class Record:
    """One round of a call. There is no entry if no tool has that name."""

    is_rehearsal = False  # If true, always log the outcome as REHEARSED.
    approver = ""  # The name of whoever approved the call.
    note = ""  # The detail of a call that succeeds.
    can_lapse = True  # Whether a question that it asks ends the call after ASK_TIMEOUT.
    row: ToolCall | None = None  # This round's, once it has ended. If saved, its key is the call's.
    _has_tried_to_share = False
    _question: "threading.Lock | None" = None  # Whoever takes it ends the call left asking.

    def __init__(self, state: CallState, name: str, entry: Entry | None, arguments: JSON) -> None:
        self._answers, self._caller = state.answers, state.caller
        self._release_thread = state.release_thread
        self._name, self._entry, self._arguments = name, entry, arguments
        self._tool = entry.tool if entry else None
        self._started = time.monotonic()
        self._ending = threading.Lock()  # Never released: whoever takes it writes the one row.
        self.is_stored = entry.is_audited if entry else get_settings().AUDIT != "off"
        self.is_admitted = False  # Whether it got past the gate and the limits.
        self._is_nested = self._is_adopted = self._can_share = False
        if self.is_stored:
            self._database = router.db_for_write(ToolCall)
            connection = connections[self._database]
            self._is_nested = connection.in_atomic_block
            self._is_adopted = self._is_nested and is_adopted(self._database)
            self._can_share = shared.can_insert(self._caller.request, connection)
        is_recorded = entry and entry.records_changes
        self.changes = ChangeLog(self._redaction.scrub) if is_recorded else None

    def announce(self) -> None:
        tool_called.send_robust(
            self._tool,
            call_id=self._answers.id,
            context=self._caller.context(),
            arguments=self.masked_arguments,
        )

    def save_in_transaction(self, result: JSON, outcome: Outcome = Outcome.OK) -> None:
        """Write the row beside the round's own writes, so that both commit or neither."""
        row = self._row(outcome, result)
        with watcher.only():
            if attempt := self._attempt(row):
                rounds.add(attempt)
            else:
                compiled.insert(row)
            if self.changes:
                self.changes.save_in_transaction(row)
        self.row = row

    async def save_with_others(self, result: JSON) -> None:
        """Where that is all there is left to do, it spares an async call a second thread."""
        is_all = not (self.row or self._answers.is_continued or self._has_more_than_a_row)
        if self._can_share and is_all:
            self._release_thread()
            self._has_tried_to_share = True
            make_row = partial(self._row, Outcome.OK, result)
            self.row = await shared.insert_async(make_row, self._database)

    @property
    def blocks(self) -> bool:
        """Whether finish() needs a thread."""
        return (self.is_stored and self.row is None) or self._has_more_than_a_row

    @property
    def _has_more_than_a_row(self) -> bool:
        has_changes = self.changes is not None and not self.changes.is_empty
        return has_changes or _is_reported()

    def finish(
        self, outcome: Outcome, result: JSON | None = None, detail: str = "", reference: str = ""
    ) -> None:
        if not (self.is_stored or _is_reported()):
            return
        if not self._ending.acquire(blocking=False):
            return
        if outcome == Outcome.ERROR and not reference:
            detail = detail or text_of(result)
            if self._answers.was_declined:  # To say so with an error is no failure of the tool.
                outcome = Outcome.CANCELLED
        if self.is_rehearsal:
            outcome = Outcome.REHEARSED
        if self.row is None or not (
            self.row.outcome == outcome or self._was_committed(self.row, detail, reference)
        ):
            self.row = self._row(outcome, result, detail, reference)
            if self.is_stored and (self.is_admitted or self._has_room_for_refusal(self.row)):
                self._store(self.row)
        if self.changes:
            self.changes.finish(self.row)
        if outcome == Outcome.ASKED:
            self._question = threading.Lock()
        self._report(self.row)

    def _was_committed(self, row: ToolCall, detail: str, reference: str) -> bool:
        """The commit gave an error. If only its answer was lost, the call has its row already."""
        detail = f"It was committed, but the client was told of an error. {detail}"
        return shared.amend_if_stored(row, storable(self._redaction.scrub(detail)), reference)

    @property
    def is_asking(self) -> bool:
        return self._question is not None and not self._question.locked()

    def end_question(self, detail: str) -> None:
        """The round ended with a question, and no other round will follow."""
        if self._question is None or not self._question.acquire(blocking=False):
            return
        self._started, self.is_admitted = time.monotonic(), False
        row = self._row(Outcome.CANCELLED, None, detail)
        if self.is_stored:
            self._store(row)
        self._report(row)

    def abandon(self, reason: str) -> None:
        """From another thread: the call was stopped, and its handler may never return."""
        if not self._is_adopted:  # No other thread can write in that transaction.
            self.finish(Outcome.CANCELLED, detail=f"{reason} Its handler was still running.")
            self.end_question(reason)

    def _report(self, row: ToolCall) -> None:
        if logger.isEnabledFor(logging.INFO):
            self._log(row)
        if tool_finished.receivers:
            context = self._caller.context()
            tool_finished.send_robust(
                self._tool, call_id=self._answers.id, context=context, call=row
            )

    def _store(self, row: ToolCall) -> None:
        """It never raises. The call is over, and to fail it now would invite a second run."""
        if attempt := self._attempt(row):
            store = partial(_write, row, partial(rounds.add, attempt))
        else:
            store = partial(self._insert, row)
        if self._is_nested and not self._is_adopted and row.outcome == Outcome.CANCELLED:
            # A transaction of the site's middleware, which rolls back if the client has left.
            pool.shared().submit(store)
        else:
            store()
        if row.outcome == Outcome.ASKED:
            rounds.sweep_now_and_then()

    def _insert(self, row: ToolCall) -> None:
        if_missing = partial(shared.insert_if_missing, row)
        if not self._can_share or connections[self._database].in_atomic_block:
            _write(row, partial(compiled.insert, row), if_missing)
            return
        if not self._has_tried_to_share:
            shared.insert(row, self._database)
        if row.pk is None:
            _write(row, if_missing)

    def _attempt(self, row: ToolCall) -> rounds.Attempt | None:
        """None for a row that stands by itself: a whole call in one round, or a rehearsal."""
        answers = self._answers
        if row.outcome == Outcome.REHEARSED or not (answers.is_continued or row.outcome in OPEN):
            return None
        answers.is_continued = True
        answer_by = None
        if row.outcome == Outcome.ASKED and self.can_lapse:
            answer_by = timezone.now() + timedelta(seconds=get_settings().ASK_TIMEOUT)
        return rounds.Attempt(
            row=row,
            questions=answers.rounds,
            is_admitted=self.is_admitted,
            is_used_up=answers.is_used_up,
            answer_by=answer_by,
        )

    def _has_room_for_refusal(self, row: ToolCall) -> bool:
        """No rate limit holds refusals back, so this keeps them from filling the table."""
        count = limits.count_refusal(self._caller.identity)
        if count == REFUSALS_PER_MINUTE:
            row.detail += " Further refusals of this caller in this minute are only logged."
        return count is not None and count <= REFUSALS_PER_MINUTE

    @cached_property
    def _redaction(self) -> Redaction:
        schema = self._entry.secrets if self._entry else SecretMap({})
        request = self._caller.request
        # Most calls have nothing to scrub.
        headers: Any = SimpleLazyObject(lambda: request.headers)
        return Redaction(self._arguments, schema, headers)

    @property
    def masked_arguments(self) -> JSON:
        """As far as is known by now. Running a tool can show that one more is a secret."""
        return self._redaction.arguments

    def note_input(self, name: str, value: Any, is_password: bool) -> None:
        self._redaction.note_input(name, value, is_password)

    def scrub(self, text: str) -> str:
        """Without the secrets of the call's arguments and headers."""
        return self._redaction.scrub(text)

    def _row(
        self, outcome: Outcome, result: JSON | None, detail: str = "", reference: str = ""
    ) -> ToolCall:
        caller = self._caller
        elapsed = time.monotonic() - self._started
        note = self.note
        if caller.tables_read:
            read = f"Tables read: {', '.join(caller.tables_read)}."
            note, detail = storable(f"{note} {read}".strip()), detail and f"{read}\n{detail}"
        return ToolCall(
            call_id=self._answers.id,
            started_at=timezone.now() - timedelta(seconds=elapsed),
            registry=caller.registry.key,
            tool=storable(self._name if self._entry else mask_text(self._name), 200),
            tools=self._entry.part_names if self._entry else "",
            user_id=caller.user_id,
            username=caller.username,
            token_id=caller.token.pk if caller.token else None,
            token_name=caller.token_name,
            approver=self.approver and storable(self.approver, 255),
            client=storable(caller.client.name, 200),
            revision=caller.revision.name,
            arguments=bounded(self.masked_arguments),
            outcome=outcome,
            detail=storable(self._redaction.scrub(detail)) if detail else note,
            reference=reference,
            duration_ms=round(elapsed * 1000, 2),
            result_size=len(to_json(result)) if result else 0,
        )

    def _log(self, row: ToolCall) -> None:
        fields = {name: getattr(row, name) for name in _LOGGED}
        logger.info(
            "%r called by %r: %s in %.1f ms",
            row.tool,
            row.username,
            row.outcome,
            row.duration_ms,
            extra={"mcp_call": {"call_id": self._answers.id, **fields}},
        )


def _write(
    row: ToolCall, write: Callable[[], None], again: Callable[[], None] | None = None
) -> None:
    write_without_waiting(row, partial(reconnecting, ToolCall, write, again))


def _is_reported() -> bool:
    return bool(tool_finished.receivers) or logger.isEnabledFor(logging.INFO)


def text_of(result: JSON | None) -> str:
    blocks = result.get("content", ()) if result else ()
    return "\n".join(block["text"] for block in blocks if block.get("type") == "text")
