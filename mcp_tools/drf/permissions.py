"""Whether a view's permissions refuse a user whatever the arguments are.

This only keeps an action off the list. In any doubt it is listed, and the real dispatch decides.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from django.core.exceptions import PermissionDenied
from rest_framework import exceptions, permissions, views

from mcp_tools.declarations.context import Context

# A view that overrides one of these may set things up for its permissions to look at.
_SET_UP = ("dispatch", "initial", "setup", "check_permissions", "perform_authentication")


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
        rules = view.get_permissions()
        if any(getattr(type(view), name) is not getattr(views.APIView, name) for name in _SET_UP):
            rules = [rule for rule in rules if type(rule) in _STOCK]
        return not all(rule.has_permission(request, view) for rule in rules)
    except (PermissionDenied, exceptions.PermissionDenied, exceptions.NotAuthenticated):
        return True
    except Exception:
        return False


_STOCK = (
    permissions.DjangoModelPermissions,
    permissions.IsAdminUser,
    permissions.IsAuthenticated,
    permissions.IsAuthenticatedOrReadOnly,
)


class _Unknown:
    """Arguments that are yet to be given. A rule that looks at them cannot be decided now."""

    def __getattr__(self, *anything: Any) -> NoReturn:
        raise LookupError("The arguments are not known yet.")

    __getitem__ = __contains__ = __iter__ = __len__ = __getattr__
