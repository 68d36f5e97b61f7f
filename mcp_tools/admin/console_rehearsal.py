"""The console's Rehearse button: a run that always rolls back, and so needs nobody's consent."""

from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.protocol import JSON
from mcp_tools.server.dispatch import arguments_in
from mcp_tools.server.request import MCPRequest

CHANGES = "mcp_tools/changes"  # In the result's _meta.


def handle(request: MCPRequest) -> JSON:
    """Takes the place of dispatch()."""
    caller, params = request.caller, request.message.params
    entry = caller.catalog.entry(caller.registry, caller.registry.tools[params["name"]])
    run = ToolRun(request, entry, arguments_in(params))
    result = run.rehearse()
    return {**result, "_meta": {CHANGES: run.shown.changes}} if run.shown else result
