import gc
import importlib

from django.conf import settings
from django.contrib.staticfiles.handlers import ASGIStaticFilesHandler
from django.core.asgi import get_asgi_application

from mcp_tools.asgi import MCPRouter

view = ASGIStaticFilesHandler(get_asgi_application())

# Lets a test shorten a wait that it could not otherwise afford, such as the 15 s of silence.
for target, value in getattr(settings, "CONSTANTS", {}).items():
    module, _, name = target.rpartition(".")
    assert hasattr(importlib.import_module(module), name)
    setattr(importlib.import_module(module), name, value)

if getattr(settings, "NO_COLLECTOR", False):  # It would tidy up after a leak, now and then.
    gc.disable()


def __getattr__(name):
    if name == "router":
        return MCPRouter(view, skip_middleware=getattr(settings, "SKIP_MIDDLEWARE", ()))
    raise AttributeError(name)
