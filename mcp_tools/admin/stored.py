"""The pages of background calls, and what the pages of approvals share with them."""

from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.db.transaction import non_atomic_requests
from django.http import (
    HttpRequest,
    HttpResponse,
    HttpResponseNotAllowed,
    HttpResponseRedirect,
    JsonResponse,
)
from django.urls import URLPattern
from django.utils import timezone
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

from mcp_tools.admin.base import NO_DETAILS, CallAdmin, badge, shown_time, time_column, tool_name
from mcp_tools.changes.visibility import Viewer
from mcp_tools.database import Locked
from mcp_tools.database.rows import primary
from mcp_tools.models import StoredCall
from mcp_tools.models.stored import BULKY, OPEN, RETURNED_ERROR, Status
from mcp_tools.protocol import JSON
from mcp_tools.secrets.masking import MASK
from mcp_tools.stored import lifecycle, recovery
from mcp_tools.text import visible, visible_items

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
        has_message = has_message and not call.has_error_result  # Its status says that.
        return self.render(
            request,
            template,
            (capfirst(self.opts.verbose_name_plural), self.own_url("changelist")),
            title=call.label,
            call=call,
            state=self.state(call),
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
        status = Status.FAILED if call.has_error_result else Status(call.status)
        return format_html(
            '<div class="mcp-state" data-call="{}" data-status="{}" data-url="{}">'
            '{}<div class="mcp-summary"><bdi>{}</bdi></div></div>',
            call.pk,
            call.status,
            self.own_url("states") if call.is_open else "",
            badge(status.label, _TINTS.get(status, "")),
            visible(recovery.progress_of(call)) if call.has_details else "",
        )


CANCEL_CALLS = "mcp_tools.cancel_call"


class StatusFilter(admin.SimpleListFilter):
    """To staff, a call whose tool returned an error has failed, though it has a result."""

    title, parameter_name = _("status"), "status"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[Any]:
        return Status.choices

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if (status := self.value()) not in Status.values:
            return queryset
        erred = Q(status=Status.FINISHED, message=RETURNED_ERROR)
        if status == Status.FAILED:
            return queryset.filter(Q(status=status) | erred)
        return queryset.filter(status=status).exclude(erred)


class StoredCallAdmin(StoredCallPages):
    list_filter = [StatusFilter]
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
