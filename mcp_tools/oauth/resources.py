"""Resource indicators (RFC 8707): which endpoints a token is for."""

import inspect
from urllib.parse import SplitResult, unquote, urlsplit

from django.conf import settings
from django.http import HttpRequest
from django.http.request import split_domain_port, validate_host
from django.urls import Resolver404, get_script_prefix, resolve

from mcp_tools.conf import get_settings
from mcp_tools.http.routes import all_views, canonical_url
from mcp_tools.http.views import Endpoint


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
