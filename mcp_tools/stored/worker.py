"""One run of a stored call: claim it, check everything again, run it, and store how it ended."""

import json
from functools import partial
from typing import Any

from django.conf import settings
from django.urls import get_resolver
from pydantic_core import to_json

from mcp_tools.calls import transactions
from mcp_tools.calls.access import Refused
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.redaction import storable
from mcp_tools.calls.rehearsal import Diverged
from mcp_tools.calls.state import CallState, Deferred, Stop, Stopped
from mcp_tools.conf import get_settings
from mcp_tools.declarations.questions import Pending
from mcp_tools.declarations.registry import by_key
from mcp_tools.models import StoredCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.stored import Status
from mcp_tools.protocol import JSON, numbers
from mcp_tools.protocol.errors import MCPError
from mcp_tools.stored import approvals, callers, heartbeats, lifecycle, reviews
from mcp_tools.stored.fingerprints import fingerprint
from mcp_tools.stored.runs import RunInSite
from mcp_tools.threads.timers import Timer

HANG_GRACE = 5
DIVERGED = "It was approved, but would by then have changed other rows than were shown."
ANSWERED = "It was approved, but has since been given answers that were not shown."


class CannotRun(Exception):
    """Something that the call needs has gone while it waited."""


def run(call_id: str) -> None:
    """It does nothing unless the call is queued, so a message may be delivered twice."""
    call = lifecycle.fetch(call_id)
    if call is None or call.status != Status.QUEUED:
        return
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
    if getattr(settings, "ROOT_URLCONF", None):
        _ = get_resolver().url_patterns  # A registry may be made there.
    registry = by_key.get(call.registry)
    if registry is None or (tool := registry.tools.get(call.tool)) is None:
        raise CannotRun("The tool was removed while the call waited.")
    if (caller := callers.load(call.caller, registry)) is None:
        raise CannotRun("The call's token or its user is no longer valid.")
    entry = caller.catalog.entry(registry, tool)
    if not entry.is_offered_on(caller.revision) or fingerprint(tool) != call.fingerprint:
        raise CannotRun("The tool was changed while the call waited. Call it again.")
    state = StoredState()
    state.caller = caller
    state.answers.load(json.loads(call.answers))
    state.answers.receive(_replies(call))
    return StoredRun(state, entry, call)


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


class StoredRun(RunInSite):
    state: StoredState
    _note = ""  # Why it needs approval once more.

    def __init__(self, state: StoredState, entry: Entry, call: StoredCall) -> None:
        super().__init__(state, entry, numbers.decode(call.arguments.encode()))
        self.call = call
        timeout = entry.tool.timeout  # -1 if the tool sets none.
        self.time_limit = get_settings().BACKGROUND_TIMEOUT if timeout == -1 else timeout
        self._claim = 0  # The version of the row for as long as this run has it.
        self._is_approved = approvals.is_approved(call, entry.approval or call.permission)
        if entry.approval and self._is_approved and reviews.data_in(_replies(call).values()):
            self._is_approved, self._note = False, ANSWERED
        self.record.is_admitted, self.record.can_lapse = True, False
        if self._is_approved:
            self.record.approver = call.approver
            self.shown = json.loads(call.rehearsal) if call.rehearsal else None

    def run_to_rest(self) -> None:
        """Run until the call ends, or has to wait for someone."""
        call, state = self.call, self.state
        self._claim = call.version
        timer = Timer(self.time_limit or float("inf"), partial(state.stop, Stop.TIMEOUT))
        try:
            with heartbeats.beating(call, state, lambda: state.report):
                result = self.run()
        except Pending as pending:
            self._ask(pending)
        except Deferred:
            self._await_approval()
        except Stopped:
            if state.stopped is Stop.TIMEOUT:
                message = f"The call timed out after {self.time_limit:g} seconds."
                self._move(Status.FAILED, message=f"{message} {self.effect_of_stopping}")
        except Refused as error:
            message = f"The call may no longer run. {error.reason} {self._effect_so_far}"
            self._move(Status.FAILED, message=message)
        except MCPError as error:
            message = storable(error.message)
            self._move(Status.FAILED, message=message, result=json.dumps(error.as_json()))
        else:
            if self.has_crashed:
                self._move(Status.FAILED, message=storable(result["content"][0]["text"]))
            elif result.get("isError"):
                self._move(Status.FINISHED, result=_dumped(result))
        finally:
            timer.cancel()

    def throttle(self) -> None:
        pass  # The call was counted when it was stored.

    def approve_or_defer(self) -> None:
        if self.entry.approval and not self._is_approved:
            raise Deferred

    def fail(self, error: BaseException) -> JSON:
        if isinstance(error, Diverged) and self.entry.approval and not self.state.stopped:
            self.shown, self._note = error.changes, DIVERGED
            raise Deferred from error
        return super().fail(error)

    def settle(self, result: JSON) -> None:
        self.state.settle()
        # Inside the tool's transaction, so that its writes and its result commit together. If the
        # call was cancelled, or given to another worker, this is what rolls them back.
        if not self._move(Status.FINISHED, result=_dumped(result)):
            raise Stopped
        super().settle(result)

    def _ask(self, pending: Pending) -> None:
        answers = self.state.answers
        posed = answers.pose(self.caller, pending)
        # The Tasks extension allows a key only once in a task's life.
        questions = {f"{answers.rounds}-{key}": question for key, question in posed.items()}
        self._wait(Status.INPUT_REQUIRED, questions=json.dumps(questions))

    def _await_approval(self) -> None:
        self.record.finish(Outcome.WAITING, detail=self._note)
        if self._wait(
            Status.AWAITING_APPROVAL,
            permission=self.entry.approval,
            review=reviews.dump(self),
            rehearsal=json.dumps(self.shown) if self.shown else "",
            message=self._note,
            approver="",
            seal="",
        ):
            approvals.announce(self.call)

    def _wait(self, status: Status, **values: Any) -> bool:
        answers = json.dumps(numbers.with_digits(self.state.answers.dump()))
        has_run = self.call.has_run or self.has_run
        return self._move(status, answers=answers, replies="", has_run=has_run, **values)

    def _move(self, status: Status, **values: Any) -> bool:
        self.call.version = self._claim  # A move that was rolled back has left another here.
        return lifecycle.move(self.call, status, **values)

    @property
    def _effect_so_far(self) -> str:
        return self.effect_of_stopping if self.call.has_run else transactions.NO_EFFECT


def _dumped(result: JSON) -> str:
    return to_json(result, ensure_ascii=True).decode()
