"""notifications/cancelled, which may reach a different worker than the call that it concerns.

So it is stored in the database, and a lost bus message only delays it.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from django.db import Error as DatabaseError

from mcp_tools import bus, tenants
from mcp_tools.models import Cancellation, Session
from mcp_tools.models.base import digest, primary
from mcp_tools.protocol import JSON
from mcp_tools.protocol.messages import RequestId
from mcp_tools.sessions.store import request_key
from mcp_tools.threads import pool
from mcp_tools.threads.timers import Timer

RECHECK_INTERVAL = 5
WATCH_DELAY = 0.1  # Most calls are over by then, and never touch the bus.
LIFETIME = 300


def cancel(session: Session, request_id: RequestId) -> None:
    key, message = request_key(session.digest, request_id), {"sent_at": time.time()}
    # The row comes last, as the call to be cancelled may be holding a lock that it needs.
    bus.deliver(f"cancel:{key}", message)
    bus.publish(f"cancel:{key}", message)
    Cancellation.add(LIFETIME, key=key, **message)


class Watch:
    """Inside this, `stop` is called, from any thread, if the request is cancelled."""

    def __init__(self, session_id: str, request_id: RequestId, stop: Callable[[], object]) -> None:
        self._key, self._started = request_key(digest(session_id), request_id), time.time()
        self._stop, self._is_over = stop, False
        self._listener = bus.Listener(f"cancel:{self._key}", self._on_message)

    def __enter__(self) -> None:
        self._listener.__enter__()
        self._timer = Timer(WATCH_DELAY, self._connect)

    def __exit__(self, *error: object) -> None:
        self._is_over = True
        self._timer.cancel()
        self._listener.__exit__()

    def _on_message(self, message: JSON) -> None:
        if message["sent_at"] >= self._started:  # Or it was for an earlier request with that id.
            self._stop()

    def _connect(self) -> None:
        # The first look at the rows comes after that, so that nothing falls in between.
        bus.start().add_done_callback(tenants.bound(lambda started: self._look_soon()))

    def _look_soon(self) -> None:
        if not self._is_over:
            pool.shared().submit(self._look)

    def _look(self) -> None:
        with suppress(DatabaseError):
            if primary(Cancellation).filter(key=self._key, sent_at__gte=self._started).exists():
                self._stop()
        if not self._is_over:
            self._timer = Timer(RECHECK_INTERVAL, self._look_soon)
