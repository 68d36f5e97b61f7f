"""Who a view takes its caller for.

A view's authenticators do not run, as the caller is known already. So a caller is signed in only to
a view that users can sign in to, and is anonymous to one that signs nobody in.
"""

import inspect
import traceback
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from django.core.exceptions import PermissionDenied
from django.utils.module_loading import import_string
from rest_framework import authentication
from rest_framework.request import Request
from rest_framework.settings import api_settings

from mcp_tools.declarations.context import Context

Authenticators = Iterable[type | str]

_FOR_USERS = (
    authentication.BasicAuthentication,
    authentication.SessionAuthentication,
    authentication.TokenAuthentication,
)
# A subclass that changes only these still signs in the same people.
_COSMETIC = {"authenticate_header", "enforce_csrf", "keyword", "www_authenticate_realm"}
_OF_ANY_CLASS = {*vars(type("Empty", (), {})), "__annotations__", "__annotate_func__"}
_OF_ANY_CLASS |= {"__firstlineno__", "__static_attributes__", "__classdictcell__"}


def callers_own(context: Context) -> Any:
    return context.auth


def check_auth(auth: Any) -> None:
    if auth is not None and not callable(auth):
        raise ValueError("auth takes None, or a function of the context.")


def note_wrong_credential(error: Exception, seen: Any) -> None:
    """Name the option in the log, if the view took request.auth for something that it is not."""
    kind = type(seen).__name__
    if not isinstance(error, AttributeError | TypeError) or repr(kind) not in str(error):
        return
    # Any variable may be None.
    if seen is None and ".auth" not in (traceback.extract_tb(error.__traceback__)[-1].line or ""):
        return
    error.add_note(
        f"The view may expect the site's own token as request.auth, which is a {kind} here. Give "
        "register_api() or register_viewset() auth=None, or a function that returns such a token."
    )


def authenticators_in(option: Authenticators) -> tuple[type, ...]:
    given = [option] if isinstance(option, str | type) else option
    classes = tuple(import_string(each) if isinstance(each, str) else each for each in given)
    if not all(isinstance(each, type) and hasattr(each, "authenticate") for each in classes):
        raise ValueError("authenticators takes authentication classes, or their dotted paths.")
    return classes


def sign_in_problem(classes: Sequence[type], named: Sequence[type]) -> str:
    """Why users cannot sign in to a view with these authenticators, if it has any."""
    defaults: Any = api_settings.DEFAULT_AUTHENTICATION_CLASSES
    known = (*_FOR_USERS, *defaults, *named)
    if not classes or any(_is_like(kind, base) for kind in classes for base in known):
        return ""
    names = ", ".join(f"{kind.__module__}.{kind.__qualname__}" for kind in classes)
    return (
        f"Only {names} signs anyone in to it. If any user of the site may sign in that way, name "
        "the class in authenticators=[...]."
    )


def _is_like(kind: type, base: type) -> bool:
    """Not so a subclass that looks its key up in another table, as one for partners may."""
    if not issubclass(kind, base):
        return False
    own = {name for each in kind.__mro__ if each not in base.__mro__ for name in vars(each)}
    return own <= _COSMETIC | _OF_ANY_CLASS


class Adoption:
    """Gives our subclass to the view that handles one request, and decides who is signed in.

    Only the URLconf's own function has the URL's decorators, and it has no hook for choosing its
    class. But DRF asks each request whether its user is forced, as it wraps it, and by then the
    view and its authenticators are on the stack. Nothing else relies on that. The other ways to
    reach them would patch DRF or the project's class, for every request of the site.
    """

    def __init__(self, request: Any, view_class: type, subclass: type, named: Sequence[type]):
        self._view_class, self._subclass, self._named = view_class, subclass, named
        self.has_happened = False  # So also whether the request got past the decorators.
        self._is_signed_in: bool | None = None
        request._mcp_adoption = self
        request.__class__ = _watched(request.__class__)

    def signs_in(self) -> bool:
        """Raises PermissionDenied if the authenticators that the view chose are not for users."""
        frame, classes = inspect.currentframe(), None
        while frame and (frame := frame.f_back) and self._is_signed_in is None:
            owner: Any = frame.f_locals.get("self")
            if classes is None and issubclass(type(owner), Request):
                classes = [type(each) for each in owner.authenticators]
            if type(owner) in (self._view_class, self._subclass):
                owner.__class__, self.has_happened = self._subclass, True
                if frame.f_code.co_name == "initialize_request" and classes is not None:
                    if sign_in_problem(classes, self._named):
                        raise PermissionDenied("Users cannot sign in to this view.")
                    self._is_signed_in = bool(classes)
        return self._is_signed_in is not False


@cache
def _watched(kind: type) -> type:
    def forced(name: str) -> property:
        return property(
            lambda request: vars(request)[name] if request._mcp_adoption.signs_in() else None,
            lambda request, value: vars(request).update({name: value}),
        )

    names = ("_force_auth_user", "_force_auth_token")
    return type(kind.__name__, (kind,), {name: forced(name) for name in names})
