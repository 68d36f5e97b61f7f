"""Which of an API's tools a caller has.

Each view is dispatched, inside the site, as far as its handler. It is hidden only if it refuses
without a look at any argument. In any doubt it is listed, and the real dispatch decides.
"""

import inspect
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, QueryDict
from rest_framework import exceptions, permissions
from rest_framework.views import APIView

from mcp_tools.calls import catalog
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.registry import Registry
from mcp_tools.drf.actions import STANDARD_ACTIONS, Action, views_beside
from mcp_tools.drf.authentication import Adoption
from mcp_tools.drf.dispatch import Payload, keeping_nothing, match_for, request_for
from mcp_tools.drf.introspection import sign_in_problem_of
from mcp_tools.drf.tables import table_for
from mcp_tools.openapi.responses import credential
from mcp_tools.site.middleware import needs_site_pass
from mcp_tools.site.passes import SitePass
from mcp_tools.stock import Unknown
from mcp_tools.threads.coroutines import wait_for

_REFUSALS = (PermissionDenied, exceptions.PermissionDenied, exceptions.NotAuthenticated)
# These read only the request's user and method.
_BY_USER = (
    permissions.AllowAny,
    permissions.IsAdminUser,
    permissions.IsAuthenticated,
    permissions.IsAuthenticatedOrReadOnly,
)
_DJANGOS_ATTRIBUTES = {"LANGUAGE_CODE", "COOKIES", "GET", "headers", "mcp_pass", "session"}
_NO_QUERY = QueryDict()
_PLACEHOLDERS = ("0", "00000000-0000-0000-0000-000000000000", "a")


class MayUse:
    """The rule that an action's tool has, beside any from permission=."""

    description = "the viewset's permission classes"

    def __init__(self, action: Action, registry: Registry) -> None:
        self.action, self._registry = action, registry

    @property
    def has_own_request(self) -> bool:
        return self.action.is_routed

    def __call__(self, context: Context) -> bool:
        if self.is_open_to(context):
            return True
        if self._has_no_sign_in:
            return False
        if self.action.is_routed and needs_site_pass():
            listings = _listings.setdefault(context, defaultdict(_Listing))
            return listings[self._is_table].allows(self, context)
        with keeping_nothing():
            return self.ask(context, context.request)

    def is_open_to(self, context: Context) -> bool:
        """A shortcut for DRF's simplest classes, which spares most calls a second request."""
        classes = self.action.routed_setting("permission_classes")
        if not self._is_declared or any(kind not in _BY_USER for kind in classes):
            return False
        request: Any = HttpRequest()
        request.user, request.method = context.user, self.action.method.upper()
        return all(kind().has_permission(request, None) for kind in classes)

    def ask(self, context: Context, like: HttpRequest, from_url: Any = ()) -> bool:
        """`from_url` names what middleware put on the request, perhaps from a placeholder."""
        if self.action.route.optional or (self._may_be_scoped and not self._is_declared):
            return True
        trial = _Trial(self.action, self._may_be_scoped)
        try:
            # A view may set a context variable, such as the tenant, which the next must not find.
            copy_context().run(trial.run, context, like, from_url if self._may_be_scoped else ())
        except _REFUSALS:
            trial.is_refused = not self._may_be_scoped
        except Exception:
            return True
        return bool(trial.looks) or not trial.is_refused

    def neighbours(self) -> list["MayUse"]:
        """The rules of the routed tools that are switched on. A query asks only about tables."""
        entries = catalog.current().entries(self._registry)
        rules = (rule for entry in entries if entry.enabled for rule in entry.tool.access.rules)
        routed = (rule for rule in rules if isinstance(rule, MayUse) and rule.action.is_routed)
        return [rule for rule in routed if rule._is_table == self._is_table]

    @cached_property
    def _is_table(self) -> bool:
        return table_for(self.action) is not None

    @cached_property
    def group(self) -> Hashable:
        """One request stands for the views of one folder that have the same permissions."""
        action = self.action
        path, lookup, _ = action.route.template.partition(f"<{action.lookup[1]}>")
        is_extra = action.is_of_viewset and not lookup and action.name not in STANDARD_ACTIONS
        folder = tuple(path.strip("/").split("/")[: -2 if is_extra else -1])
        classes = action.routed_setting("permission_classes")
        named = tuple(map(_classes_in, classes)) if self._is_declared else action.viewset
        return folder, named, self._may_be_scoped

    @cached_property
    def _has_no_sign_in(self) -> bool:
        return bool(sign_in_problem_of(self.action))

    @cached_property
    def _is_declared(self) -> bool:
        """Whether the view leaves the choice of its permissions and authenticators to DRF."""
        view, action = self.action.viewset, self.action
        return (
            view.get_permissions is APIView.get_permissions
            and view.get_authenticators is APIView.get_authenticators
            and isinstance(action.routed_setting("permission_classes"), list | tuple)
            and bool(action.routed_setting("authentication_classes"))
            and not self._has_no_sign_in
        )

    @property
    def _may_be_scoped(self) -> bool:
        """Whether a tenant may be set by code that a listing cannot run as a call would."""
        action = self.action
        if not action.is_routed:
            return False
        return action.route.is_decorated or (needs_site_pass() and self._has_tenant_variable)

    @cached_property
    def _has_tenant_variable(self) -> bool:
        """Any variable may name one, apart from the `pk` of a row with no other views below it."""
        action = self.action
        if action.variables != ["pk"]:
            return bool(action.variables)
        return bool(views_beside(action.route) - {action.viewset})


def _classes_in(rule: Any) -> Hashable:
    """Each use of | or & makes a new object, which older versions of DRF cannot hash."""
    operands = [each for name, each in vars(rule).items() if name.endswith("_class")]
    return rule if isinstance(rule, type) else tuple(map(_classes_in, operands))


@dataclass
class _Listing:
    """The answers that one caller has had from inside the site."""

    verdicts: dict[MayUse, bool] = field(default_factory=dict)
    groups: set[Hashable] = field(default_factory=set)  # Those asked at a URL of their own.

    def allows(self, rule: MayUse, context: Context) -> bool:
        """A call asks about one tool. A second question means a listing, so one pass asks all.

        Middleware may set a tenant for some paths only, so a refusal stands once its group has
        been asked at a URL of its own.
        """
        is_settled = self.verdicts.get(rule) or rule.group in self.groups
        if not is_settled or rule not in self.verdicts:
            others = rule.neighbours() if self.verdicts else []
            own = [each for each in others if each.group == rule.group]
            asked = dict.fromkeys([rule, *(own if self.groups else others)])
            if others:
                self.groups.add(rule.group)
            pending = [each for each in asked if not self.verdicts.get(each)]
            pending = [each for each in pending if each is rule or not each.is_open_to(context)]
            answers = _ask_in_site(rule.action, pending, context)
            self.verdicts |= dict.fromkeys([rule, *own], True) if answers is None else answers
        return self.verdicts[rule]


_listings: WeakKeyDictionary[Context, dict[bool, _Listing]] = WeakKeyDictionary()


def _ask_in_site(at: Action, rules: list[MayUse], context: Context) -> dict[MayUse, bool] | None:
    """None if the middleware lets no GET of that action's URL through."""

    def work(site_pass: SitePass[Any]) -> dict[MayUse, bool]:
        added = vars(site_pass.request).keys() - before - _DJANGOS_ATTRIBUTES
        from_url = [name for name in added if not name.startswith("_")]
        return {rule: rule.ask(context, site_pass.request, from_url) for rule in rules}

    with suppress(Exception), keeping_nothing():
        payload = Payload(url=_placeholders(at))
        request = request_for(at, context, payload, credential(at.auth, context))
        request.method = request.META["REQUEST_METHOD"] = "GET"
        before = set(vars(request))
        return SitePass(request, work).run()
    return None


def _placeholders(action: Action) -> dict[str, Any]:
    """Values for the URL's variables, with which a path can be made."""
    values: dict[str, Any] = {}
    for name in action.variables:
        for text in _PLACEHOLDERS:
            with suppress(ValueError):
                values.setdefault(name, action.convert(name, text))
    return values


class _Trial:
    """One view's dispatch, with every argument unknown."""

    def __init__(self, action: Action, may_be_scoped: bool) -> None:
        self._action, self.may_be_scoped = action, may_be_scoped
        self.is_refused = False
        self.looks: list[object] = []  # One item for each look at an argument.
        self.unknown: Any = Unknown(self.looks)

    def run(self, context: Context, like: HttpRequest, from_url: Any) -> None:
        action, unknown = self._action, self.unknown
        payload = Payload(instead=self._reach_handler)
        request = request_for(action, context, payload, credential(action.auth, context), like)
        request.resolver_match = match = match_for(action, payload)
        match.kwargs |= dict.fromkeys(action.variables, unknown)
        hidden = ["GET", *from_url]
        hidden += ["path", "path_info"] if action.variables else []
        hidden += [] if action.method == "get" else ["_body", "_post", "_files"]
        vars(request).update(dict.fromkeys(hidden, unknown), mcp_trial=self)
        view = _trial_view(action)
        Adoption(request, action.viewset, view.cls, action.authenticators)
        if inspect.isawaitable(response := view(request, **match.kwargs)):
            wait_for(response)

    def _reach_handler(self, view: Any) -> None:
        self.is_refused = False


_trial_views: WeakKeyDictionary[Action, Any] = WeakKeyDictionary()


def _trial_view(action: Action) -> Any:
    if action not in _trial_views:
        base = action.class_without_handlers
        kind = type(base.__name__, (_OnTrial, base), {"__module__": base.__module__})
        _trial_views[action] = action.as_view(kind)
    return _trial_views[action]


class _OnTrial:
    def initialize_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self.mcp_trial = trial = request.mcp_trial
        wrapped = super().initialize_request(request, *args, **kwargs)  # type: ignore[misc]
        if request.method != "GET":
            wrapped._data = wrapped._full_data = wrapped._files = trial.unknown
        return wrapped

    def perform_content_negotiation(self: Any, request: Any, force: bool = False) -> Any:
        renderer = self.get_renderers()[0]  # Nothing is rendered.
        return renderer, renderer.media_type

    def determine_version(self: Any, request: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The version is not the caller's to choose, so to look for it in the query is no look."""
        unknown, request._request.GET = request._request.GET, _NO_QUERY
        try:
            return super().determine_version(request, *args, **kwargs)  # type: ignore[misc]
        finally:
            request._request.GET = unknown

    def get_permissions(self) -> Any:
        rules = super().get_permissions()  # type: ignore[misc]
        if self.mcp_trial.may_be_scoped:
            rules = [rule for rule in rules if _lacks_a_right_of_djangos(rule, self)]
            self.mcp_lacks_right = bool(rules)
        return rules

    def get_queryset(self: Any) -> Any:
        """Model permissions ask for the rows only to learn their model."""
        looks, rows = self.mcp_trial.looks, None
        count = len(looks)
        with suppress(Exception):
            rows = super().get_queryset()  # type: ignore[misc]
            if len(looks) == count:
                return rows
        model = (self.queryset if rows is None else rows).model
        del looks[count:]
        return Unknown(looks, model=model)

    def permission_denied(self, *args: Any, **kwargs: Any) -> None:
        self.mcp_trial.is_refused = vars(self).get(
            "mcp_lacks_right", not self.mcp_trial.may_be_scoped
        )
        super().permission_denied(*args, **kwargs)  # type: ignore[misc]

    def handle_exception(self, error: Exception) -> Any:
        """The site's handler would report the error, and mark an open transaction for rollback."""
        if isinstance(error, _REFUSALS) and not self.mcp_trial.may_be_scoped:
            self.mcp_trial.is_refused = True
        return HttpResponse(status=403)


def _lacks_a_right_of_djangos(rule: Any, view: Any) -> bool:
    """Such as being staff, or a model's permission, which is the same in every tenant."""
    stock = permissions.DjangoModelPermissions
    if not isinstance(rule, stock):
        return type(rule) in _BY_USER and not rule.has_permission(view.request, view)
    if not all(path.startswith("django.") for path in settings.AUTHENTICATION_BACKENDS):
        return False
    return not stock.has_permission(rule, view.request, view)
