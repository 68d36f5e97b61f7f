"""Following a stored call with ordinary results, for a client that lacks the Tasks extension."""

import json
import time
from functools import partial

from mcp_tools.calls.callers import Caller
from mcp_tools.calls.state import CallState
from mcp_tools.database.internals import is_adopted
from mcp_tools.declarations.questions import Question
from mcp_tools.exceptions import ToolError
from mcp_tools.models import StoredCall
from mcp_tools.models.stored import Status
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import has_tasks
from mcp_tools.protocol.errors import quoted
from mcp_tools.schemas.results import data_result, error_result
from mcp_tools.server import tasks
from mcp_tools.server.exchange import Exchange, Later
from mcp_tools.server.tasks import describe, find_own
from mcp_tools.stored import lifecycle

FIRST_WAIT = 2  # Seconds in which a quick call may still give its own result.

_STATUSES: dict[str, str] = {
    Status.AWAITING_APPROVAL: "awaiting_approval",
    Status.QUEUED: "working",
    Status.RUNNING: "working",
    Status.INPUT_REQUIRED: "input_required",
}
_ADVICE = {
    "awaiting_approval": "Tell the user so. Later, call {check} with this call_id for the result.",
    "working": "Call {check} with this call_id and wait=30 for the result.",
    "input_required": "Call {check} with this call_id, which puts the question to them.",
}


def reply_to_call(exchange: Exchange, call: StoredCall, wait: float = FIRST_WAIT) -> JSON:
    """What a client gets for a call that has just been stored."""
    if has_tasks(exchange.caller.revision, exchange.caller.client):
        return tasks.created(call)
    wait = 0 if call.status == Status.AWAITING_APPROVAL else wait
    return Wait(call.pk, wait, asks=False)(exchange)


def withdraw(call_id: str, state: CallState) -> JSON:
    call = lifecycle.cancel(_find(state.caller, call_id), "The client cancelled the call.")
    if call.status != Status.CANCELLED:
        check = state.caller.registry.built_in_name("check_call")
        return error_result(f"The call had already ended. Call {check} to see how.")
    return data_result({"call_id": call.pk, "status": "cancelled", "message": call.message})


class Wait:
    """Gives a call's result as soon as there is one, and its status when the time is up."""

    def __init__(self, call_id: str, seconds: float, *, asks: bool) -> None:
        self._call_id, self._seconds, self._asks = call_id, seconds, asks
        self._began = time.monotonic()

    def __call__(self, state: CallState) -> JSON:
        try:
            call = _find(state.caller, self._call_id)
            if call.status == Status.INPUT_REQUIRED and self._asks:
                lifecycle.answer(call, _ask(state, json.loads(call.questions)))
                self._began, self._seconds = time.monotonic(), max(self._seconds, FIRST_WAIT)
        except ToolError as error:
            return error_result(str(error))
        if not call.is_open:
            has_result = call.status == Status.FINISHED
            return json.loads(call.result) if has_result else error_result(call.message)
        waited, status = time.monotonic() - self._began, _status(state.caller, call)
        # In an adopted transaction, nothing else could move the call on.
        is_stuck = call.status == Status.INPUT_REQUIRED or is_adopted(call._state.db or "")
        if waited < self._seconds and not is_stuck:
            # Each look is a round of its own, so that waiting holds no thread or connection.
            raise Later(min(0.05 + waited / 4, 1, self._seconds - waited), status, self)
        return status


def _find(caller: Caller, call_id: str) -> StoredCall:
    if (call := find_own(caller, call_id.strip())) is None:
        raise ToolError(f"You have no call {quoted(call_id)}, or its result has expired.")
    return call


def _ask(state: CallState, questions: dict[str, JSON]) -> dict[str, JSON]:
    """Raises Pending until the client has replied to each. The tool's next run reads them."""
    asks = [
        partial(state.ask, Question(each["method"], each["params"], dict), key)
        for key, each in questions.items()
    ]
    return dict(zip(questions, state.caller.context(state).gather(*asks), strict=True))


def _status(caller: Caller, call: StoredCall) -> JSON:
    status = _STATUSES[call.status]
    advice = _ADVICE[status].format(check=caller.registry.built_in_name("check_call"))
    message = f"{describe(call)} {advice} Do not call {call.tool} again for this."
    return data_result({"call_id": call.pk, "status": status, "message": message})
