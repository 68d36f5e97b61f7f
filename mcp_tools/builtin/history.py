"""recent_calls and undo_call, and the undoing that staff do, which is a call like any other."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from datetime import datetime
from functools import cache, partial
from typing import Any, cast

from django.core.exceptions import PermissionDenied
from django.db import connections
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext as _

from mcp_tools.builtin.api_rights import ApiRights
from mcp_tools.calls import catalog
from mcp_tools.calls.access import BuiltIn, Gate
from mcp_tools.calls.audit import text_of
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Catalog, Entry
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.calls.state import CallState
from mcp_tools.changes import finding
from mcp_tools.changes.data import RowChange, model_name, summary
from mcp_tools.changes.log import count_changes, exact_changes_of, first_changes
from mcp_tools.changes.restoring import is_left_alone
from mcp_tools.changes.undo import UNDO_CALL, CannotUndo, Reversals, Undo, undone_by
from mcp_tools.changes.visibility import Seen, Verdicts, Viewer
from mcp_tools.database import atomic
from mcp_tools.database.rows import primary
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.functions import FunctionWithOwnPass
from mcp_tools.declarations.registry import Registry, by_key
from mcp_tools.declarations.registry import registry as default_registry
from mcp_tools.declarations.tools import APPROVE_CALL, Hint, Tool
from mcp_tools.exceptions import ToolError
from mcp_tools.models import ToolCall
from mcp_tools.models.audit import OPEN, Outcome
from mcp_tools.protocol import JSON, wire_types
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.errors import MCPError
from mcp_tools.protocol.revisions import LATEST
from mcp_tools.schemas.results import data_result
from mcp_tools.sources.relations import caller_of

MAX_CALLS = 20
MAX_ROWS = 100  # In one result, shared among its calls.


def recent_calls(
    ctx: Context, since: datetime | None = None, tool: str | None = None, before: int | None = None
) -> Any:
    """List your own calls that changed data or are still open, newest first, with what changed.

    Args:
        since: Only calls from this time on.
        tool: Only calls of this tool.
        before: A call's id, to get older ones.
    """
    caller = caller_of(ctx)
    # A question that has lapsed is closed only when someone sweeps.
    is_open = Q(outcome__in=OPEN, history__isnull=False) & ~Q(
        history__answer_by__lte=timezone.now()
    )
    own = _own_calls(caller).filter(finding.changed_something() | is_open)
    if since:
        own = own.filter(started_at__gte=since)
    if tool:
        own = own.filter(finding.of_tool(f"{caller.registry.key}:{tool}"))
    if before is not None:
        own = own.filter(finding.older_than(_own_call(caller, before)))
    found = list(own.order_by("-started_at", "-pk")[: MAX_CALLS + 1])
    calls = found[:MAX_CALLS]
    rows, counts = first_changes(calls, MAX_ROWS // max(1, len(calls))), count_changes(calls)
    verdicts = ApiRights(caller, ctx, {call: rows[call.pk] for call in calls}).to_see()

    def see() -> list[Seen]:
        return Viewer(caller.site_request, verdicts).see(*(rows[call.pk] for call in calls))

    reversals = Reversals([call.pk for call in calls])
    result: JSON = {
        "calls": [
            _as_json(call, seen, counts[call.pk], reversals.is_undone(call.pk))
            for call, seen in zip(calls, caller.in_site(see, always=True), strict=True)
        ]
    }
    if len(found) > MAX_CALLS:
        result["notice"] = f"There are older calls. Pass before={calls[-1].pk} to get them."
    return _structured(result)


def undo_call(ctx: Context, id: int) -> Any:
    """Put back the rows that one of your own calls changed. It never overwrites a later edit.

    Args:
        id: As {recent_calls} gives it.
    """
    caller = caller_of(ctx)
    gate, call = Gate(caller), _own_call(caller, id)
    for name, entry in _tools_of(call, caller.catalog):
        if entry is None or not (entry.read_only or entry.tool.is_undoable):
            raise ToolError(
                f"Nothing was undone. {name} may have done more than change rows, so only the "
                "site's staff can undo it."
            )
        if gate.refusal(entry):
            raise PermissionDenied(f"Nothing was undone. You can no longer use {name}.")
    rows = [row for row in exact_changes_of(call)["rows"] if not is_left_alone(row["model"])]
    api = ApiRights(caller, ctx, {call: rows})
    with ExitStack() as stack:
        for alias in sorted(api.databases):  # So that the last refusal still takes it all back.
            if not connections[alias].in_atomic_block:
                stack.enter_context(atomic(alias, lambda: ctx.cancelled))
        result = _undo(ctx, [id], lambda call, viewer: "", api.to_undo())
        if beyond := api.out_of_reach():
            name = model_name(beyond[0]["model"])
            raise CannotUndo([f"It would bring back a {name} that is out of your reach now."])
    return result


def undo_by_staff(ctx: Context, ids: list[int]) -> Any:
    """Put back the rows that these calls changed."""
    return _undo(ctx, ids, partial(_approval_refusal, caller_of(ctx).catalog))


def preview(viewer: Viewer, keys: Collection[int]) -> Undo:
    """What perform() would do."""
    return Undo(keys, viewer, partial(_approval_refusal, catalog.load()))


def perform(request: HttpRequest, keys: list[int], client: str, *, is_in_site: bool) -> ToolCall:
    """Undo calls as a member of staff. It gives the new call, or raises ToolError."""
    state, snapshot = CallState(), catalog.load()
    state.caller = Caller(default_registry, snapshot, request, LATEST, Client(client))
    state.caller.site_request = request if is_in_site else None
    run = ToolRun(state, snapshot.entry(default_registry, _staff_tool()), {"ids": keys})
    try:
        result = run.run()
    except MCPError as error:
        raise ToolError(error.message) from error
    if result.get("isError"):
        raise ToolError(text_of(result))
    return run.record.row or ToolCall()


@cache
def _staff_tool() -> Tool:
    """It is in no registry, so no agent reaches it, and undo_call's switch is not its own."""
    return Tool(handler=FunctionWithOwnPass(undo_by_staff), name="undo_by_staff")


def _undo(
    ctx: Context,
    keys: list[int],
    refusal: Callable[[ToolCall, Viewer], str],
    verdicts: Verdicts | None = None,
) -> Any:
    caller = caller_of(ctx)

    def work() -> JSON:
        undo = Undo(keys, Viewer(caller.site_request, verdicts), refusal, lock=True)
        undo.perform(lambda: ctx.cancelled)
        return {
            "undone": [call.pk for call in undo.calls],
            "summary": summary(Counter((row["action"], row["model"]) for row in undo.changes)),
            "notice": "Only rows were put back. Mail and other effects outside the database stay.",
        }

    return _structured(caller.in_site(work, always=True))


def _structured(data: JSON) -> Any:
    """With no output schema, which every conversation would pay for."""
    return wire_types.CallToolResult.model_validate(data_result(data))


def _own_calls(caller: Caller) -> QuerySet[ToolCall]:
    """A token that is limited to chosen tools learns nothing of what others have done."""
    if caller.user_id is None:
        raise PermissionDenied("Only a signed-in user has calls of their own.")
    calls: QuerySet[ToolCall] = primary(ToolCall).filter(
        user=caller.user_id, registry=caller.registry.key
    )
    return calls.filter(token=caller.token) if caller.token and caller.token.tools else calls


def _own_call(caller: Caller, key: int) -> ToolCall:
    """The same words for someone else's as for a missing one."""
    if (call := _own_calls(caller).filter(pk=key).first()) is None:
        raise ToolError(f"You have no call with the id {key}.")
    return call


def _as_json(call: ToolCall, seen: Seen, counts: Counter[tuple[str, str]], is_undone: bool) -> JSON:
    at = (
        timezone.localtime(call.started_at)
        if timezone.is_aware(call.started_at)
        else call.started_at
    )
    shown: JSON = {
        "id": call.pk,
        "tool": call.tool,
        "at": at.isoformat(timespec="seconds"),
        "changes": list(map(_row_as_json, seen.rows)),
    }
    if len(seen.rows) < counts.total():
        shown["notice"] = f"Not all of its changes are shown. In all: {summary(counts)}."
    if call.outcome != Outcome.OK:
        shown["status"] = call.outcome
    if call.outcome == Outcome.WAITING:
        shown["call_id"] = call.call_id
    if not seen.rows and not call.tools:  # They are then all that tells it from the others.
        shown["arguments"] = call.arguments
    if is_undone:
        shown["undone"] = True
    return shown


def _row_as_json(row: RowChange) -> JSON:
    fields = {
        each["name"]: {side: value for side, value in each.items() if side != "name"}
        for each in row["fields"]
    }
    name = {"name": row["name"]} if row["name"] else {}
    return {
        "action": row["action"],
        "model": row["model"],
        "id": row["pk"],
        **name,
        "fields": fields,
    }


def _tools_of(call: ToolCall, snapshot: Catalog) -> Iterator[tuple[str, Entry | None]]:
    """Those whose work it holds, as they are today: a batch's own, or those that an undo undid."""
    registry, calls = by_key.get(call.registry), [call]
    while calls:
        undoing = registry.built_in_name("undo_call") if registry else ""
        for each in calls:
            for name in () if each.tool == undoing else each.tools.split() or [each.tool]:
                yield name, snapshot.find(registry, name) if registry else None
        calls = list(undone_by(each for each in calls if each.tool == undoing))


def _approvals_of(call: ToolCall, snapshot: Catalog) -> set[str]:
    """The permissions of whoever approves such a call."""
    entries = (entry for name, entry in _tools_of(call, snapshot) if entry)
    needed = {permission for entry in entries for permission in entry.approval.split()}
    return needed or ({APPROVE_CALL} if call.approver else set())


def _approval_refusal(snapshot: Catalog, call: ToolCall, viewer: Viewer) -> str:
    """Staff who undo an approved call are the approvers of its undoing."""
    if not call.approver:
        return ""
    if viewer.is_own(call):
        return _("It needed approval, so someone other than its own user has to undo it.")
    needed = sorted(_approvals_of(call, snapshot))
    if not viewer.user.has_perms(needed):
        return _("It needed approval, so undoing it needs the permission %s.") % ", ".join(needed)
    return ""


def _entry_for(entry: Entry, snapshot: Catalog, registry: Registry, arguments: JSON) -> Entry:
    """Undoing a call needs the consent that the call needed, and that its tools need today."""
    try:
        key = entry.tool.handler.contract.bind(arguments, cast(Context, None)).arguments["id"]
    except ToolError:  # The run will say so.
        return entry
    if (call := primary(ToolCall).filter(pk=key, registry=registry.key).first()) is None:
        return entry
    asks = any(each and each.confirm for name, each in _tools_of(call, snapshot))
    approvals = _approvals_of(call, snapshot)
    return entry.adapted(approvals=approvals, confirm=asks) if asks or approvals else entry


def _may_record_changes(gate: Gate) -> bool:
    entries = gate.caller.catalog.entries(gate.caller.registry)
    is_signed_in = gate.caller.user_id is not None
    writes = (each for each in entries if each.records_changes and not each.tool.is_relay)
    return is_signed_in and any(not gate.refusal(each) for each in writes)


TOOLS = [
    BuiltIn(
        handler=FunctionWithOwnPass(recent_calls),
        name="recent_calls",
        annotations=Hint.READ_ONLY,
        needs_site_tools=True,
        is_listed_for=_may_record_changes,
    ),
    BuiltIn(
        handler=FunctionWithOwnPass(undo_call),
        name="undo_call",
        annotations=~Hint.READ_ONLY | Hint.DESTRUCTIVE,
        enabled=False,
        permission=UNDO_CALL,
        rehearse=True,  # So that whoever confirms or approves it sees the rows.
        is_listed_for=_may_record_changes,
        for_call=_entry_for,
    ),
]
