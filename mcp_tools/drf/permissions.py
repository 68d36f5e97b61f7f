"""Whether a view's permissions refuse a user whatever the arguments are.

This only keeps an action off the list. In any doubt it is listed, and the real dispatch decides.
"""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from django.conf import settings
from django.core.exceptions import PermissionDenied
from rest_framework import exceptions, permissions
from rest_framework.views import APIView
from rest_framework.viewsets import ViewSetMixin

from mcp_tools.declarations.context import Context
from mcp_tools.drf.actions import Action
from mcp_tools.drf.authentication import credential
from mcp_tools.drf.fake_views import make_view
from mcp_tools.drf.set_up import may_set_permissions_aside, prepared_by

_STOCK = (
    permissions.DjangoModelPermissions.has_permission,
    permissions.IsAdminUser.has_permission,
    permissions.IsAuthenticated.has_permission,
    permissions.IsAuthenticatedOrReadOnly.has_permission,
)
# These read only the request's user and method.
_BY_USER = (
    permissions.AllowAny,
    permissions.IsAdminUser,
    permissions.IsAuthenticated,
    permissions.IsAuthenticatedOrReadOnly,
)


class MayUse:
    """The rule that an action's tool has, beside any from permission=."""

    description = "the viewset's permission classes"

    def __init__(self, action: Action) -> None:
        self._action = action

    def __call__(self, context: Context) -> bool:
        try:
            return not _is_refused(self._action, context)
        except (PermissionDenied, exceptions.PermissionDenied, exceptions.NotAuthenticated):
            return False
        except Exception:
            return True


def _is_refused(action: Action, context: Context) -> bool:
    auth = credential(action.auth, context)
    if may_set_permissions_aside(action.viewset):
        return False
    classes = _fixed_classes(action)
    if classes is None or any(kind not in _BY_USER for kind in classes):
        return _is_refused_by_view(action, make_view(action, context, auth))
    # Every call asks this too, so no view or request is built where none would be read.
    request = SimpleNamespace(user=context.user, method=action.method.upper())
    return not all(kind().has_permission(request, None) for kind in classes)


def _fixed_classes(action: Action) -> Sequence[Any] | None:
    """The permission classes, if no code of the view's own has a say in them or in the user."""
    view = action.viewset
    is_stock = (
        view.__init__ is APIView.__init__
        and view.get_permissions is APIView.get_permissions
        and view.initialize_request in (APIView.initialize_request, ViewSetMixin.initialize_request)
    )
    initkwargs = action.own_initkwargs | action.route.initkwargs
    classes = initkwargs.get("permission_classes", view.permission_classes)
    return classes if is_stock and isinstance(classes, list | tuple) else None


def _is_refused_by_view(action: Action, view: Any) -> bool:
    _hide_arguments(view, action)
    request, rules, prepared = view.request, view.get_permissions(), prepared_by(action.viewset)
    if prepared is None or prepared:
        stock = [rule for rule in rules if type(rule).has_permission in _STOCK]
        if not all(rule.has_permission(request, view) for rule in stock):
            return True
        if prepared is None:
            return False
        for each in (view, request, request._request):
            each.__class__ = _blind_to(each.__class__, prepared)
        rules = view.get_permissions()
    if action.is_routed and not all(path.startswith("django.") for path in settings.MIDDLEWARE):
        rules = [rule for rule in rules if _is_self_contained(rule)]
    return not all(rule.has_permission(request, view) for rule in rules)


def _hide_arguments(view: Any, action: Action) -> None:
    request = view.request
    request._full_data = request._request.GET = _Unknown()
    if action.variables:
        view.kwargs = request.parser_context["kwargs"] = _Unknown()
        request.resolver_match.kwargs = view.kwargs
    if action.is_routed:
        request._request.__class__ = _before_middleware(request._request.__class__)
    if getattr(view, "queryset", None) is not None and hasattr(view, "get_queryset"):
        view.__class__ = _with_model(view.__class__)


@cache
def _with_model(kind: Any) -> type:
    """Model permissions ask for the rows only to learn their model, which is known without them."""

    def get_queryset(view: Any) -> Any:
        with suppress(Exception):
            return kind.get_queryset(view)
        return _Unknown(model=view.queryset.model)

    return type(
        kind.__name__, (kind,), {"__module__": kind.__module__, "get_queryset": get_queryset}
    )


@cache
def _before_middleware(kind: type) -> type:
    """What the request lacks, such as a tenant, middleware or a decorator may yet put there."""

    def missing(request: Any, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("_") else LookupError)(name)

    return type(kind.__name__, (kind,), {"__getattr__": missing})


@cache
def _blind_to(kind: type, attributes: frozenset[str]) -> type:
    """A rule that looks at what is yet to be prepared cannot be decided now."""
    unknown = property(_Unknown.__getattr__)
    return type(kind.__name__, (kind,), dict.fromkeys(attributes, unknown))


def _is_self_contained(rule: Any) -> bool:
    """Whether it goes by its arguments alone, and not by, say, the current tenant."""
    operands = [getattr(rule, name) for name in ("op1", "op2") if hasattr(rule, name)]
    kind: type = type(rule)
    return _uses_no_state(kind) and all(map(_is_self_contained, operands))


@cache
def _uses_no_state(kind: type) -> bool:
    for base in kind.__mro__:
        for name, member in vars(base).items():
            function = getattr(member, "__func__", member)
            if not inspect.isfunction(function) or name == "has_object_permission":
                continue
            if function.__module__ == permissions.__name__:
                continue
            used = inspect.getclosurevars(function)
            values = [*used.globals.values(), *used.nonlocals.values()]
            names = function.__code__.co_names
            # A model's manager may be scoped.
            if "objects" in names or not all(_is_constant(value, names) for value in values):
                return False
    return True


def _is_constant(value: Any, names: tuple[str, ...] = ()) -> bool:
    """A module is, if all that the code may take from it is, as with an app's own settings."""
    if any(value is each for each in (settings, permissions, exceptions)):
        return True
    if type(value) is ModuleType:
        taken = [getattr(value, name) for name in names if hasattr(value, name)]
        return bool(taken) and all(map(_is_constant, taken))
    return issubclass(type(value), type | str | int | tuple | frozenset)


class _Unknown:
    """What is yet to be given. A rule that looks at it cannot be decided now."""

    def __init__(self, **known: Any) -> None:
        vars(self).update(known)

    def __getattr__(self, *anything: Any) -> NoReturn:
        raise LookupError("The arguments are not known yet.")

    __getitem__ = __contains__ = __iter__ = __len__ = __getattr__
