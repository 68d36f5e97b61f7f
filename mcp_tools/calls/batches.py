"""The calls inside a batch. Each takes its own tool's steps, in the batch's unit of work."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from mcp_tools.calls.state import CallState, Stop, Stopped
from mcp_tools.declarations.questions import Question
from mcp_tools.exceptions import ToolError
from mcp_tools.threads.timers import Timer

_running: ContextVar["PartState | None"] = ContextVar("part", default=None)


class PartState(CallState):
    """That of one call in a batch. It stops when the batch does, and commits nothing itself."""

    def __init__(self, batch: CallState, *, is_result_used: bool = False) -> None:
        super().__init__()
        self._batch, self.is_result_used = batch, is_result_used
        self.caller, self.answers, self.blocks = batch.caller, batch.answers, batch.blocks

    @contextmanager
    def running(self, timeout: float | None) -> Iterator[None]:
        timer = Timer(timeout, partial(self.stop, Stop.TIMEOUT)) if timeout else None
        token = _running.set(self)
        try:
            yield
        except Stopped:
            if self._batch.cancelled or not timeout:
                raise
            raise ToolError(f"The call timed out after {timeout:g} seconds.") from None
        finally:
            _running.reset(token)
            if timer:
                timer.cancel()

    @property
    def cancelled(self) -> bool:
        return self._batch.cancelled or self.stopped is not None

    def ask(self, question: Question, key: str | None) -> Any:
        # The answer would start the batch afresh, and the calls before it need not be repeatable.
        raise ToolError("It has a question for the user, so it must be called on its own.")

    def defer(self) -> None:
        pass  # A batch with such a tool is in the background already.

    def log(self, level: str, data: Any) -> None:
        self._batch.log(level, data)


def is_in_batch() -> bool:
    return _running.get() is not None


def is_result_used() -> bool:
    """False if nobody will read more of the running call's result than its id and its notices."""
    return (part := _running.get()) is None or part.is_result_used
