"""The official SDK."""

from typing import Any

from mcp.server.mcpserver import MCPServer

from benchmarks import workload


def build(*, json_response: bool) -> Any:
    server = MCPServer("benchmark", log_level="WARNING")
    if names := workload.catalog_names():
        for name in names:
            server.add_tool(
                workload.search, name=name, description=workload.SEARCH, structured_output=False
            )
    else:
        server.add_tool(workload.add, description=workload.ADD, structured_output=False)
    return server.streamable_http_app(json_response=json_response)


default_application = build(json_response=False)
json_application = build(json_response=True)
