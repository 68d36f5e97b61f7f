"""What outlasts each run of a handler: the answers so far, and the race to finish or be stopped."""

import asyncio
import enum
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mcp_tools.calls.answers import Answers
from mcp_tools.calls.callers import Caller
from mcp_tools.declarations.questions import Question
from mcp_tools.declarations.tools import Declaration
from mcp_tools.protocol import JSON


class Stop(enum.Enum):
    CANCELLED = "The client cancelled the call."
    TIMEOUT = "The call timed out."
    SHUTDOWN = "The server is shutting down."


class Stopped(BaseException):
    """The call was stopped, so whatever it has come up with is too late."""


class Deferred(BaseException):
    """Unwinds a call that is to be stored, and to run later."""


class CallState:
    """What a Context talks to. As it stands it has no client; a subclass may bring one."""

    caller: Caller  # Identified afresh for each run.
    is_rehearsing = False

    def __init__(self) -> None:
        self.answers = Answers()
        self.stopped: Stop | None = None
        self._is_settled = False
        self._lock = threading.RLock()
        self._interruptible: list[asyncio.Task[Any]] = []

    @property
    def cancelled(self) -> bool:
        return self.stopped is not None

    def stop(self, reason: Stop) -> bool:
        """From any thread. Says whether this is what stops the call: once settled, nothing can."""
        with self._lock:
            if self._is_settled or self.stopped:
                return False
            self.stopped = reason
        for task in self._interruptible.copy():
            with suppress(RuntimeError):  # Its loop has closed.
                task.get_loop().call_soon_threadsafe(self._interrupt, task)
        return True

    def settle(self) -> None:
        """Claim the right to commit, so that a call is never both committed and "timed out"."""
        with self._lock:
            if self.cancelled:
                raise Stopped
            self._is_settled = True

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For async code: stopping the call cancels what this block awaits, and raises Stopped."""
        task = asyncio.current_task()
        assert task is not None

        self._interruptible.append(task)
        try:
            if self.stopped:
                raise Stopped
            yield
        except asyncio.CancelledError:
            if not task.cancelling():  # Nobody aimed it at this task, so it is the code's own.
                raise
            if self.stop(Stop.CANCELLED) or not self.stopped:  # The server did, as it shuts down.
                raise
            task.uncancel()
            raise Stopped from None
        finally:
            self._interruptible.remove(task)

    def _interrupt(self, task: asyncio.Task[Any]) -> None:
        if task in self._interruptible:  # Or it has moved on to what must not be cancelled.
            task.cancel()

    def can_ask(self, question: Question) -> bool:
        return self.answers.missing_capability(self.caller, question) is None

    def ask(self, question: Question, key: str | None) -> Any:
        return self.answers.ask(self.caller, question, key)

    def defer(self) -> None:
        if not self.is_rehearsing:
            raise Deferred("ctx.defer() is for a tool with background='on_demand'.")

    def check_request(self, target: Declaration, arguments: JSON, *, read_only: bool) -> None:
        """Take up whatever came with the call besides its arguments. Raises MCPError."""

    def open_stream(self) -> None:
        """The call is admitted, and its reply is to be a stream from the start."""

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        pass

    def log(self, level: str, data: Any) -> None:
        pass
