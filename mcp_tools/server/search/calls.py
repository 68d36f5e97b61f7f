"""Which run a tools/call leads to, where tools are searched for.

call_read_tool and call_write_tool never run. They lead to the run of the tool that they name, so
nothing can apply to that tool when it is called by name and not when it is called through them.
"""

from mcp_tools.calls import pipeline
from mcp_tools.calls.access import Refused
from mcp_tools.calls.audit import Record
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.tools import Tool
from mcp_tools.exceptions import InvalidArguments
from mcp_tools.models.audit import Outcome
from mcp_tools.protocol import JSON
from mcp_tools.protocol.numbers import decode
from mcp_tools.schemas.results import error_result
from mcp_tools.server import call_tools
from mcp_tools.server.exchange import Exchange
from mcp_tools.server.own_tools import entry_for
from mcp_tools.server.search.tools import SearchTools, tools_for
from mcp_tools.server.steps import Calling, Ready, Step


def find_step(exchange: Exchange, name: str, arguments: JSON) -> Step:
    """Raises Refused if no tool has that name."""
    registry = exchange.caller.registry
    own = tools_for(registry)
    tool = next((tool for tool in own if tool.name == name), None)
    if tool is None:
        return Calling(exchange, pipeline.find_run(exchange, name, arguments))
    if tool in (own.search, own.describe):
        return Calling(exchange, ToolRun(exchange, entry_for(registry.key, tool), arguments))
    try:
        name, arguments = _named_call(tool, arguments, exchange.caller.context())
    except InvalidArguments as error:
        # Without its arguments, since only the tool's own schema tells which are secret.
        return _refuse(Record(exchange, tool.name, None, {}), Outcome.INVALID, str(error))
    if name in (own.search.name, own.describe.name):
        return find_step(exchange, name, arguments)
    return _named_run(exchange, own, name, arguments, must_read=tool is own.read)


def _named_call(through: Tool, given: JSON, context: Context) -> tuple[str, JSON]:
    call = through.handler.contract.bind(given, context).arguments
    # As they were sent, or a number would lose digits before the tool's own schema has read it.
    sent = given["arguments"] if call["arguments"] else {}
    return call["name"], decode(sent.encode()) if isinstance(sent, str) else sent


def _named_run(
    exchange: Exchange, own: SearchTools, name: str, arguments: JSON, *, must_read: bool
) -> Step:
    """Refusals are results: the tool that the client called exists, and the model has to know."""
    registry = exchange.caller.registry
    may_write = f"{name} is not read-only, so it was not run. Use {own.write.name}."
    if name not in registry.tools and (entry := call_tools.find(registry, name)):
        if must_read and not entry.read_only:
            return Ready(error_result(may_write))
        return Ready(call_tools.call(exchange, entry, arguments))
    try:
        run = pipeline.find_run(exchange, name, arguments)
    except Refused:
        return Ready(error_result(own.unknown(name)))
    try:
        run.authorize()
    except Refused as refusal:
        return _refuse(run.record, Outcome.DENIED, own.unknown(name), refusal.reason)
    if must_read and not run.entry.read_only:
        return _refuse(run.record, Outcome.DENIED, may_write)
    return Calling(exchange, run)


def _refuse(record: Record, outcome: Outcome, message: str, reason: str = "") -> Step:
    result = error_result(message)
    record.finish(outcome, result, reason or message)
    return Ready(result)
