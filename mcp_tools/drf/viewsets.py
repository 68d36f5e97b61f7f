"""Which tools a viewset gives, what they are called, and what they say that they do."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from django import db
from django.core import checks
from django.db.models import QuerySet
from rest_framework.serializers import BaseSerializer
from rest_framework.viewsets import ViewSetMixin

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Contract, blame
from mcp_tools.declarations.permissions import Permission
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.registry import registry as default_registry
from mcp_tools.declarations.tools import Hint, Tool, ToolOptions, hints_in
from mcp_tools.drf.actions import STANDARD_ACTIONS, Action, lead_of
from mcp_tools.drf.authentication import Authenticators, authenticators_in, callers_own, check_auth
from mcp_tools.drf.dispatch import Payload, dispatch
from mcp_tools.drf.introspection import (
    api_view_function,
    fake_views,
    looks_sound,
    model_of,
    models_of,
    sign_in_problem_of,
)
from mcp_tools.drf.permissions import MayUse
from mcp_tools.drf.relations import changes_one_row, rows_reached
from mcp_tools.drf.rights import Rights, rights_for
from mcp_tools.drf.tables import ApiSource, table_for
from mcp_tools.openapi.responses import Auth
from mcp_tools.openapi.routes import HINTS
from mcp_tools.schemas.choices import Related
from mcp_tools.sources.expect import expecting
from mcp_tools.sources.relations import related_by_tools
from mcp_tools.sources.selection import selectable

_ADMIN_VERBS = {
    "list": "list",
    "retrieve": "view",
    "create": "add",
    "partial_update": "change",
    "destroy": "delete",
}


class ActionOptions(ToolOptions, total=False):
    serializer: type[BaseSerializer[Any]]
    parameters: Sequence[Any]  # As @extend_schema takes them.


Actions = Iterable[str] | Mapping[str, ActionOptions]


def register_viewset(
    viewset: type[Any],
    basename: str | None = None,
    actions: Actions | None = None,
    *,
    url_kwargs: Iterable[str] | None = None,
    version: str | None = None,
    auth: Auth = callers_own,
    authenticators: Authenticators = (),
    middleware: bool = True,
    registry: Registry = default_registry,
) -> None:
    """Declare a tool for each of a viewset's actions, or for the chosen ones.

    `actions` lists names, or maps each to options for its tool. One method of an action that has
    several is "name:method". `url_kwargs` are a nested route's, if the URLconf does not show them.
    `auth` gives what the view sees as request.auth. `authenticators` are further classes by which
    the site's users sign in.
    """
    with blame(f"{viewset.__module__}.{viewset.__qualname__}"):
        if not issubclass(viewset, ViewSetMixin):
            raise ValueError("only a ViewSet can be registered. See register_api().")
        check_auth(auth)
        declare_actions(
            viewset,
            basename,
            actions,
            ActionHandler,
            registry,
            url_kwargs=None if url_kwargs is None else tuple(url_kwargs),
            version=version,
            auth=auth,
            authenticators=authenticators_in(authenticators),
            middleware=middleware,
        )


def declare_actions(
    viewset: Any,
    basename: str | None,
    actions: Actions | None,
    handler: "Callable[[Action], ActionHandler]",
    registry: Registry,
    **settings: Any,
) -> None:
    found = list(_actions_of(viewset, basename or _basename_of(viewset)))
    chosen = _chosen(actions, found)
    offered = [each for each in found if chosen.keys() & {each.name, f"{each.name}:{each.method}"}]
    for action in offered:
        name, with_method = action.name, f"{action.name}:{action.method}"
        options = {**chosen.get(name, {}), **chosen.get(with_method, {})}
        if unknown := options.keys() - ActionOptions.__annotations__.keys():
            raise ValueError(f"the action {name!r} has no option {min(unknown)!r}.")
        options.setdefault("name", _name_for(action, found))
        options["annotations"] = {**hints_for(action), **hints_in(options.get("annotations", {}))}
        configured = replace(action, is_lead=action is lead_of(offered), **settings)
        registry.add_tool(tool_for(configured, options, handler, registry))


class ActionHandler:
    """Describes its action on first use, so that commands which list no tools never pay for it."""

    is_async, is_lazy, is_from_site = False, True, True

    def __init__(self, action: Action) -> None:
        self.action, self.location = action, action.location

    @property
    def has_own_request(self) -> bool:
        return self.action.is_routed

    @cached_property
    def summary(self) -> str:
        """The description's first paragraph, at a small part of the contract's cost."""
        with suppress(Exception):  # The contract says what is wrong, when it is asked for.
            return description_of(self.action).partition("\n\n")[0]
        return ""

    @cached_property
    def contract(self) -> Contract:
        from mcp_tools.drf.arguments import ActionContract  # Imports drf-spectacular.

        with blame(self.location):
            contract: Contract = ActionContract(
                self.action, self.send, self.related, partial(description_of, self.action)
            )
        method = self.action.method
        if method in ("put", "patch") and changes_one_row(self.action):
            contract = expecting(contract)
        return contract if method == "delete" else selectable(contract, is_write=method != "get")

    @cached_property
    def model(self) -> Any:
        """Whose rows it is about, if it is one of DRF's standard actions."""
        if self.action.name not in STANDARD_ACTIONS:
            return None
        return next(iter(models_of(self.action)), None)

    @property
    def stands_for(self) -> tuple[Any, str] | None:
        """The model and the verb of the admin's tool that does the same."""
        verb = _ADMIN_VERBS.get(self.action.name)
        return (self.model, verb) if verb else None

    @cached_property
    def table(self) -> ApiSource | None:
        return table_for(self.action)

    @property
    def is_plain_write(self) -> bool:
        """Whether an agent may undo it, unless the tool's options say otherwise."""
        return self.action.name in ("create", "update", "partial_update", "destroy")

    @property
    def rows_reached(self) -> Callable[..., list[Any]] | None:
        is_read = self.action.name in ("list", "retrieve")
        return partial(rows_reached, self.action, self.model) if is_read else None

    @cached_property
    def rights(self) -> Rights | None:
        return rights_for(self.action, self.send) if self.model else None

    def related(self, context: Context, argument: str, model: Any, key: Any) -> Related:
        """The rows that an argument may name. A view's own choices need not be readable."""
        return related_by_tools(context, model, key, shows_names=True)

    def send(self, context: Context, payload: Payload) -> Any:
        return dispatch(self.action, context, payload)

    def check(self) -> Iterator[checks.CheckMessage]:
        if problem := sign_in_problem_of(self.action):
            message = "It was left out of the MCP tools."
            yield checks.Warning(message, problem, self.location, "mcp_tools.W015")

    def is_plainly_sound(self) -> bool:
        with suppress(db.Error):
            return self.action.name in STANDARD_ACTIONS and looks_sound(self.action)
        return False


def options_by_action(actions: Actions) -> Mapping[str, ActionOptions]:
    """The `actions` argument in its fullest form."""
    if isinstance(actions, str):
        return {actions: {}}
    return actions if isinstance(actions, Mapping) else {name: {} for name in actions}


def hints_for(action: Action) -> dict[str, Any]:
    hints = HINTS[action.method]
    return dict(hints | ~Hint.DESTRUCTIVE if action.name == "create" else hints)


def tool_for(
    action: Action,
    options: dict[str, Any],
    handler: Callable[[Action], ActionHandler],
    registry: Registry,
) -> Tool:
    """`options` are any ActionOptions, with the name and the hints settled."""
    serializer, parameters = options.pop("serializer", None), options.pop("parameters", ())
    is_read = options["annotations"].get("readOnlyHint") is True
    action = replace(
        action, serializer=serializer, parameters=_parameters_in(parameters), is_read=is_read
    )
    options["permission"] = [*Permission(options.get("permission")).rules, MayUse(action, registry)]
    return Tool(handler=handler(action), **options)


def _basename_of(viewset: Any) -> str:
    if (queryset := getattr(viewset, "queryset", None)) is None:
        raise ValueError("the viewset has no queryset to name it by. Pass basename='...'.")
    return str(queryset.model._meta.model_name)


def _parameters_in(option: Sequence[Any]) -> tuple[Any, ...]:
    if isinstance(option, Mapping) or any(isinstance(each, str | Mapping) for each in option):
        raise ValueError("parameters takes a list, such as [OpenApiParameter('brief', bool)].")
    return tuple(option)


def _actions_of(viewset: Any, basename: str) -> Iterator[Action]:
    for name, (method, detail) in STANDARD_ACTIONS.items():
        if hasattr(viewset, name) and method in viewset.http_method_names:
            yield Action(viewset, basename, name, method, detail, {})
    for extra in viewset.get_extra_actions():
        allowed = extra.kwargs.get("http_method_names", viewset.http_method_names)
        for method, name in extra.mapping.items():
            if method in HINTS and method in allowed:
                yield Action(
                    viewset, basename, name, method, extra.detail, extra.kwargs, extra.url_path
                )


def _name_for(action: Action, found: list[Action]) -> str:
    name = f"{action.name}_{action.basename}"
    is_shared = any(other is not action and other.name == action.name for other in found)
    return f"{name}_{action.method}" if is_shared else name


def _chosen(actions: Actions | None, found: list[Action]) -> Mapping[str, Mapping[str, Any]]:
    names = dict.fromkeys(action.name for action in found)
    chosen = options_by_action(names.keys() if actions is None else actions)
    if unknown := chosen.keys() - names - {f"{each.name}:{each.method}" for each in found}:
        raise ValueError(f"there is no action {min(unknown)!r}. Choose from: {', '.join(names)}.")
    return chosen


_SUMMARIES = {
    "list": "List {many}.",
    "retrieve": "Get one {one}.",
    "create": "Create one {one}.",
    "update": "Replace one {one}. Send every required field.",
    "partial_update": "Change one {one}. Send only the fields to change.",
    "destroy": "Delete one {one}.",
}


def description_of(action: Action) -> str:
    from drf_spectacular.plumbing import get_doc

    handler = getattr(action.viewset, action.name)
    summary, declared = _declared(action)
    if declared and declared not in (get_doc(handler), get_doc(action.viewset)):
        return str(declared)
    own, general = _docs_of(action.viewset, action.name)
    if own:
        return "\n\n".join(filter(None, (summary, own)))
    if not summary and action.name == action.method:  # Only its docstring says what it is about.
        return f"{action.method.capitalize()} {_in_words(action.basename)}. {general}".strip()
    return f"{summary or _summary(action)}\n\n{general if action.is_lead else ''}".strip()


def _declared(action: Action) -> tuple[str | None, str | None]:
    """The summary and the description from @extend_schema, or from the view's own AutoSchema."""
    handler = getattr(action.viewset, action.name if action.is_of_viewset else action.method)
    schema = inspect.getattr_static(action.viewset, "schema", None)
    if "schema" not in getattr(handler, "kwargs", {}) and not hasattr(schema, "get_summary"):
        return None, None
    from mcp_tools.drf.openapi import inspecting

    with inspecting(next(fake_views(action)), action.method) as inspector:
        return inspector.get_summary(), inspector.get_description()


def _summary(action: Action) -> str:
    queryset = action.setting("queryset")
    model = queryset.model if isinstance(queryset, QuerySet) else model_of(next(fake_views(action)))
    one = model._meta.verbose_name if model else _in_words(action.basename)
    many = model._meta.verbose_name_plural if model else f"{one} records"
    fallback = f"{_in_words(action.name).capitalize()} ({{one}})."
    return _SUMMARIES.get(action.name, fallback).format(one=one, many=many)


def _docs_of(viewset: Any, name: str) -> tuple[str, str]:
    """The action's docstring and the viewset's, unless they come from a class for general use.

    That of a mixin or a base class tells a programmer about the class, and not about these rows.
    """
    from drf_spectacular.plumbing import get_doc

    shared = [
        base
        for base in viewset.__mro__[1:]
        if all(getattr(base, each, None) is None for each in ("queryset", "serializer_class"))
    ]
    handler = getattr(viewset, name)
    own = "" if api_view_function(handler) else get_doc(handler)
    general = get_doc(viewset)
    if name in _SUMMARIES and any(own == get_doc(vars(base).get(name)) for base in shared):
        own = ""
    if not viewset.__doc__ and any(general == get_doc(base) for base in shared):
        general = ""
    return own, general


def _in_words(name: str) -> str:
    return name.replace("_", " ")
