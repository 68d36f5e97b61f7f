"""Whether a view's permissions refuse a user whatever the arguments are.

This only keeps an action off the list. In any doubt it is listed, and the real dispatch decides.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from django.core.exceptions import PermissionDenied
from rest_framework import exceptions, permissions

from mcp_tools.declarations.context import Context
from mcp_tools.drf.set_up import prepared_by


def is_refused_outright(
    make_view: Callable[[Context], Any], context: Context, variables: list[str]
) -> bool:
    try:
        view = make_view(context)
        request = view.request
        request._full_data = request._request.GET = _Unknown()
        if variables:
            view.kwargs = request.parser_context["kwargs"] = _Unknown()
            request.resolver_match.kwargs = view.kwargs
        rules, prepared = view.get_permissions(), prepared_by(view.__class__)
        if prepared != frozenset():
            stock = [rule for rule in rules if type(rule).has_permission in _STOCK]
            if not all(rule.has_permission(request, view) for rule in stock):
                return True
            if prepared is None:
                return False
            for each in (view, request, request._request):
                each.__class__ = _blind_to(each.__class__, prepared)
            rules = view.get_permissions()
        return not all(rule.has_permission(request, view) for rule in rules)
    except (PermissionDenied, exceptions.PermissionDenied, exceptions.NotAuthenticated):
        return True
    except Exception:
        return False


_STOCK = (
    permissions.DjangoModelPermissions.has_permission,
    permissions.IsAdminUser.has_permission,
    permissions.IsAuthenticated.has_permission,
    permissions.IsAuthenticatedOrReadOnly.has_permission,
)


@cache
def _blind_to(kind: type, attributes: frozenset[str]) -> type:
    """A rule that looks at what is yet to be prepared cannot be decided now."""
    unknown = property(_Unknown.__getattr__)
    return type(kind.__name__, (kind,), dict.fromkeys(attributes, unknown))


class _Unknown:
    """Arguments that are yet to be given. A rule that looks at them cannot be decided now."""

    def __getattr__(self, *anything: Any) -> NoReturn:
        raise LookupError("The arguments are not known yet.")

    __getitem__ = __contains__ = __iter__ = __len__ = __getattr__
