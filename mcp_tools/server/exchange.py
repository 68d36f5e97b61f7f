"""The state of a call whose client is waiting: all that a method or a run can reach."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mcp_tools.calls.state import CallState, Stop
from mcp_tools.declarations.tools import Declaration, Tool
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import LOG_LEVELS
from mcp_tools.protocol.messages import Listing, Request, encode_request, is_id
from mcp_tools.schemas.results import jsonable
from mcp_tools.server import responses
from mcp_tools.server.transports import Outbox, Transport

Result = JSON | Listing


class Exchange(CallState):
    """One message and its response. An MCPRequest drives it, and it knows nothing of that."""

    on_stop: Callable[[], object] | None = None
    give_thread_back: Callable[[], None]  # Set once an async handler is about to run.
    run_name = ""  # Through call_read_tool, it is not the name in the message.
    result: Result | None = None

    def __init__(
        self,
        message: Request,
        transport: Transport,
        outbox: Outbox,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        super().__init__()
        self.message, self.transport, self.outbox, self._loop = message, transport, outbox, loop
        self._reporter: Reporter | None = None

    @property
    def is_identified(self) -> bool:
        return hasattr(self, "caller")

    @property
    def cancelled(self) -> bool:
        if self._loop and not self._loop.is_running():
            self.stop(Stop.SHUTDOWN)  # Daphne stops its loop without waiting for any call.
        return self.stopped is not None

    def stop(self, reason: Stop) -> bool:
        if (has_stopped := super().stop(reason)) and (on_stop := self.on_stop):
            on_stop()
        return has_stopped

    def release_thread(self) -> None:
        self.give_thread_back()

    def check_request(self, target: Declaration, arguments: JSON, *, read_only: bool) -> None:
        if isinstance(target, Tool) and target.mirrors:
            self.transport.check_arguments(target, arguments)
        has_state = not responses.STATE_FIELDS.isdisjoint(self.message.params)
        if has_state and not (self.caller.revision.has_sessions or self.answers.rounds):
            responses.take_up_state(self.answers, self.caller, self.message, read_only=read_only)

    def shows_view_of(self, name: str) -> bool:
        return self.message.params.get("name") == name and self.caller.has_ui

    def open_stream(self) -> None:
        if self.caller.can_stream:
            self.outbox.open()

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        if self.caller.can_stream and not self.stopped:
            self._reporter = self._reporter or Reporter(self.outbox)
            self._reporter.progress(self.message.meta.get("progressToken"), done, total, message)

    def log(self, level: str, data: Any) -> None:
        if self.caller.can_stream and not self.stopped:
            self._reporter = self._reporter or Reporter(self.outbox)
            self._reporter.log(self.caller.log_level, level, data)

    def end_with(self, result: Result) -> None:
        self.result = result
        if self._reporter:
            self._reporter.flush()


@dataclass
class Later(BaseException):
    """There is nothing new to say. After a pause that holds no thread, another round begins."""

    seconds: float
    otherwise: JSON  # The result if the request may not wait.
    then: Callable[[Exchange], JSON] | None = None  # Takes the method's place in that round.


class Reporter:
    """A call's progress reports and log messages, kept within its outbox's budget."""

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
