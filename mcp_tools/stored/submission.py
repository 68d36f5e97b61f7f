"""The request's part of a call that may be deferred: every check, and then a row, not a run."""

import json
from collections.abc import Callable, Iterable

from django.core.exceptions import PermissionDenied
from django.db import router
from django.db.models import QuerySet

from mcp_tools.calls import callers, uploads
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.disclosure import Disclosure
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.calls.unit import Unit, databases
from mcp_tools.conf import get_settings
from mcp_tools.database.rows import digest, primary
from mcp_tools.database.transactions import configured
from mcp_tools.declarations.questions import CONFIRM
from mcp_tools.declarations.tools import Tool
from mcp_tools.models import StoredCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.stored import OPEN, Status
from mcp_tools.protocol import JSON, numbers
from mcp_tools.protocol.schemas import type_of
from mcp_tools.stored import approvals, lifecycle, queue, recovery, tracing
from mcp_tools.text import storable


def store(run: ToolRun, reply: Callable[[StoredCall], JSON]) -> JSON:
    """For ToolRun.store. `reply` gives the result, if the call is stored."""
    try:
        queue.require_backend()
        recovery.sweep_now_and_then()
        _check_room(run.caller)
        call = _row(run)
        with Unit(run.state, run.name, databases(run.record.is_stored), run.record) as unit:
            if run.state.answers.is_replayable and not run.has_spent:
                run.state.answers.spend()
            call.save(force_insert=True)
            if call.status == Status.QUEUED:
                queue.enqueue(call.pk)
            else:
                approvals.announce(call)
            unit.commit({}, Outcome.WAITING)
    except BaseException as error:
        return run.fail(error)
    run.record.finish(Outcome.WAITING)
    return reply(call)


def _row(run: ToolRun) -> StoredCall:
    caller, entry = run.caller, run.entry
    status = Status.AWAITING_APPROVAL if entry.approval else Status.QUEUED
    return StoredCall(
        id=run.state.answers.id,
        registry=caller.registry.key,
        tool=run.name,
        tools=entry.part_names,
        uploads=" ".join(uploads.named_in(run.arguments, caller)),
        fingerprint=fingerprint(run.tool),
        read_only=entry.read_only,
        is_repeatable=_is_repeatable(entry),
        has_run=run.has_run,
        user_id=caller.user_id,
        identity=storable(caller.identity, 100),
        username=caller.username,
        token_name=caller.token_name,
        client=storable(caller.client.name, 200),
        masked_arguments=json.dumps(numbers.with_digits(run.record.masked_arguments)),
        caller=callers.dump(caller, trace=tracing.current_trace()),
        arguments=numbers.encode(run.arguments),
        answers=json.dumps(numbers.with_digits(run.state.answers.dump())),
        status=status,
        expires_at=lifecycle.deadline(status),
        **for_approver(run),
    )


def open_calls(caller: Caller) -> QuerySet[StoredCall]:
    calls: QuerySet[StoredCall] = primary(StoredCall).filter(status__in=OPEN)
    return calls.filter(identity=storable(caller.identity, 100))


def _check_room(caller: Caller) -> None:
    limit, calls = get_settings().MAX_STORED_CALLS_PER_USER, open_calls(caller)
    if limit is None or calls.count() < limit:
        return
    recovery.sweep(calls)
    if (count := calls.count()) >= limit:
        raise PermissionDenied(
            f"You already have {count} calls that are waiting or running, which is the limit. "
            "Wait for one to end, or cancel one."
        )


def _is_repeatable(entry: Entry) -> bool:
    """Whether it writes nothing, or only in the very transaction that stores its result."""
    if entry.read_only:
        return True
    only = [router.db_for_write(StoredCall)]
    return entry.is_atomic and configured() == only


def fingerprint(tool: Tool) -> str:
    """Tells whether a tool is still the one that was called, after a deploy."""
    schema = tool.handler.contract.input_schema
    # Not the whole schema: its words depend on the language, and its choices may be rows.
    types = {name: each.get("type") for name, each in schema.get("properties", {}).items()}
    return digest(json.dumps([tool.handler.location, tool.read_only, types], sort_keys=True))


# What an approver is shown.

_NO_DATA: list[JSON] = [{}, {CONFIRM: True}, {CONFIRM: False}]


def for_approver(run: ToolRun) -> dict[str, str]:
    """The columns of a StoredCall that say who decides it, and what they are shown."""
    return {
        "permission": run.entry.approval,
        "review": _inputs(run) if run.entry.approval else "",
        "rehearsal": json.dumps(run.shown.dump()) if run.shown else "",
        "expected": json.dumps(run.expected) if run.expected else "",
    }


def _inputs(run: ToolRun) -> str:
    *_, replies = run.state.answers.dump()
    arguments = Disclosure.of(run.entry, run.reviewed).arguments
    answers = [_masked(each) for each in data_in(replies.values())]
    names = {label: each for label, each in run.meanings.items() if each}
    inputs = {"arguments": arguments, "answers": answers}
    return json.dumps({**inputs, "names": names} if names else inputs)


def data_in(replies: Iterable[JSON | None]) -> list[JSON]:
    """What these replies to a tool's questions say, beyond yes or no."""
    found = []
    for reply in filter(None, replies):
        said = {key: reply[key] for key in ("content", "roots") if reply.get(key)}
        is_a_form = said.keys() == {"content"} and isinstance(said["content"], dict)
        found.append(said["content"] if is_a_form else said)
    return [each for each in found if each not in _NO_DATA]


def _masked(fields: JSON) -> JSON:
    """An answer has no stored schema, so each of its fields counts as declared."""
    schemas = {name: {"type": type_of(value)} for name, value in fields.items()}
    return Disclosure(fields, {"properties": schemas}).arguments
