"""The arguments and answers of a call, as its approver is shown them."""

import json
from collections.abc import Iterable

from mcp_tools.calls.disclosure import Disclosure
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.declarations.forms import CONFIRM
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import type_of

_NO_DATA: list[JSON] = [{}, {CONFIRM: True}, {CONFIRM: False}]


def dump(run: ToolRun) -> str:
    """For StoredCall.review."""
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
