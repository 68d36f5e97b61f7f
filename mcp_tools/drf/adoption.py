"""Giving our subclass to the instance that the URLconf's own view function makes.

Only that function has the URL's decorators, and it has no hook for choosing its class. But DRF asks
each request whether its user is forced, as it wraps it, and by then the instance is on the stack.
This is the one module that relies on that. The other ways to reach the instance would patch DRF or
the project's class, for every request of the site.
"""

import inspect
from functools import cache
from typing import Any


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
