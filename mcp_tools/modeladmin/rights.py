"""Asking a ModelAdmin what a user may do, before any row is known."""

from typing import Any

from django.contrib.admin import ModelAdmin


class Rights:
    """What the admin lets one request's user do."""

    def __init__(self, request: Any) -> None:
        self.request = request
        self._actions: dict[Any, Any] = {}

    def may_list(self, admin: Any) -> bool:
        return bool(admin.has_view_or_change_permission(self.request))

    def has_action(self, admin: Any, name: str) -> bool:
        if admin not in self._actions:
            self._actions[admin] = admin.get_actions(self.request) if self.may_list(admin) else None
        return name in (self._actions[admin] or ())

    def for_some_row(self, admin: Any, verb: str) -> bool:
        """An admin may refuse in general, and still allow some rows, such as the user's own."""
        method = f"has_{verb}_permission"
        if getattr(admin, method)(self.request):
            return True
        if not getattr(ModelAdmin, method)(admin, self.request):
            return False
        try:
            return bool(getattr(admin, method)(self.request, _AnyRow()))
        except _DependsOnRow:
            return True


class _DependsOnRow(Exception):
    pass


class _AnyRow:
    """Stands for any row, and raises as soon as the admin looks at it."""

    def __getattr__(self, name: object) -> Any:
        raise _DependsOnRow

    __eq__ = __getattr__
