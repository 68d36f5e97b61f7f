"""The official SDK."""

from typing import Any

from mcp.server.mcpserver import MCPServer

from benchmarks import workload


def build(**tool_options: Any) -> MCPServer:
    server = MCPServer("benchmark", log_level="WARNING")
    if names := workload.catalog_names():
        for name in names:
            server.add_tool(workload.search, name=name, description=workload.SEARCH, **tool_options)
    else:
        server.add_tool(workload.add, description=workload.ADD, **tool_options)
    return server


default_application = build().streamable_http_app()
json_application = build(structured_output=False).streamable_http_app(json_response=True)
