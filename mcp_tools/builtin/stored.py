"""check_call and cancel_call, with which any client can follow a stored call."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from mcp_tools.calls import limits
from mcp_tools.calls.access import BuiltIn, Gate
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.calls.state import CallState
from mcp_tools.declarations.functions import Function
from mcp_tools.declarations.tools import Hint
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.schemas.results import error_result
from mcp_tools.server import tasks

MAX_WAIT = 30  # Well inside the time that clients allow a request.


def check_call(call_id: str, wait: Annotated[float, Field(ge=0)] = 0) -> Any:
    """Get the result of a call that is running in the background or waiting for approval.

    If it has not ended, this gives its status. If it has a question, this asks the user.

    Args:
        call_id: As the call returned it.
        wait: How many seconds to wait for it to end. One request waits for 30 at most.
    """
    return partial(_follow, tasks.Wait(call_id, min(wait, MAX_WAIT), asks=True))


def cancel_call(call_id: str) -> Any:
    """Withdraw a call that is running in the background or waiting for approval.

    Args:
        call_id: As the call returned it.
    """
    return partial(_follow, partial(tasks.withdraw, call_id))


def _follow(step: Callable[[CallState], JSON], run: ToolRun) -> JSON:
    run.caller.require_scope()  # The stored call is found only with the scope that it needs.
    run.state.check_request(run.tool, run.arguments, read_only=False)  # That call may write.
    try:
        limits.throttle_user(run.caller.identity)
        return step(run.state)
    except (ToolError, limits.Limited) as error:
        return error_result(str(error))


def _may_store_a_call(gate: Gate) -> bool:
    entries = gate.caller.catalog.all_entries(gate.caller.registry)
    tools = (each.tool for each in entries if each.is_deferrable and not gate.refusal(each))
    return any(not isinstance(tool, BuiltIn) or tool.is_listed_for(gate) for tool in tools)


TOOLS = [
    BuiltIn(
        handler=Function(check_call),
        name="check_call",
        annotations=Hint.READ_ONLY,
        is_relay=True,
        is_listed_for=_may_store_a_call,
    ),
    BuiltIn(
        handler=Function(cancel_call),
        name="cancel_call",
        annotations=~Hint.READ_ONLY | ~Hint.DESTRUCTIVE | Hint.IDEMPOTENT,
        is_relay=True,
        is_listed_for=_may_store_a_call,
    ),
]
