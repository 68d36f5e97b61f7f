"""The calls that await approval. To decide one, staff need only the permission that it names."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import BooleanField, ExpressionWrapper, Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html
from django.utils.text import Truncator, normalize_newlines
from django.utils.translation import gettext_lazy as _

from mcp_tools import tenants
from mcp_tools.admin.base import badge, queued, time_column
from mcp_tools.admin.calls import present_changes
from mcp_tools.admin.stored import VIEW_CALLS, StoredCallPages
from mcp_tools.admin.tool_lists import declared_tools
from mcp_tools.changes.data import RowChange, as_lines
from mcp_tools.changes.visibility import Viewer
from mcp_tools.declarations.tools import APPROVE_CALL
from mcp_tools.models import Approval, StoredCall
from mcp_tools.models.base import primary
from mcp_tools.models.stored import Status
from mcp_tools.stored import approvals
from mcp_tools.stored.display import visible_data, visible_items
from mcp_tools.text import visible

MAX_COUNT = 99  # The site's own index must not wait for a long queue to be read.
MAX_MAIL = 50


class DecisionForm(forms.Form):
    decision = forms.ChoiceField(choices=[("approve", "approve"), ("reject", "reject")])
    version = forms.IntegerField()
    reason = forms.CharField(required=False)


class ApprovalAdmin(StoredCallPages):
    list_display = ["name", "summary", "caller_and_client", "asked", "expires"]
    ordering = ["created_at"]

    def has_module_permission(self, request: HttpRequest) -> bool:
        return True  # The permission that a call names may be any app's.

    def get_model_perms(self, request: HttpRequest) -> dict[str, Any]:
        """Every admin page builds the menu, so this queries only on an index and our own pages.

        An index's template finds the result as `perms`, and shows `waiting`.
        """
        count = _count_for(request) if _is_an_index(request) else 0
        is_listed = bool(count) or any(map(request.user.has_perm, (APPROVE_CALL, VIEW_CALLS)))
        if not is_listed and _page_name(request).startswith("mcp_tools_approval_"):
            is_listed = self.has_view_permission(request)
        waiting = f"{MAX_COUNT}+" if count > MAX_COUNT else str(count or "")
        return {
            "add": False,
            "change": False,
            "delete": False,
            "view": is_listed,
            "waiting": waiting,
        }

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        user = request.user
        if user.has_perm(APPROVE_CALL) or user.has_perm(VIEW_CALLS):
            return True
        declared = {tool.approval for _registry, tool in declared_tools().values()}
        named = (each for each in declared if isinstance(each, str))
        return any(map(user.has_perm, named)) or self.visible_calls(request).exists()

    def visible_calls(self, request: HttpRequest) -> QuerySet[Any]:
        """Decided ones too, so that an approver can see how a call ended."""
        calls: QuerySet[Any] = primary(Approval).exclude(permission="")
        return calls if request.user.has_perm(VIEW_CALLS) else _held_by(request.user, calls)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        calls = super().get_queryset(request).filter(pk__in=approvals.pending())
        if request.user.has_perm(VIEW_CALLS):
            return calls
        shown = list(_unhidden(calls, request))
        return calls.filter(Q(pk__in=shown) | Q(user_id=request.user.pk))

    def complete(self, viewer: Viewer, calls: list[Any]) -> None:
        by_key = {call.pk: call for call in calls}
        whole = primary(StoredCall).filter(pk__in=list(by_key)).iterator(approvals.BATCH_SIZE)
        for call in calls:
            call.has_details, call.shown, call.stale = False, "", ""
        while batch := list(islice(whole, approvals.BATCH_SIZE)):
            reviews = approvals.Review.of(*batch)
            rows = viewer.see(*(each.rows for each in reviews), window=slice(0), rehearsed=True)
            edits = viewer.see(*(each.edits for each in reviews), window=slice(1), rehearsed=True)
            for review, seen, edited in zip(reviews, rows, edits, strict=True):
                stored, call = review.call, by_key[review.call.pk]
                is_offered = viewer.user.has_perms(stored.permissions) and not seen.hidden
                if is_offered or viewer.sees_details(stored):
                    call.shown = json.dumps(stored.inputs["arguments"], ensure_ascii=False)
                if edited.rows:
                    first = review.mask(edited.rows)
                    lines = as_lines({"rows": first, "unlisted": [], "complete": True})
                    call.stale = " ".join(map(str.strip, lines))

    def find(self, request: HttpRequest, call_id: str) -> Any:
        call, viewer = super().find(request, call_id), Viewer(request)
        if call is None or viewer.is_own(call) or request.user.has_perm(VIEW_CALLS):
            return call
        if (
            call.approver == request.user.get_username()
        ):  # Their approval may have changed its rows.
            return call
        return next(approvals.unhidden([call], viewer), None)

    @queued
    def call_view(self, request: HttpRequest, call_id: str) -> HttpResponse:
        if (call := self.find(request, call_id)) is None:
            return self.not_found(request)
        if request.method == "POST":
            try:
                self._decide(request, call)
                return HttpResponseRedirect(request.path)
            except approvals.CannotDecide as refusal:
                self.message_user(request, str(refusal), messages.ERROR)
                call = self.find(request, call_id) or call
        is_awaiting = call.status == Status.AWAITING_APPROVAL
        obstacle = approvals.obstacle(call, request.user, request) if is_awaiting else ""
        may_decide = is_awaiting and not obstacle
        is_approver = may_decide or call.approver == request.user.get_username()
        inputs = call.inputs if is_approver or call.has_details else {"answers": []}
        return self.render_call(
            request,
            "approval/call.html",
            call,
            inputs.get("arguments"),
            answers=list(map(visible_items, inputs["answers"])),
            may_decide=may_decide,
            obstacle=obstacle,
            reason=request.POST.get("reason", ""),
            max_reason_length=approvals.MAX_REASON_LENGTH,
            **self._effects(request, call, with_mail="arguments" in inputs),
        )

    def _effects(self, request: HttpRequest, call: StoredCall, with_mail: bool) -> dict[str, Any]:
        viewer, (review,) = Viewer(request), approvals.Review.of(call)

        def mask(rows: list[RowChange]) -> Any:
            return visible_data(review.mask(rows))

        present = partial(present_changes, viewer=viewer, site=self.admin_site, mask=mask)
        rehearsal = review.rehearsal
        changes = present(review.rows, rehearsal.changes["unlisted"] if rehearsal else [])
        # A message may tell of any row that the call concerns.
        mail = review.mail if with_mail and not changes["seen"].hidden else []
        return {
            "changes": changes if rehearsal else None,
            "targets": changes if review.rows and not rehearsal else None,
            "edits": present(review.edits, [], is_paged=False) if review.edits else None,
            "mail": visible_data(mail[:MAX_MAIL]),
            "mail_count": len(rehearsal.mail) if rehearsal else 0,
        }

    def _decide(self, request: HttpRequest, call: StoredCall) -> None:
        form, user = DecisionForm(request.POST), request.user
        if not form.is_valid():
            default = _("The form was incomplete, so nothing was decided.")
            raise approvals.CannotDecide(form.errors.get("reason", [default])[0])
        is_approval = form.cleaned_data["decision"] == "approve"
        version = form.cleaned_data["version"]
        # After a double click the browser shows the second reply, which must not be an error.
        if not _has_decided(user, call, is_approval=is_approval):
            if is_approval:
                approvals.approve(call.pk, user, version, request=request)
            else:
                reason = normalize_newlines(form.cleaned_data["reason"])
                approvals.reject(call.pk, user, reason, version, request=request)
            history = _("Approved.") if is_approval else _("Rejected.")
            self.log_changes(request, [call], history)
        message = _("You approved this call.") if is_approval else _("You rejected this call.")
        self.message_user(request, message)

    expires = time_column("expires_at", _("expires"))

    @admin.display(description=_("arguments"))
    def summary(self, call: Any) -> str:
        text = visible(Truncator(call.shown).chars(80))
        arguments = format_html('<code dir="ltr">{}</code>', text) if text else ""
        if not call.stale:
            return arguments
        html = '{}<div class="mcp-stale">{} <bdi>{}</bdi></div>'
        stale = badge(_("Stale"), "mcp-invalid")
        return format_html(html, arguments, stale, Truncator(call.stale).chars(120))


def _count_for(request: Any) -> int:
    if tenants.refusal():  # This schema may have no tables of ours.
        return 0
    if not hasattr(request, "_mcp_approvals"):  # An index builds its menu twice.
        others = approvals.pending().exclude(user_id=request.user.pk)
        offered = _unhidden(others, request)
        request._mcp_approvals = len(list(islice(offered, MAX_COUNT + 1)))
    count: int = request._mcp_approvals
    return count


def _unhidden(calls: QuerySet[Any], request: HttpRequest) -> Iterator[str]:
    """The keys of those whose permission this person holds, and whose rows they all see."""
    viewer, with_rows = Viewer(request), []
    has_rows = ExpressionWrapper(~Q(rehearsal="", expected=""), BooleanField())
    for pk, permission, must_ask in calls.values_list("pk", "permission", has_rows):
        if not request.user.has_perms(permission.split()):
            continue
        if must_ask:
            with_rows.append(pk)
        else:
            yield pk
    for start in range(0, len(with_rows), approvals.BATCH_SIZE):
        batch = primary(StoredCall).filter(pk__in=with_rows[start : start + approvals.BATCH_SIZE])
        for call in approvals.unhidden(batch.only("rehearsal", "expected"), viewer):
            yield call.pk


def _held_by(user: Any, calls: QuerySet[Any]) -> QuerySet[Any]:
    named = calls.order_by().values_list("permission", flat=True).distinct()
    return calls.filter(permission__in=[each for each in named if user.has_perms(each.split())])


def _has_decided(user: Any, call: StoredCall, *, is_approval: bool) -> bool:
    if call.status == Status.AWAITING_APPROVAL or call.approver != user.get_username():
        return False
    return bool(call.seal) if is_approval else call.status == Status.REJECTED


def _is_an_index(request: HttpRequest) -> bool:
    match = request.resolver_match
    is_ours = match is not None and match.kwargs.get("app_label") == "mcp_tools"
    return _page_name(request) == "index" or (_page_name(request) == "app_list" and is_ours)


def _page_name(request: HttpRequest) -> str:
    match = request.resolver_match
    return (match.url_name or "") if match and "admin" in match.app_names else ""
