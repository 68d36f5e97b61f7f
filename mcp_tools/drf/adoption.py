"""Giving our subclass to the instance that the URLconf's own view function makes.

Only that function has the URL's decorators, and it has no hook for choosing its class. But DRF asks
each request whether its user is forced, as it wraps it, and by then the instance is on the stack.
This is the one module that relies on that.
"""

import inspect
from functools import cache
from typing import Any


class Adoption:
    """Watches one request. `has_happened` also says whether it got past the decorators."""

    def __init__(self, request: Any, view_class: type, subclass: type) -> None:
        self._view_class, self._subclass = view_class, subclass
        self.has_happened = False
        request.__class__, request._mcp_adoption = _watched(request.__class__), self

    def look(self) -> None:
        frame = inspect.currentframe()
        while not self.has_happened and frame and (frame := frame.f_back):
            if type(view := frame.f_locals.get("self")) is self._view_class:
                view.__class__, self.has_happened = self._subclass, True


@cache
def _watched(kind: type) -> type:
    def get(request: Any) -> Any:
        request._mcp_adoption.look()
        return vars(request)["_force_auth_user"]

    def set(request: Any, user: Any) -> None:
        vars(request)["_force_auth_user"] = user

    return type(kind.__name__, (kind,), {"_force_auth_user": property(get, set)})
