"""One thing that a DRF view does: an action of a viewset, or a method of any other view."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.db.models.base import ModelBase
from rest_framework.versioning import URLPathVersioning
from rest_framework.viewsets import ViewSetMixin

from mcp_tools.drf.authentication import Auth, callers_own
from mcp_tools.drf.overrides import subclass_for, without_handlers
from mcp_tools.drf.routes import Route, routes_of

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


def declared_model(view: Any) -> Any:
    """That of its queryset, or else the one that it names as Django's generic views do."""
    model = getattr(getattr(view, "queryset", None), "model", getattr(view, "model", None))
    return model if isinstance(model, ModelBase) else None
