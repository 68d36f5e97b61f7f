"""One run of a stored call: claim it, check everything again, run it, and store how it ended."""

import json
from functools import partial
from typing import Any

from pydantic_core import to_json

from mcp_tools.calls import callers
from mcp_tools.calls.access import Gate, Refused
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.pipeline import Resumption, ToolRun
from mcp_tools.calls.rehearsal import Diverged
from mcp_tools.calls.state import CallState, Deferred, Stop, Stopped
from mcp_tools.calls.unit import NO_EFFECT
from mcp_tools.conf import get_settings
from mcp_tools.database.rows import require_tables
from mcp_tools.declarations.questions import Pending
from mcp_tools.models import StoredCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.stored import RETURNED_ERROR, Status
from mcp_tools.protocol import JSON, numbers
from mcp_tools.protocol.errors import MCPError
from mcp_tools.site.middleware import needs_site_pass
from mcp_tools.stored import approvals, lifecycle, recovery, submission, tracing
from mcp_tools.text import storable
from mcp_tools.threads.timers import Timer

HANG_GRACE = 5
DIVERGED = "It was approved, but what it would change was by then no longer as shown."
ANSWERED = "It was approved, but has since been given answers that were not shown."


class CannotRun(Exception):
    """Something that the call needs has gone while it waited."""


def run(call_id: str) -> None:
    """It does nothing unless the call is queued, so a message may be delivered twice."""
    require_tables()
    if call := StoredCall.of_every_tenant().filter(pk=call_id, status=Status.QUEUED).first():
        with call.in_own_tenant(), tracing.span_of(call):
            _run(call)


def why_it_cannot_run(call: StoredCall) -> str:
    """As far as its tool, its credential and its user's access tell, or else ""."""
    try:
        return _restore(call).refusal()
    except CannotRun as error:
        return str(error)


def _run(call: StoredCall) -> None:
    try:
        stored_run = _restore(call)
    except CannotRun as error:
        message = f"{error} {lifecycle.effect_of_ending(call)}"
        lifecycle.end(call, Status.FAILED, Outcome.DENIED, message)
        return
    # A run ends itself at its time limit. The row expires a little later, in case it has hung.
    limit = stored_run.time_limit and stored_run.time_limit + HANG_GRACE
    if lifecycle.move(call, Status.RUNNING, expires_at=lifecycle.after(limit)):
        stored_run.run_to_rest()


def _restore(call: StoredCall) -> "StoredRun":
    registry = approvals.registry_of(call)
    if registry is None or (tool := registry.find_tool(call.tool)) is None:
        raise CannotRun("The tool was removed while the call waited.")
    if not call.caller:
        raise CannotRun("The site's SECRET_KEY was changed while the call waited. Call it again.")
    if (caller := callers.load(call.caller, registry)) is None:
        raise CannotRun("The call's token or its user is no longer valid.")
    if not call.tenant:
        caller.enter_tenant()
    arguments = numbers.decode(call.arguments.encode())
    entry = caller.catalog.entry_for(registry, tool, arguments)
    is_offered = entry.is_offered_on(caller.revision)
    if not is_offered or call.fingerprint not in ("", submission.fingerprint(entry.tool)):
        raise CannotRun("The tool was changed while the call waited. Call it again.")
    state = StoredState()
    state.caller = caller
    state.answers.load(json.loads(call.answers))
    state.answers.receive(_replies(call))
    return StoredRun(state, entry, call, arguments)


def _replies(call: StoredCall) -> dict[str, JSON | None]:
    """Those that no run has seen yet, by the keys that the handler knows."""
    replies = json.loads(call.replies or "{}")
    return {key.partition("-")[2]: reply for key, reply in replies.items()}


class StoredState(CallState):
    """Its client is elsewhere, so progress is kept for whoever looks."""

    report = ""

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        count = f"{done:,}" if total is None else f"{done:,} of {total:,}"
        self.report = storable(f"{message} ({count})" if message else count)

    def defer(self) -> None:
        pass  # It is in the background already.


class StoredRun:
    """A worker's claim on a call, from taking it up until it ends or has to wait."""

    def __init__(self, state: StoredState, entry: Entry, call: StoredCall, arguments: JSON) -> None:
        self._state, self._call = state, call
        timeout = entry.tool.timeout  # -1 if the tool sets none.
        self.time_limit = get_settings().BACKGROUND_TIMEOUT if timeout == -1 else timeout
        self._claim = 0  # The version of the row for as long as this run has it.
        self._note = ""  # Why it needs approval once more.
        is_approved = approvals.is_approved(call, entry.approval or call.permission)
        if entry.approval and is_approved and submission.data_in(_replies(call).values()):
            is_approved, self._note = False, ANSWERED
        resumed = Resumption(
            approver=call.approver if is_approved else None,
            shown=approvals.rehearsal_of(call) if is_approved else None,
            expected=json.loads(call.expected) if is_approved and call.expected else [],
            reviewed=call.inputs.get("arguments"),
            meanings=call.inputs.get("names", {}),
            uploads=call.uploads.split(),
            finish=self._finish,
        )
        self._run = ToolRun(state, entry, arguments, resumed)
        record = self._run.record
        record.is_admitted, record.can_lapse, record.approver = True, False, resumed.approver or ""

    def refusal(self) -> str:
        gate, entry = Gate(self._state.caller), self._run.entry
        # The site's middleware cannot run for the caller inside someone else's request.
        return gate.switch_refusal(entry) if needs_site_pass() else gate.refusal(entry)

    def run_to_rest(self) -> None:
        call, state, run = self._call, self._state, self._run
        self._claim = call.version
        timer = Timer(self.time_limit or float("inf"), partial(state.stop, Stop.TIMEOUT))
        try:
            with recovery.beating(call, state, lambda: run.record.scrub(state.report)):
                result = run.run()
        except Pending as pending:
            self._ask(pending)
        except Deferred as deferral:
            self._await_approval(
                DIVERGED if isinstance(deferral.__cause__, Diverged) else self._note
            )
        except Stopped:
            if state.stopped is Stop.TIMEOUT:
                message = f"The call timed out after {self.time_limit:g} seconds."
                self._move(Status.FAILED, message=f"{message} {run.effect_of_stopping}")
        except Refused as error:
            effect = run.effect_of_stopping if call.has_run else NO_EFFECT
            self._move(
                Status.FAILED, message=f"The call may no longer run. {error.reason} {effect}"
            )
        except MCPError as error:
            message = storable(run.record.scrub(error.message))
            self._move(Status.FAILED, message=message, result=json.dumps(error.as_json()))
        else:
            if run.has_crashed:
                message = run.record.scrub(result["content"][0]["text"])
                self._move(Status.FAILED, message=storable(message))
            elif result.get("isError"):
                self._move(Status.FINISHED, result=_dumped(result), message=RETURNED_ERROR)
        finally:
            timer.cancel()

    def _finish(self, result: JSON) -> None:
        masked = json.dumps(numbers.with_digits(self._run.record.masked_arguments))
        # If the call was cancelled, or given to another worker, this is what rolls its writes back.
        if not self._move(Status.FINISHED, result=_dumped(result), masked_arguments=masked):
            raise Stopped

    def _ask(self, pending: Pending) -> None:
        answers = self._state.answers
        posed = answers.pose(self._state.caller, pending)
        # The Tasks extension allows a key only once in a task's life.
        questions = {f"{answers.rounds}-{key}": question for key, question in posed.items()}
        self._wait(Status.INPUT_REQUIRED, questions=json.dumps(questions))

    def _await_approval(self, note: str) -> None:
        self._run.record.finish(Outcome.WAITING, detail=note)
        shown = submission.for_approver(self._run)
        if self._wait(Status.AWAITING_APPROVAL, message=note, approver="", seal="", **shown):
            approvals.announce(self._call)

    def _wait(self, status: Status, **values: Any) -> bool:
        answers = json.dumps(numbers.with_digits(self._state.answers.dump()))
        has_run = self._call.has_run or self._run.has_run
        return self._move(status, answers=answers, replies="", has_run=has_run, **values)

    def _move(self, status: Status, **values: Any) -> bool:
        self._call.version = self._claim  # A move that was rolled back has left another here.
        return lifecycle.move(self._call, status, **values)


def _dumped(result: JSON) -> str:
    return to_json(result, ensure_ascii=True).decode()
