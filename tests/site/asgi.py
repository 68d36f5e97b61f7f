import gc

from django.conf import settings
from django.contrib.staticfiles.handlers import ASGIStaticFilesHandler
from django.core.asgi import get_asgi_application

from mcp_tools.asgi import MCPRouter

view = ASGIStaticFilesHandler(get_asgi_application())

if getattr(settings, "NO_COLLECTOR", False):  # It would tidy up after a leak, now and then.
    gc.disable()


def __getattr__(name):
    if name == "router":
        return MCPRouter(view, skip_middleware=getattr(settings, "SKIP_MIDDLEWARE", ()))
    raise AttributeError(name)
