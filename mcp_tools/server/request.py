"""The life of one JSON-RPC request: its rounds, its waits and the ways in which it can stop.

A round identifies the caller, finds the method and runs its handler. After a question the next
round starts afresh, so a token revoked or a tool disabled while the user was thinking still counts.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from django.http import HttpRequest
from django.utils.module_loading import import_string

from mcp_tools.calls import failures, limits
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.calls.state import CallState, Interruptible, Stop, Stopped
from mcp_tools.calls.unit import NO_EFFECT
from mcp_tools.conf import get_settings
from mcp_tools.declarations.questions import Pending
from mcp_tools.declarations.results import error_result
from mcp_tools.declarations.tools import Declaration, Tool
from mcp_tools.models.sqlite import wait_for_backlog
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import MCPError, Unavailable
from mcp_tools.protocol.headers import TARGETS
from mcp_tools.protocol.messages import Listing, Request
from mcp_tools.server import request_state, responses, shutdown
from mcp_tools.server.dispatch import Run, Step, dispatch
from mcp_tools.server.following import Later
from mcp_tools.server.outbox import Outbox
from mcp_tools.server.progress import Reporter
from mcp_tools.server.runners import Place, Runner
from mcp_tools.server.stacks import format_stack
from mcp_tools.server.streams import Stream
from mcp_tools.server.transports import Transport
from mcp_tools.sessions.cancellation import Watch
from mcp_tools.threads import pool
from mcp_tools.threads.timers import Timer

A = TypeVar("A")
T = TypeVar("T")

STOP_GRACE = 1  # Seconds that a stopped handler has to end, before its row is written for it.

_NOTHING: AbstractContextManager[None] = nullcontext()

logger = logging.getLogger("mcp_tools")


class MCPRequest(CallState):
    _release_thread: Callable[[], None]  # Set once an async handler is about to run.
    _is_exiting = False

    def __init__(
        self,
        message: Request,
        transport: Transport,
        runner: Runner,
        outbox: Outbox,
        handle: Callable[["MCPRequest"], Step] = dispatch,
    ) -> None:
        super().__init__()
        self.message = message
        self.transport = transport
        self.outbox = outbox
        self.result: JSON | Listing | None = None
        self.run_name = ""  # Through call_read_tool, it is not the name in the message.
        self._runner, self._handle = runner, handle
        self._reporter: Reporter | None = None
        self._run: Run | None = None
        self._stream: Stream | None = None
        self._timer: Timer | None = None  # Set for the length of a round.
        self._time_limit: float | None = None
        self._is_waiting = self._is_disconnected = False

    @property
    def is_identified(self) -> bool:
        return hasattr(self, "caller")

    async def respond(self) -> bytes | None:
        """The response, or None if the request was cancelled. Raises MCPError."""
        message, session_id = self.message, self.transport.session_id
        span = watch = _NOTHING
        if get_settings().TRACING and self._handle is dispatch:
            span = import_string("mcp_tools.server.tracing.span_of")(self)
        if session_id and message.id is not None and message.method in TARGETS:
            watch = Watch(session_id, message.id, partial(self.stop, Stop.CANCELLED))
        with span, watch:
            try:
                body = await self._converse()
                if self._is_exiting:
                    await self._before_exit()
                return body
            except Stopped:
                if self._is_exiting or self.stopped is Stop.SHUTDOWN:
                    await self._before_exit()
                return self._after_stop()
            except MCPError as error:
                await self._end_question(error.message)
                raise
            except Exception as error:
                failure = failures.as_protocol_error(error, message.method)
                await self._end_question(failure.message)
                raise failure from None
            finally:
                # It refers back to this, so both would wait for the collector.
                if not self.stopped:
                    self._run = None

    async def _before_exit(self) -> None:
        """After a signal, uvicorn waits for open requests, but runs no atexit hooks."""
        if self._run and self._runner.loop:
            if self.stopped is Stop.SHUTDOWN:
                await pool.on_pool(self._run.abandon)
            await pool.on_pool(wait_for_backlog)

    async def _converse(self) -> bytes:
        while True:
            try:
                step = await self._runner.until_stopped(self._round(), self)
                break
            except Later as later:
                if not await self._pause(later):
                    return self._encode(later.otherwise)
                continue
            except Pending as pending:
                questions = self.answers.pose(self.caller, pending)
            if (ask := self.transport.asker(self.caller, self.outbox)) is None:
                state = request_state.seal(self.answers, self.caller, self.message)
                return self._encode(responses.input_required(questions, state))
            try:
                with limits.question_slot(self.caller.identity):
                    self.answers.receive(await self._wait(ask, questions))
            except limits.Limited as error:
                return await self._unanswered(f"{error} Or answer one of them. {self._effect}")
            except TimeoutError:
                limit = get_settings().ASK_TIMEOUT
                return await self._unanswered(f"The user did not answer within {limit:g} seconds.")
        if isinstance(step, Stream):
            self._stream = step
            step = await self._wait(step.serve, self._recheck_stream)
        assert not isinstance(step, Run)
        return self._encode(step)

    async def _unanswered(self, reason: str) -> bytes:
        await self._end_question(reason)
        return self._failure(reason)

    async def _end_question(self, reason: str) -> None:
        if isinstance(run := self._run, ToolRun) and run.record.is_asking:
            await self._runner.run(lambda request: run.record.end_question(reason))

    async def _round(self) -> Step:
        """A sync handler takes one hop to a thread, for every step from identify to audit."""
        runner = self._runner
        self._set_time_limit(get_settings().TIMEOUT)
        try:
            step = await runner.run(self._start)
            if isinstance(step, Run) and step is not self._run:
                if not self.answers.rounds:  # A call that may have acted cannot be told to retry.
                    runner.check_room()
                with limits.queue_slot(self.caller.identity):
                    if step.streams:
                        self.open_stream()
                    step = await runner.run(partial(self._leave_queue, step), queued=True)
            if isinstance(step, Run):
                with runner.lend_thread(when_idle=step.slot.release) as self._release_thread:
                    return await step.run_async(self._end_on_thread)
            return step
        finally:
            self._set_time_limit(None)

    def _start(self, request: HttpRequest) -> Step:
        """On a thread. A run that comes back is to go on asynchronously or, if not begun, queue."""
        if self.stopped:
            raise Stopped
        self.caller = self.transport.identify(request)
        if "requestState" in self.message.params:
            request_state.recognize(self.answers, self.caller, self.message)
        step = self._handle(self)
        if not isinstance(step, Run):
            return step
        self.run_name = step.name
        self._set_time_limit(step.time_limit)
        streams = step.streams and self.caller.can_stream
        place = self._runner.place_for(is_async=step.is_async, streams=streams)
        if place is Place.QUEUE and _is_authorized(step):  # A refusal need not wait.
            return step
        self._run = step
        return step.start() if place is Place.EVENT_LOOP else step.run()

    def _leave_queue(self, run: Run, request: HttpRequest) -> Step:
        if self.stopped and not self.answers.rounds:  # After a question, abandon() ends the call.
            run.fail(Stopped())  # So that it is audited, though it never ran.
        return self._start(request)

    async def _end_on_thread(self, end: Callable[[], JSON]) -> JSON:
        self.release_thread()
        return await self._runner.run(lambda request: end())

    def release_thread(self) -> None:
        self._release_thread()

    async def _wait(self, wait: Callable[[A], Awaitable[T]], argument: A) -> T:
        """Stopping the request ends the wait."""
        self._is_waiting = True
        if self._is_disconnected:
            self.stop(Stop.CANCELLED)
        try:
            await self._runner.rest()
            with Interruptible(self) if self._runner.loop else _NOTHING:
                return await wait(argument)
        finally:
            self._is_waiting = False

    async def _pause(self, later: Later) -> bool:
        self._handle = later.then
        with suppress(limits.Limited), limits.queue_slot(self.caller.identity):
            await self._wait(self._runner.sleep, later.seconds)
            return True
        return False

    async def _recheck_stream(self) -> None:
        assert self._stream is not None
        refresh = self._stream.refresh
        await self._runner.run(lambda request: refresh(self.transport.identify(request)))

    # What a running handler's Context reaches.

    def check_request(self, target: Declaration, arguments: JSON, *, read_only: bool) -> None:
        if isinstance(target, Tool) and target.mirrors:
            self.transport.check_arguments(target, arguments)
        has_state = not request_state.FIELDS.isdisjoint(self.message.params)
        if has_state and not (self.caller.revision.has_sessions or self.answers.rounds):
            request_state.take_up(self.answers, self.caller, self.message, read_only=read_only)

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

    @property
    def cancelled(self) -> bool:
        if (loop := self._runner.loop) and not loop.is_running():
            self.stop(Stop.SHUTDOWN)  # Daphne stops its loop without waiting for any call.
        return self.stopped is not None

    # The ways to stop.

    def stop(self, reason: Stop) -> bool:
        if has_stopped := super().stop(reason):
            Timer(STOP_GRACE, self._abandon)
        return has_stopped

    def disconnected(self) -> None:
        """With sessions, a dropped connection is not a cancellation, so a handler runs on."""
        self._is_disconnected = True
        if self._is_waiting or not self.transport.session_id:
            self.stop(Stop.CANCELLED)

    def shut_down(self, grace: float) -> None:
        """A call gets some seconds to finish. A stream has nothing to finish."""
        self._is_exiting = True
        is_idle = self._stream is not None or (self._is_waiting and grace <= shutdown.GRACE)
        Timer(0 if is_idle else grace, partial(self.stop, Stop.SHUTDOWN))

    def _set_time_limit(self, seconds: float | None) -> None:
        if self._timer is not None:
            if seconds == self._time_limit:
                return
            self._timer.cancel()
        self._timer = None if seconds is None else Timer(seconds, self._time_out)
        self._time_limit = seconds or self._time_limit

    def _time_out(self) -> None:
        stack = format_stack(self._runner.locator, self._runner.task)
        if self.stop(Stop.TIMEOUT) or not self.stopped:  # Or it is stuck after settling.
            name = self._run.name if self._run else self.message.method
            logger.warning("%r is past its %g seconds, at:\n%s", name, self._time_limit, stack)

    def _abandon(self) -> None:
        if (run := self._run) is not None:
            pool.shared().submit(run.abandon)

    # The response.

    @property
    def _effect(self) -> str:
        return self._run.effect_of_stopping if self._run else NO_EFFECT

    def _after_stop(self) -> bytes | None:
        if self.stopped is Stop.CANCELLED:
            return None
        if self._stream is not None:
            return self._encode(self._stream.farewell)
        if not self.is_identified:
            raise Unavailable("The server could not start on the request. Retry in a second.")
        if self.stopped is Stop.SHUTDOWN:
            # Clients and proxies retry a 503 by themselves.
            kind = Unavailable if self._effect == NO_EFFECT else MCPError
            raise kind(f"{self.stopped.value} The call was stopped. {self._effect}")
        return self._failure(
            f"The call timed out after {self._time_limit:g} seconds. {self._effect}"
        )

    def _failure(self, message: str) -> bytes:
        if self.message.method != "tools/call":
            raise MCPError(message)
        return self._encode(error_result(message))

    def _encode(self, result: JSON | Listing) -> bytes:
        self.result = result
        if self._reporter:
            self._reporter.flush()
        return responses.encode(self.caller, self.message, result)


def _is_authorized(run: Run) -> bool:
    try:
        run.authorize()
    except MCPError:
        return False
    return True
