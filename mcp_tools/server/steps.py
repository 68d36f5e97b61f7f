"""What a method leads to: a result that is ready, a run of the project's code, or a stream.

MCPRequest takes each through the same stages, and each does nothing at those it has no use for.
"""

from collections.abc import Awaitable, Callable
from functools import partial

from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.calls.reads import Read
from mcp_tools.calls.state import Stop, Stopped
from mcp_tools.calls.unit import NO_EFFECT
from mcp_tools.conf import get_settings
from mcp_tools.database import wait_for_backlog
from mcp_tools.models import StoredCall
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import MCPError
from mcp_tools.server import tasks
from mcp_tools.server.exchange import Exchange, Result
from mcp_tools.server.repeats import Delivery
from mcp_tools.server.runners import Place, Runner
from mcp_tools.server.streams import Stream
from mcp_tools.stored import submission
from mcp_tools.threads import pool

Wait = Callable[[Callable[[], Awaitable[JSON]]], Awaitable[JSON]]


class Step:
    result: Result
    is_ready = is_queued = False
    farewell: JSON | None = None  # The result if it is stopped, where that is no failure.

    @property
    def time_limit(self) -> float | None:
        return get_settings().TIMEOUT

    # The stages, in order.

    def place(self, runner: Runner, delivery: Delivery) -> None:
        """On the thread that identified the caller. It may set `is_queued`, and go no further."""

    def start(self) -> None:
        """On that same thread."""

    async def finish(self, runner: Runner) -> None:
        """The rest of the round, within its time limit."""

    async def outcome(self, runner: Runner, wait: Wait) -> Result:
        """After the round, so with no time limit."""
        return self.result

    # If it has to queue, or is cut short.

    def enter_queue(self) -> None:
        pass

    def drop_from_queue(self) -> None:
        pass

    @property
    def effect_of_stopping(self) -> str:
        return NO_EFFECT

    def abandon(self) -> None:
        """From any thread: it was stopped a while ago, and its handler may never return."""

    async def end_question(self, runner: Runner, reason: str) -> None:
        """No round will follow, whatever it has asked."""

    async def before_exit(self) -> None:
        """After a signal, uvicorn waits for open requests, but runs no atexit hooks."""


class Ready(Step):
    is_ready = True

    def __init__(self, result: Result) -> None:
        self.result = result


class Listening(Step):
    def __init__(self, exchange: Exchange, stream: Stream) -> None:
        self._transport, self._stream, self.farewell = exchange.transport, stream, stream.farewell

    async def outcome(self, runner: Runner, wait: Wait) -> Result:
        return await wait(partial(self._stream.serve, partial(self._recheck, runner)))

    async def _recheck(self, runner: Runner) -> None:
        await runner.run(lambda request: self._stream.refresh(self._transport.identify(request)))


class Running(Step):
    """A sync handler takes one hop to a thread, for every stage from identify to audit."""

    def __init__(self, exchange: Exchange, run: ToolRun | Read) -> None:
        self._exchange, self._run = exchange, run
        self._result: JSON | None = None
        exchange.run_name = run.name

    @property
    def time_limit(self) -> float | None:
        return self._run.time_limit

    def place(self, runner: Runner, delivery: Delivery) -> None:
        streams = self._run.streams and self._exchange.caller.can_stream
        self._place = runner.place_for(is_async=self._run.is_async, streams=streams)
        # A refusal need not wait.
        self.is_queued = self._place is Place.QUEUE and self._is_authorized()

    def start(self) -> None:
        self._result = self._run.start() if self._place is Place.EVENT_LOOP else self._run.run()

    async def finish(self, runner: Runner) -> None:
        exchange, run = self._exchange, self._run

        async def end_on_thread(end: Callable[[], JSON]) -> JSON:
            exchange.release_thread()
            return await runner.run(lambda request: end())

        if self._result is None:
            with runner.lend_thread(when_idle=run.slot.release) as exchange.give_thread_back:
                self._result = await run.run_async(end_on_thread)
        self.result = self._result

    def enter_queue(self) -> None:
        if self._run.streams:
            self._exchange.open_stream()

    def drop_from_queue(self) -> None:
        self._run.fail(Stopped())  # So that it is audited, though it never ran.

    @property
    def effect_of_stopping(self) -> str:
        return self._run.effect_of_stopping

    def abandon(self) -> None:
        pool.shared().submit(self._run.abandon)

    async def before_exit(self) -> None:
        if self._exchange.stopped is Stop.SHUTDOWN:
            await pool.on_pool(self._run.abandon)
        await pool.on_pool(wait_for_backlog)

    def _is_authorized(self) -> bool:
        try:
            self._run.authorize()
        except MCPError:
            return False
        return True


class Calling(Running):
    _run: ToolRun

    def place(self, runner: Runner, delivery: Delivery) -> None:
        exchange, run, self._delivery = self._exchange, self._run, delivery

        def reply(call: StoredCall) -> JSON:
            delivery.stored(call)
            return tasks.reply_to_call(exchange, call, wait=tasks.FIRST_WAIT)

        if run.entry.is_deferrable:
            run.store = partial(submission.store, reply=reply)
        delivery.expect(exchange, run)
        super().place(runner, delivery)

    def start(self) -> None:
        self._result = self._delivery.replay(self._exchange)
        if self._result is None:
            super().start()

    async def end_question(self, runner: Runner, reason: str) -> None:
        if (record := self._run.record).is_asking:
            await runner.run(lambda request: record.end_question(reason))
