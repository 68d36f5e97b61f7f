"""The console's Rehearse button: a run that always rolls back, and so needs nobody's consent."""

from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.server.dispatch import arguments_in
from mcp_tools.server.exchange import Exchange
from mcp_tools.server.steps import Ready, Step

CHANGES = "mcp_tools/changes"  # In the result's _meta.


def handle(exchange: Exchange) -> Step:
    """Takes the place of dispatch()."""
    caller, params = exchange.caller, exchange.message.params
    entry = caller.catalog.entry(caller.registry, caller.registry.tools[params["name"]])
    run = ToolRun(exchange, entry, arguments_in(params))
    result = run.rehearse()
    return Ready({**result, "_meta": {CHANGES: run.shown.changes}} if run.shown else result)
