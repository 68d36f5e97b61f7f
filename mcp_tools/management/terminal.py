"""The person at the terminal: putting a tool's questions to them, and following a stored call."""

import json
import sys
import time
from typing import Any

from mcp_tools.declarations.questions import CONFIRM, YES_OR_NO
from mcp_tools.models.stored import Status
from mcp_tools.protocol import JSON
from mcp_tools.server.local import LocalTransport
from mcp_tools.server.tasks import describe
from mcp_tools.stored import lifecycle, recovery
from mcp_tools.text import visible


def ask_in_terminal(request: JSON) -> JSON:
    form = request["params"]["requestedSchema"]
    fields = {} if form == YES_OR_NO else form["properties"]
    print(request["params"]["message"], file=sys.stderr)
    try:
        content = {name: _read_field(name, field) for name, field in fields.items()}
        accepted = _read("Accept? [y/N]").lower() in ("y", "yes")
    except EOFError:
        return {"action": "cancel"}
    if not accepted:
        return {"action": "decline"}
    if form == YES_OR_NO:
        return {"action": "accept", "content": {CONFIRM: True}}
    return {"action": "accept", "content": {k: v for k, v in content.items() if v != ""}}


def _read_field(name: str, field: JSON) -> Any:
    choices = field.get("items", field).get("enum")
    title = field.get("title", name)
    text = _read(f"{title} {choices}:" if choices else f"{title}:")
    if not text or field["type"] == "string":
        return text
    if field["type"] == "array":
        return [part.strip() for part in text.split(",")]
    if field["type"] == "boolean":
        return text.lower() in ("y", "yes", "true")
    return text  # The tool reads a number from its text, with every digit.


def _read(label: str) -> str:
    print(label, end=" ", file=sys.stderr, flush=True)  # Standard output is for the result.
    return input().strip()


PAUSE = 0.2


def follow(transport: LocalTransport, result: JSON) -> JSON:
    """The tool's own result, or the call's status if it has to wait for approval."""
    if (call_id := _stored_id(result)) is None:
        return result
    check = {
        "name": transport.registry.built_in_name("check_call"),
        "arguments": {"call_id": call_id},
    }
    while True:
        status = _wait_for_worker(call_id)
        result = transport.send("tools/call", check)  # It asks any question that is open.
        if status != Status.INPUT_REQUIRED or _stored_id(result) != call_id:
            return result


def text_of(result: JSON) -> str:
    return "\n".join(block.get("text") or json.dumps(block) for block in result["content"])


def _stored_id(result: JSON) -> str | None:
    if result.get("resultType") == "task":
        return str(result["taskId"])
    status = result.get("structuredContent")
    if not isinstance(status, dict) or status.keys() != {"call_id", "status", "message"}:
        return None
    call = lifecycle.fetch(str(status["call_id"]))
    return call.pk if call else None


def _wait_for_worker(call_id: str) -> str | None:
    said = ""
    while (call := recovery.find(call_id)) and call.status in (Status.QUEUED, Status.RUNNING):
        if (news := describe(call)) != said:
            print(visible(news), file=sys.stderr)  # Standard output is for the result.
            said = news
        time.sleep(PAUSE)
    return call.status if call else None
