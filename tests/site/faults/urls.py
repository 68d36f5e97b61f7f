from contextvars import ContextVar
from functools import wraps

from django.http import HttpResponseForbidden
from django.urls import include, path

from mcp_tools import Context, Hint, Registry
from mcp_tools.urls import endpoint

guarded = Registry("guarded")
_key = ContextVar("key", default=None)


@guarded.tool(annotations=Hint.READ_ONLY)
def report_key(ctx: Context, ask: bool = False) -> str:
    """Say what the decorator set."""
    if ask:
        ctx.ask("Go on?")
    return str(_key.get())


def guard(view):
    @wraps(view)
    async def wrapper(request):
        if "Key" not in request.headers:
            return HttpResponseForbidden()
        _key.set(f"{request.headers['Key']} {type(request).__name__}")
        return await view(request)

    return wrapper


urlpatterns = [
    *(path(str(each.pattern), guard(each.callback)) for each in endpoint("g", registry=guarded)),
    path("", include("tests.site.urls")),
]
