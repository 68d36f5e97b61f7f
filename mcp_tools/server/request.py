"""The life of one JSON-RPC request: its rounds, its waits and the ways in which it can stop.

A round identifies the caller, finds the method and runs its handler. After a question the next
round starts afresh, so a token revoked or a tool disabled while the user was thinking still counts.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import TypeVar

from django.http import HttpRequest

from mcp_tools.calls import failures, limits
from mcp_tools.calls.state import Interruptible, Stop, Stopped
from mcp_tools.calls.unit import NO_EFFECT
from mcp_tools.conf import get_settings
from mcp_tools.declarations.questions import Pending
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import MCPError, Unavailable
from mcp_tools.protocol.headers import TARGETS
from mcp_tools.protocol.messages import Request
from mcp_tools.schemas.results import error_result
from mcp_tools.server import responses, shutdown
from mcp_tools.server.dispatch import Handle, dispatch
from mcp_tools.server.exchange import Exchange, Later, Result
from mcp_tools.server.repeats import Delivery
from mcp_tools.server.runners import Runner, format_stack
from mcp_tools.server.steps import Ready, Step
from mcp_tools.server.transports import Outbox, Transport
from mcp_tools.sessions import Watch
from mcp_tools.threads.timers import Timer

T = TypeVar("T")

STOP_GRACE = 1  # Seconds that a stopped handler has to end, before its row is written for it.

_NOTHING: AbstractContextManager[None] = nullcontext()
_NO_STEP = Step()

logger = logging.getLogger("mcp_tools")


class MCPRequest:
    _step = _NO_STEP  # The latest to have started on some work, which a stop would cut short.
    _timer: Timer | None = None  # Set for the length of a round.
    _time_limit: float | None = None
    _is_waiting = _is_disconnected = _is_exiting = False

    def __init__(
        self,
        message: Request,
        transport: Transport,
        runner: Runner,
        outbox: Outbox,
        handle: Handle = dispatch,
    ) -> None:
        self.exchange = Exchange(message, transport, outbox, runner.loop)
        self.delivery = Delivery(runner.loop)
        self._runner, self._handle = runner, handle

    async def respond(self) -> bytes | None:
        """The response, or None if the request was cancelled. Raises MCPError."""
        exchange = self.exchange
        exchange.on_stop = self._abandon_soon
        with self._span(), self._cancellations():
            try:
                body = self._encode(await self._converse())
                await self._before_exit()
                return body
            except Stopped:
                await self._before_exit()
                return None if exchange.stopped is Stop.CANCELLED else self._encode(self._stopped())
            except MCPError as error:
                await self._step.end_question(self._runner, error.message)
                raise
            except Exception as error:
                failure = failures.as_protocol_error(error, exchange.message.method)
                await self._step.end_question(self._runner, failure.message)
                raise failure from None
            finally:
                exchange.on_stop = None  # It refers back, so both would wait for the collector.

    async def _converse(self) -> Result:
        while True:
            try:
                step = await self._runner.until_stopped(self._round(), self.exchange)
                break
            except Later as later:
                if not await self._pause(later):
                    return later.otherwise
                continue
            except Pending as pending:
                questions = self.exchange.answers.pose(self.exchange.caller, pending)
            if result := await self._ask(questions):
                return result
        return await step.outcome(self._runner, self._wait)

    # A round.

    async def _round(self) -> Step:
        self._set_time_limit(get_settings().TIMEOUT)
        try:
            step = await self._runner.run(self._start)
            if step.is_queued:
                step = await self._queue(step)
            await step.finish(self._runner)
            return step
        finally:
            self._set_time_limit(None)
            await self.delivery.end_round(self._runner)

    def _start(self, request: HttpRequest) -> Step:
        """On a thread."""
        exchange = self.exchange
        if exchange.stopped:
            raise Stopped
        exchange.caller = exchange.transport.identify(request)
        if "requestState" in exchange.message.params:
            responses.recognize_state(exchange.answers, exchange.caller, exchange.message)
        step = self._handle(exchange)
        self._set_time_limit(step.time_limit)
        step.place(self._runner, self.delivery)
        if not (step.is_ready or step.is_queued):
            self._step = step
            step.start()
        return step

    async def _queue(self, step: Step) -> Step:
        """Wait for a thread, and then start afresh."""
        exchange = self.exchange
        is_first_round = not exchange.answers.rounds

        def start(request: HttpRequest) -> Step:
            if exchange.stopped and is_first_round:  # After a question, abandon() ends the call.
                step.drop_from_queue()
            return self._start(request)

        if is_first_round:  # A call that may have acted cannot be told to retry.
            self._runner.check_room()
        with limits.queue_slot(exchange.caller.identity):
            step.enter_queue()
            return await self._runner.run(start, queued=True)

    # Between rounds.

    async def _ask(self, questions: dict[str, JSON]) -> JSON | None:
        """Get the answers, or else give the result with which the request ends."""
        exchange, caller = self.exchange, self.exchange.caller
        if (ask := exchange.transport.asker(caller, exchange.outbox)) is None:
            state = responses.seal_state(exchange.answers, caller, exchange.message)
            return responses.input_required(questions, state)
        try:
            with limits.question_slot(caller.identity):
                exchange.answers.receive(await self._wait(partial(ask, questions)))
            return None
        except limits.Limited as error:
            reason = f"{error} Or answer one of them. {self.effect_of_stopping}"
        except TimeoutError:
            reason = f"The user did not answer within {get_settings().ASK_TIMEOUT:g} seconds."
        await self._step.end_question(self._runner, reason)
        return self._failure(reason)

    async def _pause(self, later: Later) -> bool:
        if then := later.then:
            self._handle = lambda exchange: Ready(then(exchange))
        with suppress(limits.Limited), limits.queue_slot(self.exchange.caller.identity):
            await self._wait(partial(self._runner.sleep, later.seconds))
            return True
        return False

    async def _wait(self, wait: Callable[[], Awaitable[T]]) -> T:
        """Stopping the request ends the wait."""
        self._is_waiting = True
        if self._is_disconnected:
            self.exchange.stop(Stop.CANCELLED)
        try:
            await self._runner.rest()
            with Interruptible(self.exchange) if self._runner.loop else _NOTHING:
                return await wait()
        finally:
            self._is_waiting = False

    # The ways to stop.

    def cancel(self) -> None:
        """From any thread. If it is too late to stop the call, its reply will still be ignored."""
        self.delivery.lose()
        self.exchange.stop(Stop.CANCELLED)

    def disconnected(self) -> None:
        """With sessions, a dropped connection is not a cancellation, so a handler runs on."""
        self._is_disconnected = True
        if self._is_waiting or not self.exchange.transport.session_id:
            self.exchange.stop(Stop.CANCELLED)

    def shut_down(self, grace: float) -> None:
        """A call gets some seconds to finish. A stream has nothing to finish."""
        self._is_exiting = True
        is_idle = self._step.farewell is not None or (self._is_waiting and grace <= shutdown.GRACE)
        Timer(0 if is_idle else grace, partial(self.exchange.stop, Stop.SHUTDOWN))

    @property
    def effect_of_stopping(self) -> str:
        return self._step.effect_of_stopping

    def _cancellations(self) -> AbstractContextManager[None]:
        message, session_id = self.exchange.message, self.exchange.transport.session_id
        if session_id and message.id is not None and message.method in TARGETS:
            return Watch(session_id, message.id, self.cancel)
        return _NOTHING

    def _set_time_limit(self, seconds: float | None) -> None:
        if self._timer is not None:
            if seconds == self._time_limit:
                return
            self._timer.cancel()
        self._timer = None if seconds is None else Timer(seconds, self._time_out)
        self._time_limit = seconds or self._time_limit

    def _time_out(self) -> None:
        exchange, stack = self.exchange, format_stack(self._runner.locator, self._runner.task)
        if exchange.stop(Stop.TIMEOUT) or not exchange.stopped:  # Or it is stuck after settling.
            name = exchange.run_name or exchange.message.method
            logger.warning("%r is past its %g seconds, at:\n%s", name, self._time_limit, stack)

    def _abandon_soon(self) -> None:
        Timer(STOP_GRACE, lambda: self._step.abandon())

    async def _before_exit(self) -> None:
        if self._runner.loop and (self._is_exiting or self.exchange.stopped is Stop.SHUTDOWN):
            await self._step.before_exit()
            await self.delivery.before_exit()

    # The response.

    def _stopped(self) -> JSON:
        effect = self.effect_of_stopping
        if self._step.farewell is not None:
            return self._step.farewell
        if not self.exchange.is_identified:
            raise Unavailable("The server could not start on the request. Retry in a second.")
        if self.exchange.stopped is Stop.SHUTDOWN:
            # Clients and proxies retry a 503 by themselves.
            kind = Unavailable if effect == NO_EFFECT else MCPError
            raise kind(f"{Stop.SHUTDOWN.value} The call was stopped. {effect}")
        return self._failure(f"The call timed out after {self._time_limit:g} seconds. {effect}")

    def _failure(self, message: str) -> JSON:
        if self.exchange.message.method != "tools/call":
            raise MCPError(message)
        return error_result(message)

    def _encode(self, result: Result) -> bytes:
        self.exchange.end_with(result)
        return responses.encode(self.exchange.caller, self.exchange.message, result)

    def _span(self) -> AbstractContextManager[None]:
        if not (get_settings().TRACING and self._handle is dispatch):
            return _NOTHING
        from mcp_tools.server.tracing import span_of  # OpenTelemetry is optional.

        return span_of(self.exchange)
