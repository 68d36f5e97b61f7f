"""Every DRF view under a URL prefix, as tools: finding the views, and naming their tools."""

import inspect
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from django import db
from django.apps import apps
from rest_framework import generics
from rest_framework.viewsets import ViewSetMixin

from mcp_tools.declarations.handlers import blame
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.registry import registry as default_registry
from mcp_tools.declarations.tools import Tool
from mcp_tools.drf.actions import (
    STANDARD_ACTIONS,
    Action,
    Route,
    all_routes,
    declared_model,
    lead_of,
)
from mcp_tools.drf.authentication import Authenticators, authenticators_in, callers_own, check_auth
from mcp_tools.drf.introspection import looks_sound, models_of, sign_in_problem_of
from mcp_tools.drf.viewsets import ActionHandler, ActionOptions, hints_for, tool_for
from mcp_tools.exceptions import DeclarationError
from mcp_tools.openapi.responses import Auth
from mcp_tools.openapi.routes import is_about_the_api, shortest_names, words_of
from mcp_tools.secrets.policy import is_secret_model
from mcp_tools.sources.bulk import Bulk


def register_api(
    prefix: str,
    *,
    writes: bool = False,
    exclude: Iterable[str] = (),
    options: Mapping[str, ActionOptions] | None = None,
    auth: Auth = callers_own,
    authenticators: Authenticators = (),
    middleware: bool = True,
    registry: Registry = default_registry,
) -> None:
    """Declare a tool for each action and method of the DRF views that are routed under `prefix`.

    Those that may write start switched off, unless `writes` is true. `exclude` and the keys of
    `options` are patterns over the tools' names, such as "destroy_*". `authenticators` are further
    classes by which the site's users sign in.
    """
    with blame(f"register_api({prefix!r})"):
        if not isinstance(prefix, str):
            raise ValueError("it takes the start of the API's URLs, such as 'api/'.")
        check_auth(auth)
        settings = {"auth": auth, "authenticators": authenticators_in(authenticators)}
    bulk = Bulk(writes, exclude, options, ActionOptions.__annotations__)
    registry.add_source(_API(prefix, bulk, registry, middleware=middleware, **settings).tools)


class _API:
    def __init__(self, prefix: str, bulk: Bulk, registry: Registry, **settings: Any) -> None:
        self._prefix, self._bulk, self._registry, self._settings = prefix, bulk, registry, settings
        self._location = f"register_api({prefix!r})"
        self._has_database = True

    def tools(self) -> Iterator[Tool]:
        routes = routes_under(self._prefix)
        if not routes:
            self._registry.left_out[self._location] = "No DRF view is routed under that prefix."
        actions = [action for route in routes for action in actions_at(route)]
        declared = self._declared()
        # These count in the naming too, so that declaring one by hand renames no other.
        overridden = {action: declared.get((action.route, action.method)) for action in actions}
        names = names_for(actions, self._registry.tools.keys() - overridden.values())
        offered = defaultdict(list)
        for action in actions:
            if not (
                overridden[action] or (names.get(action) and self._bulk.excludes(names[action]))
            ):
                offered[action.viewset, action.basename].append(action)
        leads = set(map(lead_of, offered.values()))
        for action in chain.from_iterable(offered.values()):
            name = names.get(action)
            configured = replace(action, is_lead=action in leads, **self._settings)
            if any(map(is_secret_model, models_of(configured))):
                continue
            if name is None or name in self._registry.tools:
                self._leave_out(action, "Another tool has its name. Give its URL another name.")
            elif fault := action.route.fault or sign_in_problem_of(configured):
                self._leave_out(action, fault)
            else:
                with blame(self._location):
                    options = self._options_for(name, action)
                    tool = tool_for(configured, options, self._handler, self._registry)
                yield tool

    def _options_for(self, name: str, action: Action) -> dict[str, Any]:
        own_names = (action.viewset.__name__, action.route.name or action.basename, action.name)
        return self._bulk.options_for(name, hints_for(action), *own_names)

    def check(self, handler: ActionHandler) -> None:
        """Note an action that cannot be described. Nothing can be said without the database."""
        try:
            if self._has_database and not looks_sound(handler.action):
                _ = handler.contract
        except (db.Error, DeclarationError) as error:
            if _is_from_database(error):
                self._has_database = False
            else:
                self._leave_out(handler.action, str(error).removeprefix(f"{handler.location}: "))

    def _declared(self) -> dict[tuple[Route, str], str]:
        """What has a tool already keeps that one alone, with whatever limits it was given."""
        return {
            (tool.handler.action.route, tool.handler.action.method): name
            for name, tool in self._registry.tools.items()
            if isinstance(tool.handler, ActionHandler)
        }

    def _handler(self, action: Action) -> ActionHandler:
        return _FoundHandler(action, self)

    def _leave_out(self, action: Action, reason: str) -> None:
        where = f"{action.location} ({action.method.upper()} /{action.route.template})"
        self._registry.left_out[where] = f"{reason[:1].upper()}{reason[1:]}"


class _FoundHandler(ActionHandler):
    """No one asked for this tool by name, so a fault in it is a warning and never an error."""

    def __init__(self, action: Action, api: _API) -> None:
        super().__init__(action)
        self._api = api

    def is_plainly_sound(self) -> bool:
        self._api.check(self)
        return True


def _is_from_database(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, db.Error) or _is_from_database(error.__cause__))


_METHODS = ("get", "post", "put", "patch", "delete")


def routes_under(prefix: str) -> list[Route]:
    """The prefix ends at a slash, so "api/v1" does not take in "api/v10/"."""
    start = f"{prefix.strip('/')}/".lstrip("/")
    start = re.sub(r"<\w+:", "<", start)
    return [
        route
        for route in all_routes()
        if f"{route.template}/".startswith(start) and not is_about_the_api(route)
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


def names_for(actions: list[Action], taken: Collection[str]) -> dict[Action, str]:
    """The shortest name that tells each apart. An action that nothing tells apart has none."""
    labels, methods = defaultdict(set), defaultdict(set)
    for action in actions:
        labels[action.basename, action.is_of_viewset].add(_app_label(action))
        methods[action.viewset, action.name].add(action.method)
    choices = {
        action: _choices(
            action,
            needs_label=len(labels[action.basename, action.is_of_viewset]) > 1,
            needs_method=len(methods[action.viewset, action.name]) > 1,
        )
        for action in actions
    }
    return shortest_names(choices, taken)


def _choices(action: Action, needs_label: bool, needs_method: bool) -> list[str]:
    verb = action.name if action.is_of_viewset else action.method
    label = _app_label(action) if needs_label else ""
    url = words_of(action.route.template).removesuffix(f"_{verb}")
    variables = "_".join(["by", *action.route.variables]) if action.route.variables else ""
    method = action.method if needs_method else ""
    options = [(label, action.basename), (url,), (url, variables)]
    return ["_".join(filter(None, (verb, *parts, method))) for parts in options]


def _app_label(action: Action) -> str:
    model = getattr(action.setting("queryset"), "model", None)
    if model is not None:
        return str(model._meta.app_label)
    module = action.viewset.__module__
    app = apps.get_containing_app_config(module)
    return app.label if app else words_of(module.partition(".")[0])
