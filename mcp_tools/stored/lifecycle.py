"""How a stored call moves from one status to the next.

    awaiting approval → queued → running → finished, rejected, failed or cancelled
            ↑             ↑        │
            │       input required ┤
            └──────────────────────┘

Every move is one UPDATE that names the version it expects. So of two workers, two approvers, or
an approval and a cancellation, exactly one wins, and nothing needs to hold a lock.
"""

import json
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from django.db import router
from django.utils import timezone

from mcp_tools import bus
from mcp_tools.calls import rounds, unit
from mcp_tools.conf import get_settings
from mcp_tools.database import writing
from mcp_tools.database.rows import primary
from mcp_tools.models import StoredCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.stored import OPEN, Status
from mcp_tools.protocol import JSON
from mcp_tools.protocol.numbers import with_digits
from mcp_tools.schemas.results import error_result
from mcp_tools.stored import queue
from mcp_tools.text import storable

_ERASED = dict.fromkeys(
    [
        *("caller", "arguments", "uploads", "answers", "questions", "replies"),
        *("review", "rehearsal", "expected"),
    ],
    "",
)


def topic_of(call_id: str) -> str:
    return f"stored:{call_id}"


def fetch(call_id: str) -> StoredCall | None:
    if not (call_id.isascii() and call_id.isalnum()):  # Not even a NUL reaches the database.
        return None
    call: StoredCall | None = primary(StoredCall).filter(pk=call_id).first()
    # A sealed column reads as empty once its key has gone.
    if call and call.status == Status.FINISHED and not call.result:
        lost = "The call has ended, but its result was lost when the site's SECRET_KEY was changed."
        call.result = json.dumps(error_result(f"{lost} Check what it did before you repeat it."))
    elif call and call.status == Status.INPUT_REQUIRED and not call.questions:
        lost = "The site's SECRET_KEY was changed while the call waited."
        if not end(call, Status.FAILED, Outcome.ERROR, f"{lost} {effect_of_ending(call)}"):
            return fetch(call_id)
    return call


def deadline(status: Status) -> datetime | None:
    settings = get_settings()
    if status not in OPEN:
        return after(settings.RESULT_LIFETIME)
    is_for_a_person = status in (Status.AWAITING_APPROVAL, Status.INPUT_REQUIRED)
    return after(settings.APPROVAL_TIMEOUT if is_for_a_person else settings.BACKGROUND_TIMEOUT)


def after(seconds: float | None) -> datetime | None:
    return None if seconds is None else timezone.now() + timedelta(seconds=seconds)


def move(call: StoredCall, status: Status, **values: Any) -> bool:
    """False, with nothing done, if someone else has changed the call since it was read."""
    values = {
        "expires_at": deadline(status),
        **values,
        **({} if status in OPEN else _ERASED),
        "status": status,
        "version": call.version + 1,
        "updated_at": timezone.now(),
    }
    if not primary(StoredCall).filter(pk=call.pk, version=call.version).update(**values):
        return False
    vars(call).update(values)
    if status == Status.QUEUED:
        queue.enqueue(call.pk)
    bus.publish_on_commit(topic_of(call.pk), {"status": status}, router.db_for_write(StoredCall))
    return True


def end(call: StoredCall, status: Status, outcome: Outcome, message: str, **values: Any) -> bool:
    """End a call from outside its run, and its audit row with it."""
    with writing(StoredCall):
        if has_ended := move(call, status, message=storable(message), **values):
            rounds.end_call(call.pk, outcome, message, approver=call.approver)
    return has_ended


def cancel(call: StoredCall, reason: str) -> StoredCall:
    """The call as it then stands. One that has ended already stays as it is."""
    if call.status == Status.RUNNING:
        # Ahead of the row, as the run may be holding a lock that the row needs.
        bus.deliver(topic_of(call.pk), {"cancel": reason})
        bus.publish(topic_of(call.pk), {"cancel": reason})
    while call.is_open:
        message = f"{reason} {effect_of_ending(call)}"
        if not end(call, Status.CANCELLED, Outcome.CANCELLED, message):
            call = primary(StoredCall).get(pk=call.pk)
    return call


def answer(call: StoredCall, replies: Mapping[str, JSON]) -> None:
    """Take replies to its open questions, and ignore any others. The last one queues it again."""
    while call.status == Status.INPUT_REQUIRED:
        questions = json.loads(call.questions)
        if not (fresh := {key: replies[key] for key in replies.keys() & questions.keys()}):
            return
        left = {key: question for key, question in questions.items() if key not in fresh}
        gathered = {**json.loads(call.replies or "{}"), **with_digits(fresh)}
        status = Status.INPUT_REQUIRED if left else Status.QUEUED
        if move(call, status, questions=json.dumps(left), replies=json.dumps(gathered)):
            return
        call = primary(StoredCall).get(pk=call.pk)


def effect_of_ending(call: StoredCall) -> str:
    """The sentence that says whether a call that is ended now may have changed anything."""
    has_begun = call.status == Status.RUNNING or call.has_run
    if has_begun and not call.is_repeatable:
        return unit.effect_of_rollback([])
    return unit.NO_EFFECT
