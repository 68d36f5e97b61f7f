"""Waits in the terminal for a call that `manage.py mcp call` has stored."""

import json
import sys
import time

from mcp_tools.models.stored import Status
from mcp_tools.protocol import JSON
from mcp_tools.server.local import LocalTransport
from mcp_tools.server.own_tools import name_in
from mcp_tools.server.stored_calls import describe
from mcp_tools.stored import lifecycle, recovery
from mcp_tools.text import visible

PAUSE = 0.2


def follow(transport: LocalTransport, result: JSON) -> JSON:
    """The tool's own result, or the call's status if it has to wait for approval."""
    if (call_id := _stored_id(result)) is None:
        return result
    check = {"name": name_in(transport.registry, "check_call"), "arguments": {"call_id": call_id}}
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
