"""Where the URLconf serves DRF's views, and the path that reaches each."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote

from django.conf import settings
from django.urls import LocalePrefixPattern, URLPattern, URLResolver, get_resolver
from django.urls.resolvers import RegexPattern
from django.utils.regex_helper import normalize
from rest_framework.settings import api_settings
from rest_framework.views import APIView

# A group of a regular expression, which may hold one level of others, or a path's variable.
_VARIABLE = re.compile(r"\(\?P<(\w+)>(?:\\.|\[[^\]]*\]|\([^()]*\)|[^()])*\)|<(?:\w+:)?(\w+)>")


@dataclass(frozen=True, eq=False)
class Route:
    # Each variable's name, and the function that converts its text.
    variables: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    namespaces: tuple[str, ...] = ()
    patterns: tuple[Any, ...] = ()  # From the root URLconf down.
    name: str | None = None
    view: Any = None  # With its decorators. None for a viewset that is not routed.

    @property
    def initkwargs(self) -> dict[str, Any]:
        return getattr(self.view, "initkwargs", {})

    @property
    def is_decorated(self) -> bool:
        """Whether the URLconf wraps the view in more than the csrf_exempt() that DRF gives it."""
        return hasattr(getattr(self.view, "__wrapped__", None), "csrf_exempt")

    @property
    def fault(self) -> str | None:
        """Why no path can be made for it, if so."""
        for regex in (each.regex for each in self.patterns):
            if regex.groups and not regex.groupindex:
                return "Its URL has groups without names. Name them."
            if "|" in regex.pattern and normalize(regex.pattern) == [("", [])]:
                return "Django cannot reverse its URL. Put each | inside a named group."
        return None

    @cached_property
    def optional(self) -> set[str]:
        """The variables that its URL can do without."""
        return {
            name
            for each in self.patterns
            for _, needed in normalize(each.regex.pattern)
            for name in each.regex.groupindex.keys() - needed
        }

    @cached_property
    def template(self) -> str:
        """Such as "api/rooms/<pk>/", however it was written, and without a language prefix."""
        parts = [str(each) for each in self.patterns if not isinstance(each, LocalePrefixPattern)]
        text = "".join(re.sub(r"^\^|(\$|\\Z)$", "", part) for part in parts)
        text = _VARIABLE.sub(lambda match: f"<{match[1] or match[2]}>", text)
        return text.replace("\\", "").replace("/?", "/")

    def path(self, values: dict[str, Any]) -> str:
        """Unquoted, and without the script prefix. Raises NoReverseMatch."""
        return "/" + unquote(self._resolver.reverse(self.view, **values))

    @cached_property
    def _resolver(self) -> URLResolver:
        """Of this route alone: it may have no name, or one that another route has too."""
        *outer, last = self.patterns
        entry: Any = URLPattern(last, self.view)
        for pattern in reversed(outer):
            entry = URLResolver(pattern, [entry])
        return URLResolver(RegexPattern("^/"), [entry])


def all_routes() -> list[Route]:
    """In the URLconf's order, and without those that only add a format suffix to another."""
    return _routes(get_resolver()) if getattr(settings, "ROOT_URLCONF", None) else []


def routes_of(viewset: type, action: str, method: str) -> list[Route]:
    """The routes to an action, those with the fewest variables first."""
    if not all_routes():
        return []
    routes = _index(get_resolver())[viewset, action, method]
    return sorted(routes, key=lambda route: len(route.variables))


def views_beside(route: Route) -> set[type]:
    """Those whose routes are the same as this one up to its first variable."""
    return _by_start(get_resolver())[route.template.partition("<")[0]]


@lru_cache(maxsize=4)
def _by_start(resolver: URLResolver) -> defaultdict[str, set[type]]:
    views = defaultdict(set)
    for route in _routes(resolver):
        if route.variables:
            views[route.template.partition("<")[0]].add(route.view.cls)
    return views


@lru_cache(maxsize=4)
def _routes(resolver: URLResolver) -> list[Route]:
    routes, suffix = list(_walk(resolver.url_patterns, Route())), api_settings.FORMAT_SUFFIX_KWARG
    # One as_view() has one dict of these, whatever decorates it on each route.
    plain = {id(route.initkwargs) for route in routes if suffix not in route.variables}
    return [r for r in routes if suffix not in r.variables or id(r.initkwargs) not in plain]


@lru_cache(maxsize=4)
def _index(resolver: URLResolver) -> defaultdict[tuple[type, str, str], list[Route]]:
    index = defaultdict(list)
    for route in _routes(resolver):
        for method, action in getattr(route.view, "actions", {}).items():
            index[route.view.cls, action, method].append(route)
    return index


def _walk(entries: Iterable[Any], outer: Route) -> Iterator[Route]:
    for entry in entries:
        is_include = isinstance(entry, URLResolver)
        if not (is_include or _is_drf(entry.callback)):
            continue
        converters, patterns = entry.pattern.converters, (*outer.patterns, entry.pattern)
        variables = outer.variables | {
            name: converters[name].to_python if name in converters else str
            for name in entry.pattern.regex.groupindex
        }
        if is_include:
            namespaces = (*outer.namespaces, *filter(None, [entry.namespace]))
            inner = Route(variables, outer.defaults | entry.default_kwargs, namespaces, patterns)
            yield from _walk(entry.url_patterns, inner)
        else:
            defaults = outer.defaults | entry.default_args
            yield Route(variables, defaults, outer.namespaces, patterns, entry.name, entry.callback)


def _is_drf(view: Any) -> bool:
    kind = getattr(view, "cls", None)
    return isinstance(kind, type) and issubclass(kind, APIView)
