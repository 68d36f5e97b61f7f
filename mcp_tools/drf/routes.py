"""Where the URLconf serves a viewset over REST, which tells us its URL arguments."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.urls import URLResolver, get_resolver


@dataclass(frozen=True)
class Route:
    # Each variable's name, and the function that converts its text.
    variables: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    namespaces: tuple[str, ...] = ()
    name: str | None = None
    initkwargs: dict[str, Any] = field(default_factory=dict)


def routes_of(viewset: type, action: str, method: str) -> list[Route]:
    """The routes to an action, those with the fewest variables first."""
    if not getattr(settings, "ROOT_URLCONF", None):
        return []
    routes = _index(get_resolver())[viewset, action, method]
    return sorted(routes, key=lambda route: len(route.variables))


@lru_cache(maxsize=4)
def _index(resolver: URLResolver) -> defaultdict[tuple[type, str, str], list[Route]]:
    index = defaultdict(list)
    for view, route in _walk(resolver.url_patterns, Route()):
        if "format" not in route.variables:
            for method, action in getattr(view, "actions", {}).items():
                index[view.cls, action, method].append(route)
    return index


def _walk(patterns: Iterable[Any], outer: Route) -> Iterator[tuple[Any, Route]]:
    for entry in patterns:
        is_include = isinstance(entry, URLResolver)
        if not (is_include or hasattr(entry.callback, "cls")):
            continue
        converters = entry.pattern.converters
        variables = outer.variables | {
            name: converters[name].to_python if name in converters else str
            for name in entry.pattern.regex.groupindex
        }
        if is_include:
            namespaces = (*outer.namespaces, *filter(None, [entry.namespace]))
            inner = Route(variables, outer.defaults | entry.default_kwargs, namespaces)
            yield from _walk(entry.url_patterns, inner)
        else:
            defaults, view = outer.defaults | entry.default_args, entry.callback
            yield view, Route(variables, defaults, outer.namespaces, entry.name, view.initkwargs)
