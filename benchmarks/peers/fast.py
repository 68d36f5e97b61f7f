"""FastMCP."""

from fastmcp import FastMCP  # type: ignore[import-not-found]

from benchmarks import workload

server = FastMCP("benchmark")

if names := workload.catalog_names():
    for name in names:
        server.tool(workload.search, name=name, description=workload.SEARCH, output_schema=None)
else:
    server.tool(workload.add, description=workload.ADD, output_schema=None)

application = server.http_app(path="/mcp", json_response=True)
