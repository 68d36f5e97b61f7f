"""The actions that the URLconf serves under a prefix."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from rest_framework import generics
from rest_framework.routers import APIRootView
from rest_framework.viewsets import ViewSetMixin

from mcp_tools.drf.actions import STANDARD_ACTIONS, Action, declared_model
from mcp_tools.drf.routes import Route, all_routes

_METHODS = ("get", "post", "put", "patch", "delete")
_SCHEMA_PACKAGES = ("rest_framework.schemas.", "drf_spectacular.", "drf_yasg.")


def routes_under(prefix: str) -> list[Route]:
    """The prefix ends at a slash, so "api/v1" does not take in "api/v10/"."""
    start = f"{prefix.strip('/')}/".lstrip("/")
    start = re.sub(r"<\w+:", "<", start)
    return [
        route
        for route in all_routes()
        if f"{route.template}/".startswith(start) and not _is_about_the_api(route)
    ]


def actions_at(route: Route) -> Iterator[Action]:
    kind, initkwargs = route.view.cls, route.initkwargs
    allowed = initkwargs.get("http_method_names", kind.http_method_names)
    is_viewset = issubclass(kind, ViewSetMixin)
    basename = _basename(route) if is_viewset else _view_name(route)
    for method in _METHODS:
        name = route.view.actions.get(method) if is_viewset else _worker(kind, method)
        if name and method in allowed:
            detail = initkwargs.get("detail", STANDARD_ACTIONS.get(name, ("", False))[1])
            yield Action(kind, basename, name, method, detail, initkwargs, found_at=route)


def words_of(text: str) -> str:
    """A URL's fixed parts, or its name, as part of a tool's name."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", re.sub(r"<\w+>", " ", text)))


def _is_about_the_api(route: Route) -> bool:
    """Whether it is an index of links, or serves the API's schema."""
    kind = route.view.cls
    if any(base.__module__.startswith(_SCHEMA_PACKAGES) for base in kind.__mro__):
        return True
    is_root = words_of(route.name or "") in ("root", "api_root") and not route.variables
    return issubclass(kind, APIRootView) or (is_root and not hasattr(kind, "post"))


def _basename(route: Route) -> str:
    """A viewset that is routed by hand has none of its own."""
    if basename := route.initkwargs.get("basename"):
        return re.sub(r"[^A-Za-z0-9_-]+", "_", basename)
    model = declared_model(route.view.cls)
    return _view_name(route) if model is None else str(model._meta.model_name)


def _view_name(route: Route) -> str:
    return (
        words_of(route.name or "") or words_of(route.template) or words_of(route.view.cls.__name__)
    )


def _worker(kind: Any, method: str) -> str | None:
    """The method that does the work. A generic view's get() only calls list() or retrieve()."""
    if (handler := getattr(kind, method, None)) is None:
        return None
    handler = inspect.unwrap(handler)
    if handler.__module__ == generics.__name__:
        return next(str(name) for name in handler.__code__.co_names if name in STANDARD_ACTIONS)
    return method
