"""Following a stored call: with the Tasks extension, or else with ordinary results."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from mcp_tools import bus
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.state import CallState
from mcp_tools.conf import get_settings
from mcp_tools.database.internals import is_adopted
from mcp_tools.declarations.questions import Question
from mcp_tools.exceptions import ToolError
from mcp_tools.models import StoredCall
from mcp_tools.models.stored import Status
from mcp_tools.models.tool_settings import qualified
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import has_tasks, require_tasks
from mcp_tools.protocol.errors import InvalidParams, MCPError, quoted
from mcp_tools.protocol.messages import required
from mcp_tools.schemas.results import data_result, error_result
from mcp_tools.server.exchange import Exchange, Later
from mcp_tools.stored import lifecycle, recovery


def find_own(caller: Caller, call_id: str) -> StoredCall | None:
    """To anyone but its user, and to a token that could not have made it, it does not exist."""
    call = recovery.find(call_id)
    if call is None or (call.registry, call.user_id) != (caller.registry.key, caller.user_id):
        return None
    labels = [qualified(call.registry, name) for name in call.tools.split()] or [call.label]
    if any(Gate(caller).token_refusal(label, call.read_only) for label in labels):
        return None
    return call if caller.has_scope(write=not call.read_only) else None


def describe(call: StoredCall) -> str:
    """Where it stands, for a person or a model."""
    match call.status:
        case Status.AWAITING_APPROVAL:
            so_far = "The call has not finished." if call.has_run else "The call has not run."
            waiting = "It waits for someone else to approve it on the site."
            return f"{call.message} {so_far} {waiting}".strip()
        case Status.QUEUED:
            return "The call is waiting for a worker."
        case Status.RUNNING:
            progress = recovery.progress_of(call)
            return f"Progress: {progress}." if progress else "The call is running."
        case Status.INPUT_REQUIRED:
            return "The call has a question for the user."
    return call.message


MAX_WATCHED = 100

_STATUSES: dict[str, str] = {
    Status.AWAITING_APPROVAL: "working",
    Status.QUEUED: "working",
    Status.RUNNING: "working",
    Status.INPUT_REQUIRED: "input_required",
    Status.FINISHED: "completed",
    Status.REJECTED: "completed",  # With an error result, so that the model reads the reason.
    Status.FAILED: "failed",
    Status.CANCELLED: "cancelled",
}


def created(call: StoredCall) -> JSON:
    return {"resultType": "task", **_summary(call)}


def detailed(call: StoredCall) -> JSON:
    task = _summary(call)
    match call.status:
        case Status.INPUT_REQUIRED:
            task["inputRequests"] = json.loads(call.questions)
        case Status.FINISHED:
            task["result"] = {"resultType": "complete", **json.loads(call.result)}
        case Status.REJECTED:
            task["result"] = {"resultType": "complete", **error_result(call.message)}
        case Status.FAILED:
            error = json.loads(call.result) if call.result else MCPError(call.message).as_json()
            task["error"] = error
    return task


def get(exchange: Exchange, params: JSON) -> JSON:
    return detailed(_find(exchange.caller, params))


def update(exchange: Exchange, params: JSON) -> JSON:
    call, replies = _find(exchange.caller, params), required(params, "inputResponses", dict)
    if not all(isinstance(reply, dict) for reply in replies.values()):
        raise InvalidParams('Each value of "inputResponses" must be an object.', status=400)
    lifecycle.answer(call, replies)
    return {}


def cancel(exchange: Exchange, params: JSON) -> JSON:
    lifecycle.cancel(_find(exchange.caller, params), "The client cancelled the call.")
    return {}


class TaskWatch:
    """The tasks that a subscriptions/listen stream follows. It is made, and looks, on a thread."""

    def __init__(self, caller: Caller, ids: list[Any]) -> None:
        require_tasks(caller.revision, caller.client)
        if len(ids) > MAX_WATCHED or not all(isinstance(each, str) for each in ids):
            raise InvalidParams(f"Subscribe to a list of at most {MAX_WATCHED} task ids.")
        self.ids = [each for each in dict.fromkeys(ids) if find_own(caller, each)]
        self._told: dict[str, int | None] = dict.fromkeys(self.ids)  # Each one's version.
        self._news: list[JSON] = []

    @contextmanager
    def listening(self, ring: Callable[[], None]) -> Iterator[None]:
        with ExitStack() as stack:
            for each in self.ids:
                stack.enter_context(bus.Listener(lifecycle.topic_of(each), lambda _: ring()))
            yield

    def look(self, caller: Caller) -> None:
        for task_id, version in list(self._told.items()):
            call = find_own(caller, task_id)
            if call and call.version != version:
                self._told[task_id] = call.version
                self._news.append(detailed(call))
            if not (call and call.is_open):
                del self._told[task_id]

    def take_news(self) -> list[JSON]:
        news, self._news = self._news, []
        return news


def _find(caller: Caller, params: JSON) -> StoredCall:
    require_tasks(caller.revision, caller.client)
    task_id = required(params, "taskId", str)
    if (call := find_own(caller, task_id)) is None:
        raise InvalidParams(f"There is no task {quoted(task_id)}, or it has expired.")
    return call


def _summary(call: StoredCall) -> JSON:
    task = {
        "taskId": call.pk,
        "status": _STATUSES[call.status],
        "createdAt": _timestamp(call.created_at),
        "lastUpdatedAt": _timestamp(call.updated_at),
        "ttlMs": _lifetime(call),
        "pollIntervalMs": 5_000 if call.status == Status.AWAITING_APPROVAL else 1_000,
    }
    message = describe(call)
    return {**task, "statusMessage": message} if message else task


def _lifetime(call: StoredCall) -> int | None:
    if call.expires_at is None:
        return None
    kept = timedelta(seconds=get_settings().RESULT_LIFETIME if call.is_open else 0)
    return (call.expires_at + kept - call.created_at) // timedelta(milliseconds=1)


def _timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


FIRST_WAIT = 2  # Seconds in which a quick call may still give its own result.

_OPEN_STATUSES: dict[str, str] = {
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


def reply_to_call(exchange: Exchange, call: StoredCall, *, wait: float) -> JSON:
    """What a client gets for a call that has just been stored."""
    if has_tasks(exchange.caller.revision, exchange.caller.client):
        return created(call)
    wait = 0 if call.status == Status.AWAITING_APPROVAL else wait
    return Wait(call.pk, wait, asks=False)(exchange)


def withdraw(call_id: str, state: CallState) -> JSON:
    call = lifecycle.cancel(_own_call(state.caller, call_id), "The client cancelled the call.")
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
            call = _own_call(state.caller, self._call_id)
            if call.status == Status.INPUT_REQUIRED and self._asks:
                lifecycle.answer(call, _ask(state, json.loads(call.questions)))
                self._began, self._seconds = time.monotonic(), max(self._seconds, FIRST_WAIT)
        except ToolError as error:
            return error_result(str(error))
        if not call.is_open:
            has_result = call.status == Status.FINISHED
            return json.loads(call.result) if has_result else error_result(call.message)
        waited, status = time.monotonic() - self._began, status_of(state.caller, call)
        # In an adopted transaction, nothing else could move the call on.
        is_stuck = call.status == Status.INPUT_REQUIRED or is_adopted(call._state.db or "")
        if waited < self._seconds and not is_stuck:
            # Each look is a round of its own, so that waiting holds no thread or connection.
            raise Later(min(0.05 + waited / 4, 1, self._seconds - waited), status, self)
        return status


def _own_call(caller: Caller, call_id: str) -> StoredCall:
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


def status_of(caller: Caller, call: StoredCall) -> JSON:
    status = _OPEN_STATUSES[call.status]
    advice = _ADVICE[status].format(check=caller.registry.built_in_name("check_call"))
    message = f"{describe(call)} {advice} Do not call {call.tool} again for this."
    return data_result({"call_id": call.pk, "status": status, "message": message})
