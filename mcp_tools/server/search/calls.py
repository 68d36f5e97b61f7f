"""Which run a tools/call leads to, where tools are searched for.

call_read_tool and call_write_tool never run. They lead to the run of the tool that they name, so
nothing can apply to that tool when it is called by name and not when it is called through them.
"""

from mcp_tools.calls import pipeline
from mcp_tools.calls.access import Refused
from mcp_tools.calls.audit import Record
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.calls.state import CallState
from mcp_tools.declarations.results import error_result
from mcp_tools.declarations.tools import Tool
from mcp_tools.exceptions import InvalidArguments
from mcp_tools.models.audit import Outcome
from mcp_tools.models.tool_settings import INHERITED
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InsufficientScope
from mcp_tools.protocol.numbers import decode
from mcp_tools.server.search.tools import SearchTools, tools_for


class _Lookup(ToolRun):
    """A search or a description. It is open to all, as tools/list is, and asks the gate itself."""

    def authorize(self) -> None:
        self.caller.require_scope()

    @property
    def needs_recheck(self) -> bool:
        return False


def find_run(state: CallState, name: str, arguments: JSON) -> ToolRun | JSON:
    """A run, or an error result. Raises Refused if no tool has that name."""
    registry = state.caller.registry
    own = tools_for(registry)
    tool = next((tool for tool in own if tool.name == name), None)
    if tool is None:
        return pipeline.find_run(state, name, arguments)
    if tool in (own.read, own.write):
        return _named_run(state, own, tool, arguments)
    return _Lookup(state, Entry(registry.key, tool, INHERITED), arguments)


def _named_run(state: CallState, own: SearchTools, through: Tool, given: JSON) -> ToolRun | JSON:
    """Refusals are results: the tool that the client called exists, and the model has to know."""
    try:
        call = through.handler.contract.bind(given, state.caller.context()).arguments
    except InvalidArguments as error:
        # Without its arguments, since only the tool's own schema tells which are secret.
        return _refuse(Record(state, through.name, None, {}), Outcome.INVALID, str(error))
    # As they were sent: only the tool's own schema tells how to read them, and a number its digits.
    name, sent = call["name"], given["arguments"] if call["arguments"] else {}
    arguments = decode(sent.encode()) if isinstance(sent, str) else sent
    if name in (own.search.name, own.describe.name):
        return find_run(state, name, arguments)
    try:
        run = pipeline.find_run(state, name, arguments)
    except Refused:
        return error_result(own.unknown(name))
    try:
        run.authorize()
    except Refused as refusal:
        return _refuse(run.record, Outcome.DENIED, own.unknown(name), refusal.reason)
    except InsufficientScope:
        pass  # The run asks for the scope, if it gets that far.
    if through is own.read and not run.entry.read_only:
        message = f"{name} is not read-only, so it was not run. Use {own.write.name}."
        return _refuse(run.record, Outcome.DENIED, message)
    return run


def _refuse(record: Record, outcome: Outcome, message: str, reason: str = "") -> JSON:
    result = error_result(message)
    record.finish(outcome, result, reason or message)
    return result
