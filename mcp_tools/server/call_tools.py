"""The tools check_call and cancel_call. They are no calls of their own, so none is audited."""

from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Any

from pydantic import Field

from mcp_tools.calls import failures, limits
from mcp_tools.calls.catalog import Entry
from mcp_tools.declarations.handlers import Function
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Hint, Tool
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.schemas.results import error_result
from mcp_tools.server import following
from mcp_tools.server.exchange import Exchange
from mcp_tools.server.own_tools import entry_for, name_in

MAX_WAIT = 30  # Well inside the time that clients allow a request.


def check_call(call_id: str, wait: Annotated[float, Field(ge=0)] = 0) -> Any:
    """Get the result of a call that is running in the background or waiting for approval.

    If it has not ended, this gives its status. If it has a question, this asks the user.

    Args:
        call_id: As the call returned it.
        wait: How many seconds to wait for it to end. One request waits for 30 at most.
    """
    return following.Wait(call_id, min(wait, MAX_WAIT), asks=True)


def cancel_call(call_id: str) -> Any:
    """Withdraw a call that is running in the background or waiting for approval.

    Args:
        call_id: As the call returned it.
    """
    return partial(following.cancel, call_id)


_HINTS: dict[Callable[..., Any], Any] = {
    check_call: Hint.READ_ONLY,
    cancel_call: ~Hint.READ_ONLY | ~Hint.DESTRUCTIVE | Hint.IDEMPOTENT,
}


def entries(registry: Registry) -> list[Entry]:
    return [_entry(each, name_in(registry, each.__name__)) for each in _HINTS]


def find(registry: Registry, name: str) -> Entry | None:
    return next((entry for entry in entries(registry) if entry.tool.name == name), None)


def call(exchange: Exchange, entry: Entry, arguments: JSON) -> JSON:
    caller = exchange.caller
    caller.require_scope()
    exchange.check_request(entry.tool, arguments, read_only=False)
    try:
        limits.throttle_user(caller.identity)
        step = entry.tool.handler.contract.bind(arguments, caller.context()).run()
        result: JSON = step(exchange)
    except (ToolError, limits.Limited) as error:
        return error_result(failures.explain(error, entry.label).message)
    return result


@cache
def _entry(function: Callable[..., Any], name: str) -> Entry:
    tool = Tool(handler=Function(function), name=name, annotations=_HINTS[function])
    return entry_for("", tool)
