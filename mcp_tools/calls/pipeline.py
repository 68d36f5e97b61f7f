"""One run of one tool, top to bottom. Every way in comes through ToolRun.run() or its async twin.

A tool that asks a question unwinds, and gets a new run, with every check, once the answer is in.
"""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

from asgiref.sync import sync_to_async
from django.utils import timezone

from mcp_tools.calls import failures, handlers, limits, middleware, rehearsal, transactions
from mcp_tools.calls.access import Gate, Refused, recheck
from mcp_tools.calls.audit import Record
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.changes.data import Changes
from mcp_tools.calls.confirmation import confirm
from mcp_tools.calls.state import CallState, Deferred, Interruptible, Stop, Stopped
from mcp_tools.conf import get_settings
from mcp_tools.declarations.handlers import Bound
from mcp_tools.declarations.questions import Pending
from mcp_tools.declarations.results import error_result
from mcp_tools.models.audit import Outcome
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InsufficientScope, MCPError, Unavailable
from mcp_tools.signals import tool_called

RECHECK_AFTER = timedelta(seconds=1)

OnThread = Callable[[Callable[[], JSON]], Awaitable[JSON]]


class ErrorResult(Exception):
    """Carries an isError result out of the transaction, so that it rolls back."""

    def __init__(self, result: JSON) -> None:
        self.result = result


class ToolRun:
    """It ends with a result, or raises Pending, Deferred, Stopped or MCPError."""

    def __init__(self, state: CallState, entry: Entry, arguments: JSON) -> None:
        self.state, self.caller, self.arguments = state, state.caller, arguments
        self.entry, self.tool, self.name = entry, entry.tool, entry.tool.name
        self.context = self.caller.context(state)
        self.record = Record(state, self.name, entry, arguments)
        self.slot = limits.call_slot(self.caller.identity)
        self.time_limit, self.streams = entry.time_limit, self.tool.streaming
        self.middleware = get_settings().CALL_MIDDLEWARE
        self.is_async = self.tool.handler.is_async and middleware.can_await(self.middleware)
        self.shown: Changes | None = None  # What a rehearsal changed.
        self._bound: Bound | None = None
        self._databases = transactions.databases(self.record.is_stored) if entry.is_atomic else []
        self.has_spent = self.has_run = self.has_crashed = False

    def run(self) -> JSON:
        try:
            self.admit()
            with (
                self.record.recording(),
                transactions.atomic(self._databases, self.state, self.name),
            ):
                # In here, as a validator may lock rows or write. Its writes must roll back too.
                with rehearsal.holding_to(self.shown, self) if self.shown else nullcontext():
                    result = self.invoke(self._bound or self.prepare())
                if self.needs_recheck:
                    recheck(self.caller, self.entry, self.effect_of_stopping)
                self.settle(result)
        except BaseException as error:
            return self.fail(error)
        finally:
            self.slot.release()
        return self.succeed(result)

    def start(self) -> "ToolRun | JSON":
        """The blocking steps that come before run_async(), whose caller releases the slot."""
        try:
            self.admit()
        except BaseException as error:
            self.slot.release()
            return self.fail(error)
        return self

    async def run_async(self, on_thread: OnThread) -> JSON:
        assert self._bound is not None
        try:
            with self.record.recording():
                result = await self.run_until_stopped(self._bound)
            self.state.settle()
        except GeneratorExit:
            raise
        except BaseException as error:
            end = partial(self.fail, error)
        else:
            await self.record.save_with_others(result)
            end = partial(self.succeed, result)
        blocks = self.record.blocks or self.has_spent or self.state.stopped
        return await on_thread(end) if blocks else end()

    async def run_until_stopped(self, bound: Bound) -> JSON:
        try:
            with Interruptible(self.state):
                result = await self.invoke_async(bound)
                if self.needs_recheck:
                    await sync_to_async(recheck)(self.caller, self.entry, self.effect_of_stopping)
        except Stopped:
            # Its blocking code runs on, and may write. This waits behind it, on the same thread.
            if self.entry.records_changes and self.state.stopped is not Stop.SHUTDOWN:
                await sync_to_async(lambda: None)()
            raise
        return result

    def admit(self) -> None:
        self.authorize()
        self.state.check_request(self.tool, self.arguments, read_only=self.entry.read_only)
        self.throttle()
        self.record.is_admitted = True
        if self.streams:
            self.state.open_stream()
        if self.entry.is_rehearsed and self.shown is None:
            self.shown = rehearsal.preview(self)
        if not self.entry.is_atomic:
            with self.record.recording():  # A validator may write.
                self._bound = self.prepare()
        if tool_called.receivers:
            self.announce()

    def authorize(self) -> None:
        if reason := Gate(self.caller).refusal(self.entry):
            raise Refused(self.name, reason)
        if not self.entry.is_offered_on(self.caller.revision):
            raise Refused(self.name, "The tool is not offered on this revision.")
        self.caller.require_scope(write=not self.entry.read_only)

    def throttle(self) -> None:
        identity, answers = self.caller.identity, self.state.answers
        limits.throttle_user(identity)
        if self.entry.throttle and not answers.continues_a_call():
            limits.throttle(self.entry.throttle, identity, self.entry.label)
        self.slot.take()

    def prepare(self) -> Bound:
        """Use up the answers, validate, and only then confirm: no one confirms what cannot work."""
        answers = self.state.answers
        answers.begin_run()
        if answers.is_replayable:
            answers.spend()
            self.has_spent = not self.entry.is_atomic  # Or it rolls back with everything else.
        bound = self.tool.handler.contract.bind(self.arguments, self.context)
        if self.entry.confirm:
            confirm(self.state, self.entry, self.arguments, self.shown)
        if self.entry.is_deferred:
            self.approve_or_defer()
        return bound

    def approve_or_defer(self) -> None:
        """Only a worker's run of a stored call gets past this."""
        raise Deferred

    def announce(self) -> None:
        """tool_called is only for a call that will run, and is sent outside its transaction."""
        if self._bound is None:  # So it has to be tried first.
            with transactions.rolled_back(self._databases, self.state, self.name):
                self.prepare()
        if self.state.cancelled:
            raise Stopped
        self.record.announce()

    def invoke(self, bound: Bound) -> JSON:
        self.has_run = True
        if self.middleware:
            result = middleware.run(self, bound)
        else:
            result = handlers.invoke(self.state, bound.run, self.tool.handler.contract.tool_result)
        if result.get("isError"):
            raise ErrorResult(result)
        if self.entry.is_atomic:
            transactions.check_intact()
        return result

    async def invoke_async(self, bound: Bound) -> JSON:
        if self.middleware:
            result = await middleware.run_async(self, bound)
        else:
            result = await handlers.invoke_async(bound.run, self.tool.handler.contract.tool_result)
        if result.get("isError"):
            raise ErrorResult(result)
        return result

    def settle(self, result: JSON) -> None:
        self.state.settle()
        if self.entry.is_atomic:
            self.record.save_in_transaction(result)

    def succeed(self, result: JSON) -> JSON:
        self.record.finish(Outcome.OK, result)
        return result

    def fail(self, error: BaseException) -> JSON:
        error, record = failures.sole_cause(error), self.record
        if self.state.stopped or isinstance(error, Stopped):
            record.finish(Outcome.CANCELLED, detail=(self.state.stopped or Stop.CANCELLED).value)
            raise Stopped
        match error:
            case Pending():
                # After any other failure it stays spent: with no transaction, the work may be done.
                if self.has_spent:
                    self.state.answers.refund()
                record.finish(Outcome.ASKED)
            case Deferred() if self.entry.is_deferrable:
                pass
            case Refused():
                record.finish(Outcome.DENIED, detail=error.reason)
            case InsufficientScope() | Unavailable():
                record.finish(Outcome.DENIED, detail=error.message)
            case MCPError():
                record.finish(Outcome.INVALID, detail=error.message)
            case ErrorResult():
                record.finish(Outcome.ERROR, error.result)
                return error.result
            case _:
                failure = failures.explain(error, self.name)
                result, self.has_crashed = error_result(failure.message), bool(failure.reference)
                record.finish(failure.outcome, result, failure.detail, failure.reference)
                return result
        raise error

    def abandon(self) -> None:
        """From another thread: the call was stopped, and its handler has not noticed."""
        assert self.state.stopped is not None
        self.record.abandon(self.state.stopped.value)

    @property
    def needs_recheck(self) -> bool:
        return self.entry.is_rechecked and timezone.now() - self.caller.checked_at > RECHECK_AFTER

    @property
    def effect_of_stopping(self) -> str:
        if self.tool.read_only:
            return transactions.NO_EFFECT
        return transactions.effect_of_rollback(self._databases)


def find_run(state: CallState, name: str, arguments: JSON) -> ToolRun:
    """Raises Refused if no tool has that name."""
    registry = state.caller.registry
    if (tool := registry.tools.get(name)) is None:
        refusal = Refused(name, "There is no such tool.")
        Record(state, name, None, arguments).finish(Outcome.INVALID, detail=refusal.reason)
        raise refusal
    return ToolRun(state, state.caller.catalog.entry(registry, tool), arguments)
