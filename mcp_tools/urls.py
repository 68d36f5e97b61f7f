"""include() this to serve the default registry at mcp and mcp/."""

from django.urls import URLPattern

from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.registry import registry as default_registry
from mcp_tools.http.downloads import download_pattern
from mcp_tools.http.uploads import upload_pattern
from mcp_tools.http.views import AsyncEndpoint, endpoint_pattern

__all__ = ["endpoint", "urlpatterns"]


def endpoint(
    route: str, *, registry: Registry = default_registry, name: str | None = None
) -> list[URLPattern]:
    """Patterns for a route with and without its slash, and for its tools' files.

    Clients do not follow a POST's redirect.
    """
    view, route = AsyncEndpoint(registry), route.strip("/")
    files = [upload_pattern(route), download_pattern(route)]
    if not route:
        return [endpoint_pattern("", view, name), *files]
    return [endpoint_pattern(route, view, name), endpoint_pattern(f"{route}/", view), *files]


urlpatterns = endpoint("mcp", name="mcp")
