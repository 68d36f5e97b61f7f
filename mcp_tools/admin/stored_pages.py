"""What the pages of approvals and of background calls share: columns, and one call's page."""

from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, JsonResponse
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

from mcp_tools.admin.base import NO_DETAILS, CallAdmin
from mcp_tools.admin.formatting import badge, shown_time, time_column, tool_name
from mcp_tools.changes.visibility import Viewer
from mcp_tools.models import StoredCall
from mcp_tools.models.stored import BULKY, Status
from mcp_tools.protocol import JSON
from mcp_tools.secrets.masking import MASK
from mcp_tools.stored import heartbeats, recovery
from mcp_tools.stored.display import has_error_result, visible_items
from mcp_tools.text import visible

VIEW_CALLS = "mcp_tools.view_storedcall"

_TINTS: dict[str, str] = {
    Status.AWAITING_APPROVAL: "mcp-invalid",
    Status.INPUT_REQUIRED: "mcp-invalid",
    Status.QUEUED: "mcp-asked",
    Status.RUNNING: "mcp-asked",
    Status.FAILED: "mcp-error",
}


class StoredCallPages(CallAdmin):
    actions = None
    list_per_page = 50
    search_fields = ["id", "tool", "username", "client", "token_name"]
    search_help_text = _("By tool, user, client, token or call ID.")

    class Media:
        css = {"all": ["mcp_tools/admin.css", "mcp_tools/stored.css"]}
        js = ["mcp_tools/stored.js"]

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("", self.changelist_view, "changelist"),
            self.route("<str:call_id>/change/", self.call_view, "change"),
            self.route("states/", self.states_view, "states"),
        ]

    def route(self, pattern: str, view: Any, name: str) -> URLPattern:
        route = super().route(pattern, view, name)
        # Looking at a call may update it, which SQLite can refuse once a transaction has read.
        route.callback = non_atomic_requests(route.callback)
        return route

    def own_url(self, name: str, *args: Any) -> str:
        return self.url(f"{self.opts.model_name}_{name}", *args)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return self.visible_calls(request).defer(*BULKY)

    def visible_calls(self, request: HttpRequest) -> QuerySet[Any]:
        raise NotImplementedError

    def call_view(self, request: HttpRequest, call_id: str) -> HttpResponse:
        raise NotImplementedError

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        title = capfirst(self.opts.verbose_name_plural)
        return super().changelist_view(request, {"title": title, **(extra_context or {})})

    def states_view(self, request: HttpRequest) -> HttpResponse:
        """What stored.js asks for, to keep the statuses on a page up to date."""
        if not self.has_view_permission(request):
            raise PermissionDenied
        ids = [each for each in request.GET.getlist("id")[: self.list_per_page] if each.isalnum()]
        calls = self.visible_calls(request).filter(pk__in=ids)
        recovery.sweep(calls)
        rows = list(calls.defer(*BULKY))
        super().complete(Viewer(request), rows)
        return JsonResponse({call.pk: self.state(call) for call in rows})

    def find(self, request: HttpRequest, call_id: str) -> Any:
        if not self.has_view_permission(request):
            raise PermissionDenied
        if recovery.find(call_id) is None:
            return None
        if call := self.visible_calls(request).filter(pk=call_id).first():
            call.has_details = Viewer(request).sees_details(call)
        return call

    def not_found(self, request: HttpRequest) -> HttpResponse:
        message = _("That call has expired, or is not yours to see.")
        self.message_user(request, message, messages.WARNING)
        return HttpResponseRedirect(self.own_url("changelist"))

    def render_call(
        self, request: HttpRequest, template: str, call: Any, arguments: JSON | None, **context: Any
    ) -> HttpResponse:
        """`arguments` is None if they are not for this person."""
        has_message = call.has_details or (arguments is not None and call.status != Status.FAILED)
        return self.render(
            request,
            template,
            (capfirst(self.opts.verbose_name_plural), self.own_url("changelist")),
            title=call.label,
            call=call,
            state=self.state(call),
            has_error_result=has_error_result(call),
            message=visible(call.message) if has_message else "",
            username=visible(call.username),
            client=visible(call.client),
            token=visible(call.token_name),
            asked=shown_time(call.created_at),
            expires=call.expires_at and shown_time(call.expires_at),
            arguments=visible_items(arguments or {}),
            no_details=NO_DETAILS if arguments is None else "",
            mask=MASK if MASK in str(arguments) else "",
            **context,
        )

    asked = time_column("created_at", _("asked"))

    @admin.display(description=_("tool"), ordering="tool")
    def name(self, call: StoredCall) -> str:
        return tool_name(call.label)

    @admin.display(description=_("user and client"), ordering="username")
    def caller_and_client(self, call: StoredCall) -> str:
        user = visible(call.username) or _("Anonymous")
        html = '<bdi>{}</bdi><div class="mcp-summary"><bdi>{}</bdi></div>'
        return format_html(html, user, visible(call.client))

    @admin.display(description=_("status"), ordering="status")
    def state(self, call: Any) -> str:
        return format_html(
            '<div class="mcp-state" data-call="{}" data-status="{}" data-url="{}">'
            '{}<div class="mcp-summary"><bdi>{}</bdi></div></div>',
            call.pk,
            call.status,
            self.own_url("states") if call.is_open else "",
            badge(call.get_status_display(), _TINTS.get(call.status, "")),
            visible(heartbeats.progress_of(call)) if call.has_details else "",
        )
