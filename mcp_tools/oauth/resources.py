"""Which endpoints a token is for (RFC 8707), and the metadata of each (RFC 9728)."""

import inspect
from urllib.parse import SplitResult, unquote, urlsplit

from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.http import Http404, HttpRequest, JsonResponse
from django.http.request import split_domain_port, validate_host
from django.urls import Resolver404, get_script_prefix, resolve
from django.views.decorators.http import require_safe

from mcp_tools.conf import OAUTH_AUTHENTICATION, get_settings
from mcp_tools.http.routes import Endpoint, all_views, canonical_url
from mcp_tools.oauth.browsers import for_allowed_origins


def normal(url: str) -> SplitResult:
    """Equal for every spelling of one resource."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return SplitResult(scheme="", netloc="", path="", query=url, fragment="")
    default_port = ":443" if parts.scheme == "https" else ":80"
    host = parts.netloc.lower().removesuffix(default_port)
    return parts._replace(netloc=host, path=parts.path.removesuffix("/"))


def endpoint_at(path_info: str) -> Endpoint | None:
    try:
        view = inspect.unwrap(resolve(path_info).func)
    except Resolver404:
        return None
    return view if isinstance(view, Endpoint) else None


def all_endpoints(request: HttpRequest) -> list[str]:
    """The URL of each endpoint whose route has no parameters."""
    routes = [route for view, route in all_views() if isinstance(inspect.unwrap(view), Endpoint)]
    urls: dict[SplitResult, str] = {}
    for route in routes:
        if "<" not in route and endpoint_at(f"/{route}"):
            url = canonical_url(request, route)
            urls.setdefault(normal(url), url)
    return list(urls.values())


def whole_site(request: HttpRequest) -> str:
    """To the toolkit, this stands for every URL on the host. It opens no endpoint."""
    return request.build_absolute_uri("/")


def is_whole_site(url: str) -> bool:
    return not normal(url).path


def has_endpoint_path(url: str) -> bool:
    path, prefix = unquote(normal(url).path), get_script_prefix()
    if not f"{path}/".startswith(prefix):
        return False
    path_info = path.removeprefix(prefix.rstrip("/"))
    return bool(endpoint_at(path_info) or endpoint_at(f"{path_info}/"))


def is_endpoint(request: HttpRequest, url: str) -> bool:
    parts = normal(url)
    if parts.query or "#" in url or url.split() != [url] or not url.isprintable():
        return False
    return _is_our_origin(request, parts.scheme, parts.netloc) and has_endpoint_path(url)


def _is_our_origin(request: HttpRequest, scheme: str, host: str) -> bool:
    own = normal(whole_site(request))
    if (scheme, host) == (own.scheme, own.netloc):
        return True
    # A site that names its issuer may sign people in on one of its hosts, and serve on another.
    toolkit = getattr(settings, "OAUTH2_PROVIDER", {})
    if not (get_settings().AUTHORIZATION_SERVERS or toolkit.get("OIDC_ISS_ENDPOINT")):
        return False
    domain, _port = split_domain_port(host)
    return scheme == own.scheme and bool(domain) and validate_host(domain, settings.ALLOWED_HOSTS)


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
