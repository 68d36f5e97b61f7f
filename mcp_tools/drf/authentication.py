"""Who a view takes its caller for."""

import inspect
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from mcp_tools.declarations.context import Context

Auth = Callable[[Context], Any] | None

# One list of tools asks for each of them, and the project's function may well query.
_known: WeakKeyDictionary[Context, dict[Auth, Any]] = WeakKeyDictionary()


def callers_own(context: Context) -> Any:
    return context.auth


def check_auth(auth: Any) -> None:
    if auth is not None and not callable(auth):
        raise ValueError("auth takes None, or a function of the context.")


def credential(auth: Auth, context: Context) -> Any:
    if auth is None:
        return None
    known = _known.setdefault(context, {})
    if auth not in known:
        known[auth] = auth(context)
    return known[auth]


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


class Adoption:
    """Watches one request. `has_happened` also says whether it got past the decorators."""

    def __init__(self, request: Any, view_class: type, subclass: type) -> None:
        self._view_class, self._subclass = view_class, subclass
        self.has_happened = False
        request._mcp_adoption = self
        request.__class__ = _watched(request.__class__)

    def look(self) -> None:
        frame = inspect.currentframe()
        while frame and (frame := frame.f_back) and not self.has_happened:
            view = frame.f_locals.get("self")
            if type(view) is self._view_class:
                view.__class__ = self._subclass
                self.has_happened = True


@cache
def _watched(kind: type) -> type:
    def get_user(request: Any) -> Any:
        request._mcp_adoption.look()
        return vars(request)["_force_auth_user"]

    def set_user(request: Any, user: Any) -> None:
        vars(request)["_force_auth_user"] = user

    return type(kind.__name__, (kind,), {"_force_auth_user": property(get_user, set_user)})
