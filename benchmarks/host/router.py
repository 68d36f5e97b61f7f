from benchmarks.host import view
from mcp_tools.asgi import MCPRouter

application = MCPRouter(view.application)
