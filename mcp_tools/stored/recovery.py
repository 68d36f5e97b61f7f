"""Telling a live run from a lost one, and moving on the calls that nothing else will.

Beside each run, a thread shows that it is alive. When that falls silent, or a queue message is
lost, the call is taken back. There is no process for that: it is done whenever a call is looked at,
and by sweep().
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.db import Error as DatabaseError
from django.db import connections, router
from django.db.models import QuerySet
from django.utils import timezone

from mcp_tools import bus, tenants
from mcp_tools.calls.state import CallState, Stop
from mcp_tools.database import writing
from mcp_tools.database.rows import is_time_to_sweep, primary
from mcp_tools.models import Heartbeat, StoredCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.stored import BULKY, OPEN, Status
from mcp_tools.protocol import JSON
from mcp_tools.stored import lifecycle, queue

TICK = 0.5  # Seconds between looks at the call, and at its progress.
INTERVAL = 5  # Seconds between beats, when there is no progress to report.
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
        _send_beat(call.pk, "")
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


# Heartbeats.


def _send_beat(call_id: str, progress: str) -> None:
    beat = {"sent_at": timezone.now(), "progress": progress}
    with writing(Heartbeat, patience=TICK):
        primary(Heartbeat).update_or_create(call_id=call_id, defaults=beat)


def progress_of(call: StoredCall) -> str:
    if call.status != Status.RUNNING:
        return ""
    beats = primary(Heartbeat).filter(call=call, sent_at__gte=call.updated_at)
    return beats.values_list("progress", flat=True).first() or ""


@contextmanager
def beating(call: StoredCall, state: CallState, progress: Callable[[], str]) -> Iterator[None]:
    state.cancellation = "The run was stopped, as the call had ended or had been given to another."
    if connections[router.db_for_write(StoredCall)].in_atomic_block:
        # Its start is not committed, so another thread would take the call for cancelled.
        yield
        return

    def hear(message: JSON) -> None:
        if "cancel" in message:
            state.cancellation = message["cancel"]
            state.stop(Stop.CANCELLED)

    is_over = threading.Event()
    arguments = (call.pk, call.version, state, progress, is_over)
    beat = tenants.bound(_beat)
    threading.Thread(target=beat, args=arguments, name="mcp-heartbeat", daemon=True).start()
    try:
        with bus.Listener(lifecycle.topic_of(call.pk), hear):
            bus.start()
            yield
    finally:
        is_over.set()


def _beat(
    call_id: str,
    version: int,
    state: CallState,
    progress: Callable[[], str],
    is_over: threading.Event,
) -> None:
    still_ours = primary(StoredCall).filter(pk=call_id, version=version)
    sent, sent_at = "", time.monotonic()
    while not (is_over.wait(TICK) or state.stopped):
        try:
            if not still_ours.exists():
                state.stop(Stop.CANCELLED)
            elif (report := progress()) != sent or time.monotonic() - sent_at > INTERVAL:
                _send_beat(call_id, report)
                sent, sent_at = report, time.monotonic()
        except DatabaseError:
            connections.close_all()  # The connection may be broken. The next query makes another.
    connections.close_all()
