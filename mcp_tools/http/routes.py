"""Where the endpoints are, according to the URLconf."""

import inspect
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.http import HttpRequest
from django.urls import URLResolver, get_resolver, get_script_prefix

from mcp_tools.declarations.registry import Registry, discovered, registry


class Endpoint:
    """The view for one registry. Its subclasses bring the whole server, so they are in `views`."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry


def routed() -> dict[Registry, str]:
    """Each registry that has an endpoint, with its first route."""
    return _endpoints(get_resolver()) if getattr(settings, "ROOT_URLCONF", None) else {}


def all_views() -> Iterator[tuple[Any, str]]:
    return _walk(get_resolver().url_patterns if getattr(settings, "ROOT_URLCONF", None) else [], "")


def registry_of(view: Any) -> Registry | None:
    """None unless the view is an endpoint, with or without decorators."""
    return endpoint.registry if isinstance(endpoint := inspect.unwrap(view), Endpoint) else None


def registries() -> dict[str, Registry]:
    """Every registry that the project has, by key."""
    return {each.key: each for each in (registry, *discovered, *routed())}


def endpoint_path(served: Registry) -> str | None:
    route = routed().get(served)
    return None if route is None else get_script_prefix() + route


def canonical_url(request: HttpRequest, path_info: str) -> str:
    """The URL that clients know a path by, whether or not a proxy strips the script prefix."""
    return request.build_absolute_uri(get_script_prefix() + path_info.lstrip("/"))


@lru_cache(maxsize=1)
def _endpoints(resolver: URLResolver) -> dict[Registry, str]:
    found: dict[Registry, str] = {}
    for view, route in _walk(resolver.url_patterns, ""):
        if served := registry_of(view):
            found.setdefault(served, route)
    return found


def _walk(patterns: Iterable[Any], prefix: str) -> Iterator[tuple[Any, str]]:
    for pattern in patterns:
        route = prefix + str(pattern.pattern).removeprefix("^")
        if isinstance(pattern, URLResolver):
            yield from _walk(pattern.url_patterns, route)
        else:
            yield pattern.callback, route
