"""The arguments, answers and rows of a call, as its approver is shown them."""

import json
from collections.abc import Iterable

from mcp_tools.calls.disclosure import Disclosure
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.calls.rehearsal import Rehearsal
from mcp_tools.changes.data import RowChange
from mcp_tools.declarations.questions import CONFIRM
from mcp_tools.models import StoredCall
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import type_of

_NO_DATA: list[JSON] = [{}, {CONFIRM: True}, {CONFIRM: False}]


def for_approver(run: ToolRun) -> dict[str, str]:
    """The columns of a StoredCall that say who decides it, and what they are shown."""
    return {
        "permission": run.entry.approval,
        "review": _inputs(run) if run.entry.approval else "",
        "rehearsal": json.dumps(run.shown.dump()) if run.shown else "",
        "expected": json.dumps(run.expected) if run.expected else "",
    }


def rehearsal_of(call: StoredCall) -> Rehearsal | None:
    return Rehearsal.load(json.loads(call.rehearsal)) if call.rehearsal else None


def rows_of(call: StoredCall) -> list[RowChange]:
    """Those that it changed in a rehearsal, or else those that it is aimed at. None is masked."""
    if rehearsal := rehearsal_of(call):
        return rehearsal.changes["rows"]
    rows: list[RowChange] = json.loads(call.expected or "[]")
    return rows


def _inputs(run: ToolRun) -> str:
    *_, replies = run.state.answers.dump()
    arguments = Disclosure.of(run.entry, run.arguments).arguments
    answers = [_masked(each) for each in data_in(replies.values())]
    return json.dumps({"arguments": arguments, "answers": answers})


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
