"""What outlasts each run of a handler: the answers so far, and the race to finish or be stopped."""

import asyncio
import enum
import threading
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from django.utils.functional import cached_property

from mcp_tools.calls.answers import Answers
from mcp_tools.calls.callers import Caller
from mcp_tools.declarations.questions import Question
from mcp_tools.declarations.tools import Declaration
from mcp_tools.protocol import JSON

in_handler = ContextVar("in_handler", default=False)  # For what only a person may do.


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
    cancellation = Stop.CANCELLED.value  # For the log. It says by whom.

    def __init__(self) -> None:
        self.stopped: Stop | None = None
        self._is_settled = False
        self._lock = threading.RLock()
        self.blocks: list[Interruptible] = []  # Those that are open.

    @cached_property
    def answers(self) -> Answers:
        return Answers()

    @property
    def cancelled(self) -> bool:
        return self.stopped is not None

    @property
    def why_stopped(self) -> str:
        stopped = self.stopped
        return stopped.value if stopped and stopped is not Stop.CANCELLED else self.cancellation

    def stop(self, reason: Stop) -> bool:
        """From any thread. Says whether this is what stops the call: once settled, nothing can."""
        with self._lock:
            if self._is_settled or self.stopped:
                return False
            self.stopped = reason
        for block in self.blocks.copy():
            block.interrupt()
        return True

    def settle(self) -> None:
        """Claim the right to commit, so that a call is never both committed and "timed out"."""
        with self._lock:
            if self.cancelled:
                raise Stopped
            self._is_settled = True

    def release_thread(self) -> None:
        """An async handler has ended, so the thread that ran its queries can be given back.

        That must come before any wait for another thread, which may need its pooled connection.
        """

    def can_ask(self, question: Question) -> bool:
        return self.answers.missing_capability(self.caller, question) is None

    def ask(self, question: Question, key: str | None) -> Any:
        return self.answers.ask(self.caller, question, key)

    def defer(self) -> None:
        if not self.is_rehearsing:
            raise Deferred("ctx.defer() is for a tool with background='on_demand'.")

    def check_request(self, target: Declaration, arguments: JSON, *, read_only: bool) -> None:
        """Take up whatever came with the call besides its arguments. Raises MCPError."""

    def shows_view_of(self, name: str) -> bool:
        """Whether that tool's result goes to its view. A relayed or a stored call's does not."""
        return False

    def open_stream(self) -> None:
        """The call is admitted, and its reply is to be a stream from the start."""

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        pass

    def log(self, level: str, data: Any) -> None:
        pass


class Interruptible:
    """For async code: stopping the call cancels what this block awaits, and raises Stopped.

    It is not a generator, which would add a frame to what every idle stream keeps.
    """

    __slots__ = ("_state", "_task")

    def __init__(self, state: CallState) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._state, self._task = state, task

    def __enter__(self) -> None:
        self._state.blocks.append(self)  # First, so that a stop after the look below finds it.
        if self._state.stopped:
            self._state.blocks.remove(self)
            raise Stopped

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        state, task = self._state, self._task
        state.blocks.remove(self)
        # If nobody aimed it at this task, it is the code's own.
        if isinstance(error, asyncio.CancelledError) and task.cancelling():
            if not state.stopped:  # The server cancelled the task, as it shuts down.
                state.stop(Stop.CANCELLED)
                return
            task.uncancel()
            raise Stopped from None

    def interrupt(self) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # Its loop has closed.
            self._task.get_loop().call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self in self._state.blocks:  # Or the task has moved on to what must not be cancelled.
            self._task.cancel()
