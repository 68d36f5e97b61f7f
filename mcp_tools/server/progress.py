"""A call's progress reports and log messages, kept within its outbox's budget."""

import time
from typing import Any

from mcp_tools.declarations.results import jsonable
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import LOG_LEVELS
from mcp_tools.protocol.messages import encode_request, is_id
from mcp_tools.server.outbox import Outbox


class Reporter:
    __slots__ = ("_done", "_has_overflowed", "_next_report", "_outbox", "_withheld")

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._done, self._next_report = float("-inf"), 0.0
        self._withheld: bytes | None = None
        self._has_overflowed = False

    def progress(self, token: Any, done: float, total: float | None, message: str | None) -> None:
        # Progress may only grow, and a handler that runs again repeats its first steps.
        if not (is_id(token) and done > self._done):
            return
        self._done = done
        params: JSON = {"progressToken": token, "progress": _number(done)}
        if total is not None:
            params["total"] = _number(total)
        if message is not None:
            params["message"] = str(message)
        self._withheld = encode_request("notifications/progress", params)
        # Past the budget, one small report a second still shows that the call is alive.
        is_due = time.monotonic() > self._next_report and len(self._withheld) < 1000
        if is_due or self._outbox.has_room_for(self._withheld):
            self._next_report = time.monotonic() + 1
            self.flush()

    def log(self, wanted: str | None, level: str, data: Any) -> None:
        if not wanted or self._has_overflowed or LOG_LEVELS.index(level) < LOG_LEVELS.index(wanted):
            return
        message = _log_message(level, jsonable(data))
        if not self._outbox.has_room_for(message):
            self._has_overflowed = True
            message = _log_message(level, "This call has logged too much. The rest is dropped.")
        self._outbox.put(message)

    def flush(self) -> None:
        """Send the latest progress, if it was held back."""
        if self._withheld is not None:
            self._outbox.put(self._withheld)
            self._withheld = None


def _number(value: float) -> float:
    return value if isinstance(value, int) else float(value)  # A Decimal would encode as text.


def _log_message(level: str, data: Any) -> bytes:
    return encode_request("notifications/message", {"level": level, "data": data})
