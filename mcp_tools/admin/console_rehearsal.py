"""The console's Rehearse button: a run that always rolls back, and so needs nobody's consent."""

from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.calls.rehearsal import rehearse
from mcp_tools.protocol import JSON
from mcp_tools.server.dispatch import arguments_in
from mcp_tools.server.request import MCPRequest

CHANGES = "mcp_tools/changes"  # In the result's _meta.


class Rehearsal(ToolRun):
    def run(self) -> JSON:
        self.record.is_rehearsal = True
        try:
            self.authorize()
            self.state.check_request(self.tool, self.arguments, read_only=False)
            self.throttle()
            self.record.is_admitted = True
            result, changes = rehearse(self)
            self.state.settle()
        except BaseException as error:
            return self.fail(error)
        finally:
            self.slot.release()
        return {**self.succeed(result), "_meta": {CHANGES: changes}}


def handle(request: MCPRequest) -> Rehearsal:
    """Takes the place of dispatch()."""
    caller, params = request.caller, request.message.params
    entry = caller.catalog.entry(caller.registry, caller.registry.tools[params["name"]])
    return Rehearsal(request, entry, arguments_in(params))
