from django.core.asgi import get_asgi_application

view = get_asgi_application()

from mcp_tools.asgi import MCPRouter  # noqa: E402

router = MCPRouter(view)
