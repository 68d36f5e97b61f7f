"""A call that takes several rounds: it has one row and one ending, whichever workers run them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from django.db import Error as DatabaseError
from django.db import router, transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from mcp_tools.database import PATIENCE, writing
from mcp_tools.database.rows import is_time_to_sweep, primary
from mcp_tools.models import CallHistory, ToolCall
from mcp_tools.models.audit import OPEN, Outcome
from mcp_tools.text import storable

MAX_LISTED = 50  # A client can replay a round any number of times.
SWEEP_SIZE = 20
UNANSWERED = "No answer came in time."

_ENDING = ["outcome", "detail", "reference", "result_size"]
_UPDATED = [*_ENDING, "approver", "arguments", "duration_ms", "started_at"]


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One round, as its Record saw it."""

    row: ToolCall  # Not saved. It becomes the call's row if the call has none yet.
    questions: int  # How many rounds of questions came before it.
    is_admitted: bool
    is_used_up: bool  # It brought answers that another round has used.
    answer_by: datetime | None


def add(attempt: Attempt) -> None:
    """Store a round, and point its row at the call's."""
    own = attempt.row

    def insert() -> ToolCall:
        own.save(force_insert=True)
        return own

    with _locked() as histories:
        defaults: dict[str, Any] = {"call": insert}  # Called only if there is no such history.
        history, is_first = histories.get_or_create(key=own.call_id, defaults=defaults)
        is_refusal = not attempt.is_admitted and own.outcome != Outcome.CANCELLED
        if is_refusal and history.has_lapsed:  # The answer came too late, which is no error.
            _end(history, Outcome.CANCELLED, UNANSWERED, history.answer_by)
        call = history.call
        if is_first or _decides(attempt, history):
            history.answer_by = attempt.answer_by
            if attempt.is_admitted and own.outcome not in (*OPEN, Outcome.CANCELLED):
                call.started_at = own.started_at  # What it changed is dated by the round that did.
            for name in _ENDING:
                setattr(call, name, getattr(own, name))
            if own.outcome == Outcome.OK:  # Only this round has seen which values are passwords.
                call.arguments = {n: own.arguments.get(n, v) for n, v in call.arguments.items()}
        if not is_first:
            call.approver = own.approver or call.approver
            call.duration_ms += own.duration_ms
            call.save(update_fields=_UPDATED)
        _list(history, own, attempt.questions)
    own.pk, own._state.adding, own._state.db = call.pk, False, call._state.db


def end_call(call_id: str, outcome: Outcome, detail: str, *, approver: str = "") -> bool:
    """End a call that is asking or waiting. Says whether there was one: an ending stands."""
    with _locked() as histories:
        history = histories.filter(key=call_id).first()
        if history is None or history.call.outcome not in OPEN:
            return False
        history.call.approver = storable(approver, 255) or history.call.approver
        _end(history, outcome, storable(detail), timezone.now())
    return True


def end_unanswered(limit: int | None = None, patience: float = 0) -> None:
    """End the calls whose client never came back, or whose worker died while it waited."""
    is_lapsed = Q(answer_by__lte=timezone.now())
    with suppress(DatabaseError):  # The next sweep will do as well.
        for key in list(
            primary(CallHistory).filter(is_lapsed).values_list("pk", flat=True)[:limit]
        ):
            with _locked(patience) as histories:
                if history := histories.filter(is_lapsed, pk=key).first():
                    _end(history, Outcome.CANCELLED, UNANSWERED, history.answer_by)


def sweep_now_and_then() -> None:
    """For a site that neither runs `mcp cleanup` nor opens the log. The caller is waiting."""
    if is_time_to_sweep(CallHistory):
        sweep = partial(end_unanswered, SWEEP_SIZE)
        transaction.on_commit(sweep, router.db_for_write(CallHistory))


def _decides(attempt: Attempt, history: CallHistory) -> bool:
    """Whether the call is now as this round left it."""
    outcome, so_far = attempt.row.outcome, history.call.outcome
    if so_far == Outcome.OK or attempt.is_used_up:
        return False
    if outcome == Outcome.CANCELLED and so_far == Outcome.CANCELLED:
        return False  # Whoever cancelled it has said so, and the run has only now noticed.
    if outcome in OPEN and any(each["questions"] > attempt.questions for each in history.rounds):
        return False  # The call has moved on, while this waited for SQLite or was replayed.
    # A failed call can be retried with the same answers. One that is refused changes nothing.
    return so_far in OPEN or attempt.is_admitted


def _end(history: CallHistory, outcome: Outcome, detail: str, moment: datetime | None) -> None:
    call = history.call
    call.outcome, call.detail, history.answer_by = outcome, detail, None
    call.save(update_fields=_UPDATED)
    ending = ToolCall(started_at=moment or timezone.now(), outcome=outcome, detail=detail)
    _list(history, ending, max(each["questions"] for each in history.rounds) + 1)


def _list(history: CallHistory, row: ToolCall, questions: int) -> None:
    """Past the limit, each round takes the place of the last. The numbers show the gap."""
    entry = {
        "number": history.rounds[-1]["number"] + 1 if history.rounds else 1,
        "questions": questions,
        "started_at": row.started_at.isoformat(),
        **{name: getattr(row, name) for name in ("outcome", "detail", "reference", "duration_ms")},
    }
    history.rounds = [*history.rounds[: MAX_LISTED - 1], entry]
    history.save(update_fields=["rounds", "answer_by"])


@contextmanager
def _locked(patience: float = PATIENCE) -> Iterator[QuerySet[CallHistory]]:
    with writing(CallHistory, patience):
        yield primary(CallHistory).select_for_update()
