from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed, HttpResponseRedirect
from django.urls import URLPattern
from django.utils import timezone
from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _

from mcp_tools.admin.stored_pages import VIEW_CALLS, StoredCallPages
from mcp_tools.models import StoredCall
from mcp_tools.models.base import primary
from mcp_tools.models.sqlite import Locked
from mcp_tools.models.stored import OPEN, Status
from mcp_tools.stored import lifecycle, recovery

CANCEL_CALLS = "mcp_tools.cancel_call"


class StoredCallAdmin(StoredCallPages):
    list_filter = ["status"]
    ordering = ["-created_at"]

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm(VIEW_CALLS) or request.user.has_perm(CANCEL_CALLS)

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        columns = ["name", "state", "caller_and_client", "asked"]
        return [*columns, "cancel_button"] if request.user.has_perm(CANCEL_CALLS) else columns

    def get_urls(self) -> list[URLPattern]:
        cancel = self.route("<str:call_id>/cancel/", self.cancel_view, "cancel")
        return [*super().get_urls(), cancel]

    def visible_calls(self, request: HttpRequest) -> QuerySet[Any]:
        calls: QuerySet[Any] = primary(StoredCall)
        return calls.filter(Q(status__in=OPEN) | Q(expires_at__gt=timezone.now()))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if self.has_view_permission(request):
            recovery.sweep()
        return super().changelist_view(request, extra_context)

    def call_view(self, request: HttpRequest, call_id: str) -> HttpResponse:
        if (call := self.find(request, call_id)) is None:
            return self.not_found(request)
        may_cancel = call.is_open and request.user.has_perm(CANCEL_CALLS)
        cancel_url = self.own_url("cancel", call.pk) if may_cancel else ""
        arguments = call.shown_arguments if call.has_details else None
        return self.render_call(
            request, "storedcall/call.html", call, arguments, cancel_url=cancel_url
        )

    def cancel_view(self, request: HttpRequest, call_id: str) -> HttpResponse:
        """Not @queued: on SQLite, the run that is to be stopped may be holding the write lock."""
        if request.method != "POST":
            return HttpResponseNotAllowed(["POST"])
        if not request.user.has_perm(CANCEL_CALLS):
            raise PermissionDenied
        if (call := self.find(request, call_id)) is None:
            return self.not_found(request)
        try:
            self._cancel(request, call)
        except Locked:
            message = _("The database is busy. Look at the call's status, and try again.")
            self.message_user(request, message, messages.ERROR)
        return HttpResponseRedirect(self.own_url("changelist"))

    def _cancel(self, request: HttpRequest, call: StoredCall) -> None:
        was_open = call.is_open
        call = lifecycle.cancel(call, f"{request.user.get_username()} cancelled the call.")
        if call.status != Status.CANCELLED:
            message = _("%s had already ended, so it was not cancelled.") % call.label
            self.message_user(request, message, messages.WARNING)
            return
        if was_open:
            self.log_changes(request, [call], _("Cancelled."))
        self.message_user(request, f"{call.label}: {call.message}")

    @admin.display(description=_("cancel"))
    def cancel_button(self, call: StoredCall) -> str:
        if not call.is_open:
            return ""
        return format_html(
            '<button class="button mcp-cancel" form="changelist-form" formaction="{}">{}</button>',
            self.own_url("cancel", call.pk),
            _("Cancel"),
        )
