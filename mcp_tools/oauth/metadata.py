"""Protected resource metadata (RFC 9728), for each endpoint and for nothing else."""

from django.contrib.auth.decorators import login_not_required
from django.http import Http404, HttpRequest, JsonResponse
from django.urls import get_script_prefix
from django.views.decorators.http import require_safe

from mcp_tools.conf import OAUTH_AUTHENTICATION, get_settings
from mcp_tools.http.routes import canonical_url
from mcp_tools.oauth.browsers import for_allowed_origins
from mcp_tools.oauth.resources import endpoint_at


@login_not_required
@for_allowed_origins
@require_safe
def resource_metadata(request: HttpRequest, path: str = "") -> JsonResponse:
    settings = get_settings()
    # Our challenge gives the path within the site. A client that guesses gives all of it.
    paths = (f"/{path}", f"/{path}".removeprefix(get_script_prefix().rstrip("/")))
    found = [(each, view) for each in paths if (view := endpoint_at(each))]
    if not (found and settings.uses_oauth):
        raise Http404("No MCP endpoint has this path.")
    path_info, endpoint = found[0]
    servers = list(settings.AUTHORIZATION_SERVERS)
    if not servers and OAUTH_AUTHENTICATION in settings.AUTHENTICATION_CLASSES:
        from oauth2_provider.settings import oauth2_settings

        servers = [oauth2_settings.oauth2_authorization_server_issuer(request)]
    document = {
        "resource": canonical_url(request, path_info),
        "resource_name": endpoint.registry.name,
        "authorization_servers": servers,
        "scopes_supported": settings.OAUTH_INITIAL_SCOPES,
        "bearer_methods_supported": ["header"],
    }
    return JsonResponse(document, headers={"Access-Control-Allow-Origin": "*"})
