"""One run of one tool. Every way in comes through ToolRun.run(), or its async twin:

    switch, token and permission → throttle → unit( site pass( validate → confirm →
        approve or defer → call middleware( handler → encode ) → mask ) )

Where there is a site pass, the permission is asked inside it, since it may need the tenant.
A tool that asks a question unwinds, and gets a new run, with every check, once the answer is in.
A batch is one run, whose handler has a run for each of its calls: see run_in_batch().
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property, partial
from typing import TypeVar

from asgiref.sync import sync_to_async
from django.db import transaction
from django.utils import timezone

from mcp_tools.calls import failures, invocation, limits
from mcp_tools.calls.access import Gate, Refused, recheck
from mcp_tools.calls.audit import Record, text_of
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.confirmation import confirm
from mcp_tools.calls.disclosure import Disclosure
from mcp_tools.calls.links import returned_by
from mcp_tools.calls.rehearsal import Diverged, Rehearsal
from mcp_tools.calls.secrets import CallMask
from mcp_tools.calls.state import CallState, Deferred, Interruptible, Stop, Stopped
from mcp_tools.calls.unit import NO_EFFECT, Unit, databases, effect_of_rollback
from mcp_tools.calls.uploads import Uploads
from mcp_tools.changes import comparing
from mcp_tools.changes.data import RowChange
from mcp_tools.changes.recorder import Recorder
from mcp_tools.database import watcher
from mcp_tools.database.transactions import check_intact, configured
from mcp_tools.declarations.handlers import Bound, Target
from mcp_tools.declarations.questions import Pending
from mcp_tools.models.audit import Outcome
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import require_tasks
from mcp_tools.protocol.errors import InsufficientScope, MCPError, Unavailable
from mcp_tools.schemas.choices import Meanings, remembering
from mcp_tools.schemas.results import error_result, with_notice
from mcp_tools.signals import tool_called
from mcp_tools.site.middleware import needs_site_pass
from mcp_tools.threads.coroutines import running_loop

RECHECK_AFTER = timedelta(seconds=1)

T = TypeVar("T")
OnThread = Callable[[Callable[[], JSON]], Awaitable[JSON]]


class ErrorResult(Exception):
    """Carries an isError result out of the unit, so that it is discarded."""

    def __init__(self, result: JSON) -> None:
        self.result = result


@dataclass(frozen=True, kw_only=True)
class Resumption:
    """What a worker brings to its run of a call that was stored."""

    approver: str | None  # None unless the call is approved.
    shown: Rehearsal | None
    expected: list[RowChange]
    reviewed: JSON | None  # The arguments, as the approver saw them.
    meanings: Meanings
    uploads: list[str]  # The ids of those that it held.
    finish: Callable[[JSON], None]  # Stores the result, inside the tool's transaction.


class ToolRun:
    """It ends with a result, or raises Pending, Deferred, Stopped or MCPError."""

    store: Callable[["ToolRun"], JSON] | None = None  # Gives the result of a call that has to wait.
    kept: JSON | None = None  # The result, once what the tool did can no longer be taken back.

    def __init__(
        self, state: CallState, entry: Entry, arguments: JSON, resumed: Resumption | None = None
    ) -> None:
        self.state, self.caller, self.arguments = state, state.caller, arguments
        self.entry, self.tool, self.name = entry, entry.tool, entry.tool.name
        self.time_limit, self.streams = entry.time_limit, self.tool.streaming
        self.has_spent = self.has_run = self.has_crashed = False
        handler = self.tool.handler

        self.gate = Gate(self.caller)
        self.slot = limits.call_slot(self.caller.identity)
        # A relay's arguments hold another tool's, and only that one's schema tells the secrets.
        self.record = Record(state, self.name, entry, {} if self.tool.is_relay else arguments)
        self.databases = (
            databases(self.record.is_stored, every=bool(entry.parts)) if entry.is_atomic else []
        )
        signed_in = self.caller.request.user, self.caller.auth
        self._mask = CallMask(*signed_in) if handler.is_from_site else None
        if self._mask:
            self._mask.logs.append(self.record.note_input)

        self._resumed, self.is_resumed = resumed, resumed is not None
        self._is_for_approval = bool(entry.approval)
        # What a person is shown: a rehearsal, or else the rows that the call is aimed at.
        self.shown = resumed.shown if resumed else None
        self.expected = resumed.expected if resumed else []
        self._for_review: JSON | None = None
        self.meanings = resumed.meanings if resumed else {}  # Of the names among its arguments.
        self.uploads = Uploads(self.caller, resumed.uploads if resumed else None)

        # A worker has no request of its own, so even Django's middleware has to set one up.
        wants_site = self.is_resumed or needs_site_pass()
        self._is_in_site = wants_site and not handler.has_own_request
        needs_thread = self._is_in_site or self._mask or entry.is_deferrable or entry.is_rehearsed
        self.is_async = handler.is_async and not needs_thread and invocation.can_await()

    @property
    def reviewed(self) -> JSON:
        """What a person is shown: Bound.for_review, or its arguments, to which a batch may add."""
        return self.arguments if self._for_review is None else self._for_review

    def run(self) -> JSON:
        try:
            self.admit()
            if self.entry.is_rehearsed and self.shown is None:
                self.shown = self.preview()
            with self.open_unit() as unit:
                result = self.in_site(lambda: self.perform(self.prepare(), unit))
                result = self.conclude(result, unit)
        except BaseException as error:
            return self.fail(error)
        finally:
            self.slot.release()
        return self.succeed(result)

    # The steps of run(), in order. Each is followed by its parts.

    def admit(self) -> None:
        """Limits are counted here, outside the unit, so that a failure does not give them back."""
        self.authorize(with_permission=not self._is_in_site or bool(self.entry.throttle))
        try:
            self.caller.require_scope(write=not self.entry.read_only)
            if self._resumed is None:  # Or it was counted when it was stored.
                if self.tool.background == "required":
                    require_tasks(self.caller.revision, self.caller.client)
                self.state.check_request(self.tool, self.arguments, read_only=self.entry.read_only)
                self.throttle()
            if self.tool.admit:
                self.tool.admit(self)
        except (MCPError, limits.Limited):
            self.authorize()  # No other refusal may tell a hidden tool from a missing one.
            raise

    def authorize(self, *, with_permission: bool = True) -> None:
        gate, entry = self.gate, self.entry
        reason = gate.refusal(entry) if with_permission else gate.switch_refusal(entry)
        if reason:
            raise Refused(self.name, reason)
        if not entry.is_offered_on(self.caller.revision):
            raise Refused(self.name, "The tool is not offered on this revision.")

    def throttle(self) -> None:
        limits.throttle_user(self.caller.identity)
        self.slot.take()  # First, so that a call which finds no room uses up nothing.
        self.count_against(self.entry)

    def count_against(self, entry: Entry, calls: int = 1, *, is_new: bool = False) -> None:
        """A call that asks questions counts in its first round, or the first to know how many."""
        if entry.throttle and (is_new or not self._was_counted):
            limits.throttle_tool(
                entry.throttle,
                self.caller.identity,
                entry.label,
                lambda: self.state.cancelled,
                calls,
            )

    @cached_property
    def _was_counted(self) -> bool:
        return self.state.answers.continues_a_call(lambda: self.state.cancelled)

    def open_unit(self) -> Unit:
        entry, handler = self.entry, self.tool.handler
        unit = Unit(
            self.state,
            self.name,
            self.databases,
            self.record,
            is_read=entry.read_only,
            is_async=handler.is_async,
        )
        if self.shown:
            unit.effects.hold()
        return unit

    def in_site(self, work: Callable[[], T]) -> T:
        try:
            with self._mask or nullcontext():
                return self.caller.in_site(work, always=True) if self._is_in_site else work()
        finally:
            if self._mask:
                self._mask.tell_logs_of(self.arguments)

    def prepare(self) -> Bound:
        """Use up the answers, validate, and only then confirm: no one confirms what cannot work."""
        self._begin()
        if self.state.answers.is_replayable:
            with watcher.only():
                self.state.answers.spend()
            # In a transaction that is open already, it rolls back with everything else.
            self.has_spent = self.tool.handler.is_async or not self.databases
        bound = self._validate()
        if bound.for_review and (self.entry.confirm or self.entry.approval):
            self._for_review = bound.for_review()
        if self.entry.confirm:
            confirm(self.state, self.entry, self.reviewed, self.shown, self.uploads.lines())
        self._approve_or_defer(bound)
        if tool_called.receivers:
            self._announce()
        return bound

    def _begin(self) -> None:
        if self._is_in_site:
            self.authorize()
        self.record.is_admitted = True
        if self.streams:
            self.state.open_stream()
        self.state.answers.begin_run()

    def _validate(self) -> Bound:
        self.context = self.caller.context(self.state)
        with self.uploads, remembering(self.meanings) if self._is_for_approval else nullcontext():
            return self.tool.handler.contract.bind(self.arguments, self.context)

    def _approve_or_defer(self, bound: Bound) -> None:
        entry, resumed = self.entry, self._resumed
        if entry.approval and not (resumed and resumed.approver is not None):
            self.expected = [] if self.shown else self._snapshot(bound)
            raise Deferred
        if entry.is_deferred and not resumed:
            raise Deferred
        if entry.approval and bound.for_review and self._differs_from_what_was_reviewed():
            raise Diverged
        if self.expected:
            present = self._snapshot(bound, lock=True)
            if not comparing.is_unchanged(self.expected, present):
                raise Diverged(present)

    def _differs_from_what_was_reviewed(self) -> bool:
        seen = self._resumed.reviewed if self._resumed else None
        return bool(seen) and seen != Disclosure.of(self.entry, self.reviewed).arguments

    def _snapshot(self, bound: Bound, *, lock: bool = False) -> list[RowChange]:
        targets = list(bound.targets())  # First, as it may make a site pass of its own.
        if not targets:
            return []
        return self.caller.in_site(partial(comparing.snapshot, targets, lock=lock))

    def _announce(self) -> None:
        """What a receiver writes is not the tool's doing, and its failure is not the tool's."""
        if self.state.cancelled:
            raise Stopped
        with watcher.only(), ExitStack() as savepoints:
            for alias in () if self.tool.handler.is_async else self.databases:
                savepoints.enter_context(transaction.atomic(alias))
            self.record.announce()

    def perform(self, bound: Bound, unit: Unit) -> JSON:
        if (shown := self.shown) is None:
            return self._invoke(bound)
        result, real = self._invoke_recorded(bound, unit)
        if not shown.allows(real):
            raise Diverged
        return result

    def _invoke(self, bound: Bound) -> JSON:
        self.has_run = True
        contract = self.tool.handler.contract
        with self.uploads, returned_by(self.tool, self.caller):
            result = invocation.run(self.state, self.tool, self.context, bound)
        if self._mask:
            result = self._mask.result(result, contract.output_schema)
        if result.get("isError"):
            raise ErrorResult(result)
        if self.databases:
            check_intact()
        return result

    def conclude(self, result: JSON, unit: Unit) -> JSON:
        if self.uploads.opened:
            result = self.uploads.noted_in(result, self.entry)
        result = self._with_notice(result, unit.end_reading())
        if not self.databases:
            self.kept = result
        # It stays on the event loop, where it cannot query, only if none was due a moment ago.
        if self._needs_recheck and not (self.is_async and running_loop()):
            recheck(self.caller, self.entry, self.effect_of_stopping)
        finish = partial(self._resumed.finish, result) if self._resumed else None
        self.kept = self._with_notice(result, unit.commit(result, also=finish))
        return self.kept

    @property
    def _needs_recheck(self) -> bool:
        return self.entry.is_rechecked and timezone.now() - self.caller.checked_at > RECHECK_AFTER

    def _with_notice(self, result: JSON, notice: str) -> JSON:
        schema = self.tool.handler.contract.output_schema
        return with_notice(result, notice, schema) if notice else result

    # How it ends.

    def succeed(self, result: JSON) -> JSON:
        self.record.finish(Outcome.OK, result)
        return result

    def fail(self, error: BaseException) -> JSON:
        error, record = failures.sole_cause(error), self.record
        if self.state.stopped or isinstance(error, Stopped):
            record.finish(Outcome.CANCELLED, detail=self.state.why_stopped)
            raise Stopped
        match error:
            case Pending():
                # After any other failure it stays spent: with no transaction, the work may be done.
                if self.has_spent:
                    self.state.answers.refund()
                record.finish(Outcome.ASKED)
            case Deferred() if self.store:
                return self.store(self)
            case Deferred() if self._resumed:
                pass
            case Diverged() if self._resumed and self.entry.approval:
                try:
                    self.shown = self.preview() if self.shown else None
                except BaseException as other:
                    return self.fail(other)
                self.expected = error.expected
                raise Deferred from error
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
                failure = self.explain(error)
                result, self.has_crashed = error_result(failure.message), bool(failure.reference)
                record.finish(failure.outcome, result, failure.detail, failure.reference)
                return result
        raise error

    def explain(self, error: BaseException) -> failures.Failure:
        if isinstance(error, ErrorResult):
            return failures.Failure(Outcome.ERROR, text_of(error.result))
        failure = failures.explain(failures.sole_cause(error), self.name)
        return replace(failure, message=self._mask.text(failure.message)) if self._mask else failure

    def abandon(self) -> None:
        """From another thread: the call was stopped, and its handler has not noticed."""
        self.record.abandon(self.state.why_stopped)

    @property
    def effect_of_stopping(self) -> str:
        return NO_EFFECT if self.entry.read_only else effect_of_rollback(self.databases)

    # Rehearsing.

    def preview(self) -> Rehearsal:
        """It runs twice, since whatever differs between the two will differ in the real run too."""
        record = Record(self.state, self.name, self.entry, self.arguments)
        result, first = self._rehearse()
        first.let_the_clock_move()
        _, second = self._rehearse(after=first)
        record.is_admitted = True
        record.finish(Outcome.REHEARSED, result)
        return first.beside(second, earlier=self.shown)

    def rehearse(self) -> JSON:
        """Takes the place of run() for someone who only wants to see. It leaves `shown`."""
        self.record.is_rehearsal = True
        try:
            self.admit()
            result, self.shown = self._rehearse()
            self.state.settle()
        except BaseException as error:
            return self.fail(error)
        finally:
            self.slot.release()
        return self.succeed(result)

    def _rehearse(self, after: Rehearsal | None = None) -> tuple[JSON, Rehearsal]:
        """Raises whatever the real run would. It is discarded, so no commit hook runs."""
        has_run = self.has_run

        def work() -> tuple[JSON, Rehearsal]:
            self._begin()
            if after:
                after.skip_its_keys()
            return self._invoke_recorded(self._validate(), unit)

        self.state.is_rehearsing = True
        try:
            with Unit(self.state, self.name, configured()) as unit:
                unit.effects.hold()
                return self.in_site(work)
        finally:
            self.state.is_rehearsing, self.has_run = False, has_run

    def _invoke_recorded(self, bound: Bound, unit: Unit) -> tuple[JSON, Rehearsal]:
        """A rehearsal and the real run are recorded alike, so that they can be compared."""
        scrub = Disclosure.of(self.entry, self.arguments).scrub
        with Recorder(is_async=self.tool.handler.is_async, scrub=scrub) as recorder:
            result = self._invoke(bound)
        return result, Rehearsal.of(recorder.changes(), unit.effects.mail, unit.began)

    # The same steps for an async tool, with only its handler on the event loop.

    def start(self) -> JSON | None:
        """The blocking steps that come before run_async(), whose caller releases the slot.

        It gives a result only if the run has ended already.
        """
        try:
            self.admit()
            self._unit = unit = self.open_unit()
            with unit.watching(), ExitStack() as unless_handed_on:
                unless_handed_on.callback(unit.discard)
                self._bound = self.prepare()
                if not unit.has_begun:
                    unless_handed_on.pop_all()
                    return None
                # A validator wrote, and its transaction cannot leave this thread.
                result = self.conclude(self.perform(self._bound, unit), unit)
        except BaseException as error:
            self.slot.release()
            return self.fail(error)
        self.slot.release()
        return self.succeed(result)

    async def run_async(self, on_thread: OnThread) -> JSON:
        try:
            with self._unit.watching():
                result = await self._perform_async(self._bound, self._unit)
        except GeneratorExit:
            raise
        except BaseException as error:
            end = partial(self.fail, error)
        else:
            await self.record.save_with_others(result)
            end = partial(self.succeed, result)
        blocks = self.record.blocks or self.has_spent or self.state.stopped
        return await on_thread(end) if blocks else end()

    async def _perform_async(self, bound: Bound, unit: Unit) -> JSON:
        try:
            with Interruptible(self.state):
                result = await self._invoke_async(bound)
            conclude = partial(self.conclude, result, unit)
            return await unit.end_async(conclude, succeeded=True, blocks=self._needs_recheck)
        except GeneratorExit:
            raise
        except BaseException as error:
            await unit.end_async(unit.discard, succeeded=False)
            may_write_on = self.entry.records_changes and not self.databases
            if isinstance(error, Stopped) and may_write_on and self.state.stopped != Stop.SHUTDOWN:
                await sync_to_async(lambda: None)()  # Behind its blocking code, on that thread.
            raise

    async def _invoke_async(self, bound: Bound) -> JSON:
        with self.uploads, returned_by(self.tool, self.caller):
            result = await invocation.run_async(self.state, self.tool, self.context, bound)
        if result.get("isError"):
            raise ErrorResult(result)
        return result

    # For the tools that lead to other calls.

    def destination(self) -> "ToolRun | JSON":
        """What a client's call comes to: this run, unless its tool is a relay.

        A relay's handler gives a function of this run, which gives the next run or a result. Only
        a refusal of the relay itself is audited.
        """
        if not self.tool.is_relay:
            return self
        try:
            self.authorize()
            lead_on: Callable[[ToolRun], ToolRun | JSON] = self._validate().run()
        except Exception as error:
            return self.fail(error)
        found = lead_on(self)
        return found.destination() if isinstance(found, ToolRun) else found

    def part(self, state: CallState, entry: Entry, arguments: JSON) -> "ToolRun":
        """The run of one call in this batch."""
        part = ToolRun(state, entry, arguments, self._resumed)
        if part._mask:
            part._mask.logs.append(self.record.note_input)
        part.gate, part.uploads = self.gate.again(), self.uploads
        part.meanings, part._is_for_approval = self.meanings, self._is_for_approval
        return part

    def run_in_batch(self) -> JSON:
        """Takes the place of run(). The batch has its limits counted, its consent and its row."""
        self.authorize(with_permission=not self._is_in_site)
        with Unit.within(self.state, self.entry) as unit:
            result = self.in_site(lambda: self._invoke(self._begin_and_validate()))
            result = self._with_notice(result, unit.end_reading())
            unit.commit(result)
        return result

    def check_in_batch(self, *, with_targets: bool) -> list[Target]:
        """Only validate, ahead of the batch's confirmation or approval."""
        with Unit.within(self.state, self.entry):
            bound = self.in_site(self._begin_and_validate)
            return list(bound.targets()) if with_targets else []

    def _begin_and_validate(self) -> Bound:
        self._begin()
        return self._validate()


def find_run(state: CallState, name: str, arguments: JSON) -> ToolRun:
    """Raises Refused if no tool has that name."""
    catalog, registry = state.caller.catalog, state.caller.registry
    if (tool := registry.find_tool(name)) is None:
        refusal = Refused(name, "There is no such tool.")
        Record(state, name, None, arguments).finish(Outcome.INVALID, detail=refusal.reason)
        raise refusal
    return ToolRun(state, catalog.entry_for(registry, tool, arguments), arguments)
