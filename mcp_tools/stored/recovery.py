"""Moves on the calls that nothing else will: a queue message was lost, or a worker was killed.

There is no process for it. It is done whenever a call is looked at, and by sweep().
"""

from datetime import timedelta

from django.db import DatabaseError
from django.db.models import QuerySet
from django.utils import timezone

from mcp_tools.database import writing
from mcp_tools.models import Heartbeat, StoredCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.base import is_time_to_sweep, primary
from mcp_tools.models.stored import BULKY, OPEN, Status
from mcp_tools.stored import heartbeats, lifecycle, queue

SILENCE = 30  # Seconds without a sign of life, after which a message or a worker counts as lost.
MAX_CRASHES = 3  # A call that kills its worker each time must not do so for ever.

_EXPIRED: dict[str, str] = {
    Status.AWAITING_APPROVAL: "Nobody approved the call in time.",
    Status.INPUT_REQUIRED: "Nobody answered the call's question in time.",
    Status.QUEUED: "No worker took up the call in time.",
    Status.RUNNING: "The call timed out.",
}


def find(call_id: str) -> StoredCall | None:
    """The call as it stands now, or None if there is none, or its result has expired."""
    call = lifecycle.fetch(call_id)
    if call is not None and call.is_open:
        tend(call)
    return None if call is None or (_has_expired(call) and not call.is_open) else call


def sweep(calls: QuerySet[StoredCall] | None = None) -> None:
    calls = StoredCall.of_every_tenant() if calls is None else calls
    for call in calls.filter(status__in=OPEN).defer(*BULKY):
        with call.in_own_tenant():
            tend(call)


def sweep_now_and_then() -> None:
    """For the calls that nobody is looking at."""
    if is_time_to_sweep(StoredCall):
        sweep(primary(StoredCall))


def forgotten() -> QuerySet[StoredCall]:
    ended = StoredCall.of_every_tenant().exclude(status__in=OPEN)
    return ended.filter(expires_at__lte=timezone.now())


def tend(call: StoredCall) -> None:
    try:
        if _has_expired(call):
            _fail(call, _EXPIRED[call.status])
        elif call.status == Status.QUEUED:
            _queue_again(call)
        elif call.status == Status.RUNNING and _silence(call) > timedelta(seconds=SILENCE):
            _take_back(call)
    except DatabaseError:
        pass  # Such as SQLite's lock, which a live run may hold. The next look will do as well.


def _has_expired(call: StoredCall) -> bool:
    return call.expires_at is not None and call.expires_at <= timezone.now()


def _silence(call: StoredCall) -> timedelta:
    beats = primary(Heartbeat).filter(call=call).values_list("sent_at", flat=True)
    silence: timedelta = timezone.now() - max([call.updated_at, *beats])
    return silence


def _queue_again(call: StoredCall) -> None:
    # Ever less often, as the workers may only be busy.
    if _silence(call) > max(timedelta(seconds=SILENCE), (timezone.now() - call.updated_at) / 2):
        heartbeats.send(call.pk, "")
        queue.enqueue(call.pk)


def _take_back(call: StoredCall) -> None:
    if call.is_repeatable and call.crashes + 1 < MAX_CRASHES:
        with writing(StoredCall, patience=0):
            lifecycle.move(call, Status.QUEUED, crashes=call.crashes + 1)
    else:
        _fail(call, "The worker that ran the call was lost.")


def _fail(call: StoredCall, reason: str) -> None:
    with writing(StoredCall, patience=0):
        message = f"{reason} {lifecycle.effect_of_ending(call)}"
        lifecycle.end(call, Status.FAILED, Outcome.ERROR, message)
