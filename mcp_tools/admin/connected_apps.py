from typing import Any

from django.contrib import messages
from django.contrib.auth import get_user_model
from django.core.exceptions import PermissionDenied, ValidationError
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.translation import gettext as _

from mcp_tools.admin.base import ReadOnlyAdmin
from mcp_tools.admin.writes import queued
from mcp_tools.connected_apps import listing
from mcp_tools.connected_apps.base import App
from mcp_tools.models.base import primary

USERS_PER_PAGE = 50


class ConnectedAppAdmin(ReadOnlyAdmin):
    """Every user's clients and tokens, under the permissions that tokens have."""

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm("mcp_tools.view_accesstoken") or self._may_withdraw(request)

    def get_urls(self) -> list[URLPattern]:
        return [self.route("", self.changelist_view, "changelist")]

    @queued
    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        if request.method == "POST":
            self._withdraw(request)
            return HttpResponseRedirect(f"?{request.GET.urlencode()}")
        if refusal := self.refuse_query(request):
            return refusal
        search = request.GET.get("q", "").replace("\0", "").strip()
        users = Paginator(listing.users_with_apps(search), USERS_PER_PAGE)
        page = users.get_page(request.GET.get("p"))
        return self.render(
            request,
            "connected_apps.html",
            title=_("Connected apps"),
            apps=listing.apps_of(list(page), search),
            page=page,
            search=search,
            may_withdraw=self._may_withdraw(request),
        )

    def _withdraw(self, request: HttpRequest) -> None:
        if not self._may_withdraw(request):
            raise PermissionDenied
        app = _find(request.POST.get("user", ""), request.POST.get("withdraw", ""))
        if app is None:
            self.message_user(request, _("That app is no longer connected."), messages.WARNING)
            return
        app.withdraw()
        names = {"app": app.name, "user": app.user.get_username()}
        message = _("Withdrew the access of “%(app)s” as %(user)s.") % names
        self.log_changes(request, [app.user], message)
        self.message_user(request, message)

    def _may_withdraw(self, request: HttpRequest) -> bool:
        return bool(request.user.has_perm("mcp_tools.change_accesstoken"))


def _find(user_id: str, key: str) -> App | None:
    try:
        user = primary(get_user_model()).filter(pk=user_id).first()
    except (ValidationError, ValueError):
        return None
    return listing.find(user, key) if user else None
