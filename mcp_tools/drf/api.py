"""Every DRF view under a URL prefix, as tools."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from django import db

from mcp_tools.declarations.bulk import Bulk
from mcp_tools.declarations.handlers import blame
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.registry import registry as default_registry
from mcp_tools.declarations.tools import Tool
from mcp_tools.drf.actions import Action
from mcp_tools.drf.credentials import Auth, callers_own, check_auth
from mcp_tools.drf.discovery import actions_at, routes_under
from mcp_tools.drf.names import names_for
from mcp_tools.drf.routes import Route
from mcp_tools.drf.soundness import looks_sound
from mcp_tools.drf.viewsets import ActionHandler, ActionOptions, hints_for, tool_for
from mcp_tools.exceptions import DeclarationError


def register_api(
    prefix: str,
    *,
    writes: bool = False,
    exclude: Iterable[str] = (),
    options: Mapping[str, ActionOptions] | None = None,
    auth: Auth = callers_own,
    middleware: bool = True,
    registry: Registry = default_registry,
) -> None:
    """Declare a tool for each action and method of the DRF views that are routed under `prefix`.

    Those that may write start switched off, unless `writes` is true. `exclude` and the keys of
    `options` are patterns over the tools' names, such as "destroy_*".
    """
    with blame(f"register_api({prefix!r})"):
        if not isinstance(prefix, str):
            raise ValueError("it takes the start of the API's URLs, such as 'api/'.")
        check_auth(auth)
    bulk = Bulk(writes, exclude, options, ActionOptions.__annotations__)
    registry.add_source(_API(prefix, bulk, registry, auth=auth, middleware=middleware).tools)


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
        for action in actions:
            name = names.get(action)
            if overridden[action] or (name and self._bulk.excludes(name)):
                continue
            if name is None or name in self._registry.tools:
                self._leave_out(action, "Another tool has its name. Give its URL another name.")
            elif fault := action.route.fault:
                self._leave_out(action, fault)
            else:
                options = self._bulk.options_for(name, hints_for(action))
                with blame(self._location):
                    tool = tool_for(replace(action, **self._settings), options, self._handler)
                yield tool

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
