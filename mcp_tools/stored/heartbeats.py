"""Beside each run of a stored call, a thread shows that it is alive, and stops it when told to."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.db import Error as DatabaseError
from django.db import connections, router
from django.utils import timezone

from mcp_tools import bus, tenants
from mcp_tools.calls.state import CallState, Stop
from mcp_tools.database import writing
from mcp_tools.models import Heartbeat, StoredCall
from mcp_tools.models.base import primary
from mcp_tools.models.stored import Status
from mcp_tools.protocol import JSON
from mcp_tools.stored.lifecycle import topic_of

TICK = 0.5  # Seconds between looks at the call, and at its progress.
INTERVAL = 5  # Seconds between beats, when there is no progress to report.


def send(call_id: str, progress: str) -> None:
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
        with bus.Listener(topic_of(call.pk), hear):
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
                send(call_id, report)
                sent, sent_at = report, time.monotonic()
        except DatabaseError:
            connections.close_all()  # The connection may be broken. The next query makes another.
    connections.close_all()
