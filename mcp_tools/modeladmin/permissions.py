"""Which of an admin site's tools a caller has. The views check again, for each row."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from django.contrib.admin import ModelAdmin
from django.core import checks
from django.core.exceptions import PermissionDenied
from django.db import Error as DatabaseError

from mcp_tools.database.watcher import without_queries
from mcp_tools.declarations.context import Context
from mcp_tools.modeladmin.describing import superuser_request
from mcp_tools.modeladmin.pages import get, inside_site, url_of
from mcp_tools.models import AccessToken
from mcp_tools.site.passes import SitePass

logger = logging.getLogger("mcp_tools")


class Permissions:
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


class Guarded(Protocol):
    @property
    def location(self) -> str: ...
    def is_allowed(self, permissions: Permissions) -> bool: ...


class SiteAccess:
    """The admin's methods may read what middleware sets, so they are asked inside a request."""

    def __init__(self, site: Any) -> None:
        self._site = site
        self._tools: list[Guarded] = []
        self._verdicts: WeakKeyDictionary[Context, dict[Guarded, bool]] = WeakKeyDictionary()

    def rule_for(self, tool: Guarded) -> "_Rule":
        self._tools.append(tool)
        return _Rule(self, tool)

    def allows(self, context: Context, tool: Guarded) -> bool:
        known = self._verdicts.setdefault(context, {})
        if tool not in known:
            # A call asks about one tool. A second question means a listing, so ask about all.
            tools = self._tools if known else [tool]
            known |= dict.fromkeys(tools, False)
            known |= self._ask(context, tools)
        return known[tool]

    def _ask(self, context: Context, tools: Iterable[Guarded]) -> dict[Guarded, bool]:
        def work(site_pass: SitePass[Any]) -> dict[Guarded, bool]:
            if not self._site.has_permission(site_pass.request):
                return {}
            permissions = Permissions(site_pass.request)
            return {tool: _verdict(tool, permissions) for tool in tools}

        return inside_site(context, get(url_of(self._site, "index")), work)


@dataclass(frozen=True)
class _Rule:
    access: SiteAccess
    tool: Guarded
    description = "the admin's own permissions"
    has_own_request = True

    def __call__(self, context: Context) -> bool:
        return self.access.allows(context, self.tool)


def site_warnings(site: Any) -> list[checks.CheckMessage]:
    """For a site that takes nobody without django-otp's second factor, which no call has."""

    def admits(is_verified: bool) -> bool:
        request = superuser_request()
        request.auth, request.user.is_verified = AccessToken(), lambda: is_verified
        return bool(site.has_permission(request))

    if not without_queries(lambda: admits(True) and not admits(False)):
        return []
    message = "Nobody is offered its MCP tools, as it admits only users who gave a second factor."
    hint = (
        "A call has no login session. Let its has_permission() also admit staff whose request.auth "
        "is an mcp_tools.models.AccessToken. See 'A second factor' in docs/modeladmin.md."
    )
    return [checks.Warning(message, hint, f"AdminSite {site.name!r}", "mcp_tools.W015")]


def _verdict(tool: Guarded, permissions: Permissions) -> bool:
    """One admin that fails must not hide the others."""
    try:
        return tool.is_allowed(permissions)
    except PermissionDenied:
        return False
    except DatabaseError:
        raise
    except Exception:
        logger.exception("The permission of %s crashed, so it denies.", tool.location)
        return False


class _DependsOnRow(Exception):
    pass


class _AnyRow:
    """Stands for any row, and raises as soon as the admin looks at it."""

    def __getattr__(self, name: object) -> Any:
        raise _DependsOnRow

    __eq__ = __getattr__
