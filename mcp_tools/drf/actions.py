"""What a DRF view does, and where the URLconf serves it.

An action is one of a viewset's, or a method of any other view.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from django.conf import settings
from django.db.models.base import ModelBase
from django.urls import URLResolver, get_resolver
from rest_framework.settings import api_settings
from rest_framework.versioning import URLPathVersioning
from rest_framework.viewsets import ViewSetMixin

from mcp_tools.drf.authentication import callers_own
from mcp_tools.drf.overrides import subclass_for, without_handlers
from mcp_tools.openapi.responses import Auth
from mcp_tools.openapi.routes import Route as BaseRoute
from mcp_tools.openapi.routes import is_drf, walk


class Route(BaseRoute):
    @property
    def initkwargs(self) -> dict[str, Any]:
        return getattr(self.view, "initkwargs", {})

    @property
    def is_decorated(self) -> bool:
        """Whether the URLconf wraps the view in more than the csrf_exempt() that DRF gives it."""
        return hasattr(getattr(self.view, "__wrapped__", None), "csrf_exempt")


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
    found = list(walk(resolver.url_patterns, Route(), is_drf))
    suffix = api_settings.FORMAT_SUFFIX_KWARG
    # One as_view() has one dict of these, whatever decorates it on each route.
    plain = {id(route.initkwargs) for route in found if suffix not in route.variables}
    return [r for r in found if suffix not in r.variables or id(r.initkwargs) not in plain]


@lru_cache(maxsize=4)
def _index(resolver: URLResolver) -> defaultdict[tuple[type, str, str], list[Route]]:
    index = defaultdict(list)
    for route in _routes(resolver):
        for method, action in getattr(route.view, "actions", {}).items():
            index[route.view.cls, action, method].append(route)
    return index


# Each one's HTTP method, and whether it takes one object.
STANDARD_ACTIONS = {
    "list": ("get", False),
    "retrieve": ("get", True),
    "create": ("post", False),
    "update": ("put", True),
    "partial_update": ("patch", True),
    "destroy": ("delete", True),
}
WRITES = ("create", "update", "partial_update")  # Those that take a serializer's fields.


@dataclass(eq=False)
class Action:
    viewset: Any  # Or any other APIView.
    basename: str
    name: str  # Of the method that does the work.
    method: str
    detail: bool
    own_initkwargs: dict[str, Any]
    url_path: str = ""
    serializer: Any = None
    parameters: tuple[Any, ...] = ()
    url_kwargs: tuple[str, ...] | None = None
    version: str | None = None
    auth: Auth = callers_own
    authenticators: tuple[type, ...] = ()
    middleware: bool = True
    is_read: bool = True  # False if its tool is declared to write.
    found_at: Route | None = None
    is_lead: bool = True  # Whether its tool is the one that has the viewset's docstring.

    @property
    def location(self) -> str:
        # @api_view renames its class, and leaves the qualified name as it was.
        name = self.viewset.__qualname__.replace("WrappedAPIView", self.viewset.__name__)
        return f"{self.viewset.__module__}.{name}.{self.name}"

    @property
    def is_of_viewset(self) -> bool:
        return issubclass(self.viewset, ViewSetMixin)

    @property
    def is_routed(self) -> bool:
        """Whether a call is a request for its URL, through the site's middleware."""
        return self.middleware and self.route.view is not None

    @property
    def lookup(self) -> tuple[str, str]:
        """The field that finds one object, and the URL variable that holds its value."""
        name = self.setting("lookup_field") or "pk"
        return name, self.setting("lookup_url_kwarg") or name

    def lookup_text(self, row: Any) -> str:
        """What a URL has for this row. The field may cross a relation, or end in "iexact"."""
        value = row
        for name in self.lookup[0].split("__"):
            value = getattr(value, name, value)
        return str(value)

    def setting(self, name: str) -> Any:
        """An attribute that the view has for this action, or None."""
        return self.own_initkwargs.get(name, getattr(self.viewset, name, None))

    def routed_setting(self, name: str) -> Any:
        """As setting(), with what the URLconf gives as_view()."""
        return self.route.initkwargs.get(name, self.setting(name))

    @cached_property
    def route(self) -> Route:
        if self.found_at:
            return self.found_at
        routes = routes_of(self.viewset, self.name, self.method)
        # Under NamespaceVersioning, a route's namespace is its version.
        routes.sort(key=lambda route: self.version not in route.namespaces)
        names = list(self.url_kwargs or ())
        if self.detail:
            names.append(self.lookup[1])
        names += re.findall(r"<(?:\w+:)?(\w+)>", self.url_path)
        fitting = [route for route in routes if route.variables.keys() >= set(names)]
        # A route by hand may call its lookup something else. One with none is an alias, as "me/".
        others = [route for route in routes if route.variables and self.url_kwargs is None]
        return next(iter(fitting or others), Route(dict.fromkeys(names, str)))

    def is_served_by(self, view: Any) -> bool:
        """Whether a view from the URLconf answers the action's HTTP method with the action."""
        if getattr(view, "cls", None) is not self.viewset:
            return False
        return not self.is_of_viewset or view.actions.get(self.method) == self.name

    @property
    def variables(self) -> list[str]:
        """The URL variables that the caller gives."""
        return [name for name in self.route.variables if name not in self.fixed_kwargs]

    def convert(self, variable: str, text: str) -> Any:
        """As the URLconf would. Raises ValueError."""
        pattern = getattr(self.viewset, "lookup_value_regex", None)
        if variable == self.lookup[1] and pattern and not re.fullmatch(pattern, text):
            raise ValueError(text)
        return self.route.variables[variable](text)

    @cached_property
    def fixed_kwargs(self) -> dict[str, Any]:
        """The URL variables that are not the caller's to choose."""
        scheme, fixed = self.viewset.versioning_class, dict(self.route.defaults)
        if scheme and issubclass(scheme, URLPathVersioning):
            version = self.version or scheme.default_version
            if version and scheme.version_param in self.route.variables:
                fixed[scheme.version_param] = version
        return fixed

    @cached_property
    def view_class(self) -> Any:
        return subclass_for(self.viewset, self.serializer, self.version)

    @cached_property
    def view_function(self) -> Callable[..., Any]:
        """A view of our subclass, for when the URLconf's own function is not called."""
        return self.as_view(self.view_class)

    @cached_property
    def class_without_handlers(self) -> Any:
        return without_handlers(self.view_class, self.name)

    def as_view(self, kind: Any) -> Callable[..., Any]:
        initkwargs = self.own_initkwargs | self.route.initkwargs
        arguments = []
        if self.is_of_viewset:
            arguments.append({self.method: self.name})
            initkwargs = {"basename": self.basename, "detail": self.detail} | initkwargs
        view: Callable[..., Any] = kind.as_view(*arguments, **initkwargs)
        return view


def lead_of(actions: Iterable[Action]) -> Action | None:
    """Which of one viewset's actions says what its rows are: a list, a read, or else the first."""
    return min(actions, key=lambda a: (a.name != "list", a.name != "retrieve"), default=None)


def declared_model(view: Any) -> Any:
    """That of its queryset, or else the one that it names as Django's generic views do."""
    model = getattr(getattr(view, "queryset", None), "model", getattr(view, "model", None))
    return model if isinstance(model, ModelBase) else None
