"""The state of one request that outlasts each run of its handler."""

import enum
import threading
import time
from typing import Any

from mcp_tools.calls.answers import Dialogue
from mcp_tools.calls.callers import Caller
from mcp_tools.declarations.questions import Question
from mcp_tools.declarations.results import jsonable
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import LOG_LEVELS
from mcp_tools.protocol.messages import Request, encode_request, is_id
from mcp_tools.server.outbox import Outbox


class Stop(enum.Enum):
    CANCELLED = "The client cancelled the call."
    TIMEOUT = "The call timed out."
    SHUTDOWN = "The server is shutting down."


class Stopped(BaseException):
    """The handler finished, but too late."""


class Link:
    """What a Context talks to. It also decides the race between finishing and being stopped."""

    caller: Caller

    def __init__(self, request: Request, outbox: Outbox) -> None:
        self.request, self.outbox = request, outbox
        self.dialogue = Dialogue()
        self.stopped: Stop | None = None
        self._settled = False
        self._lock = threading.RLock()
        self._done = float("-inf")
        self._withheld: bytes | None = None
        self._next_progress = 0.0
        self._logs_overflowed = False

    @property
    def cancelled(self) -> bool:
        if not self.outbox.loop.is_running():  # Daphne stops it without waiting for any call.
            self.stop(Stop.SHUTDOWN)
        return self.stopped is not None

    def stop(self, reason: Stop) -> bool:
        """Whether this is what stops the call. Once it has settled, nothing can."""
        with self._lock:
            if self._settled or self.stopped:
                return False
            self.stopped = reason
            return True

    def settle(self) -> None:
        """Claim the right to commit, so that a call is never both committed and "timed out"."""
        with self._lock:
            if self.cancelled:
                raise Stopped
            self._settled = True

    def can_ask(self, question: Question) -> bool:
        return self.dialogue.missing_capability(self.caller, question) is None

    def ask(self, question: Question, key: str | None) -> Any:
        return self.dialogue.ask(self.caller, question, key)

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        token = self.request.meta.get("progressToken")
        # Progress may only grow, and a handler that runs again repeats its first steps.
        if not (is_id(token) and self._can_send and done > self._done):
            return
        self._done = done
        params: JSON = {"progressToken": token, "progress": _number(done)}
        if total is not None:
            params["total"] = _number(total)
        if message is not None:
            params["message"] = str(message)
        self._withheld = encode_request("notifications/progress", params)
        # Past the budget, one small report a second still shows that the call is alive.
        due = time.monotonic() > self._next_progress and len(self._withheld) < 1000
        if due or self.outbox.has_room_for(self._withheld):
            self._next_progress = time.monotonic() + 1
            self.flush()

    def log(self, level: str, data: Any) -> None:
        wanted = self.caller.log_level
        if not (wanted and self._can_send) or LOG_LEVELS.index(level) < LOG_LEVELS.index(wanted):
            return
        if self._logs_overflowed:
            return
        message = _log_message(level, jsonable(data))
        if not self.outbox.has_room_for(message):
            self._logs_overflowed = True
            message = _log_message(level, "This call has logged too much. The rest is dropped.")
        self.outbox.put(message)

    def flush(self) -> None:
        """Send the latest progress, if it was held back."""
        if self._withheld is not None:
            self.outbox.put(self._withheld)
            self._withheld = None

    @property
    def _can_send(self) -> bool:
        return self.caller.can_stream and self.stopped is None


def _number(value: float) -> float:
    return value if isinstance(value, int) else float(value)  # A Decimal would encode as text.


def _log_message(level: str, data: Any) -> bytes:
    return encode_request("notifications/message", {"level": level, "data": data})
