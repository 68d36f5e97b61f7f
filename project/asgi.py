import os

from django.contrib.staticfiles.handlers import ASGIStaticFilesHandler
from django.core.asgi import get_asgi_application

from mcp_tools.asgi import MCPRouter

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "project.settings")

application = MCPRouter(ASGIStaticFilesHandler(get_asgi_application()))
