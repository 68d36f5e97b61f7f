"""The calls that await approval. To decide one, staff need only the permission that it names."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.utils import quote
from django.core.exceptions import PermissionDenied
from django.db.models import BooleanField, ExpressionWrapper, Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponseRedirect
from django.shortcuts import get_object_or_404
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.text import Truncator, capfirst, normalize_newlines
from django.utils.translation import gettext_lazy as _

from mcp_tools import tenants
from mcp_tools.admin.base import admin_url, badge, queued, time_column
from mcp_tools.admin.changes import present_changes
from mcp_tools.admin.stored import VIEW_CALLS, StoredCallPages
from mcp_tools.admin.tool_lists import declared_tools
from mcp_tools.calls import uploads
from mcp_tools.calls.rehearsal import Rehearsal
from mcp_tools.changes.data import RowChange, model_name, row_lines
from mcp_tools.changes.log import changes_of
from mcp_tools.changes.patterns import Blank
from mcp_tools.changes.visibility import Viewer, hidden_subjects
from mcp_tools.database.rows import primary
from mcp_tools.declarations.tools import APPROVE_CALL
from mcp_tools.models import Approval, StoredCall, ToolCall
from mcp_tools.models.stored import Status
from mcp_tools.schemas.choices import Meanings
from mcp_tools.stored import approvals, recovery
from mcp_tools.text import visible, visible_data, visible_items, visible_json

MAX_COUNT = 99  # The site's own index must not wait for a long queue to be read.
MAX_MAIL = 50

_VARIES = {
    "key": _("the key of a new row"),
    "clock": _("a time that follows the clock"),
    "chance": _("what differs in each run"),
}


class DecisionForm(forms.Form):
    decision = forms.ChoiceField(choices=[("approve", "approve"), ("reject", "reject")])
    version = forms.IntegerField()
    reason = forms.CharField(required=False)


class DecidedFilter(admin.SimpleListFilter):
    title, parameter_name = _("decision"), "approver"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("me", _("Decided by you"))]

    def choices(self, changelist: Any) -> Iterator[Any]:
        everything, *others = super().choices(changelist)
        return iter([{**everything, "display": Status.AWAITING_APPROVAL.label}, *others])

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset  # These are other calls, not fewer, so get_queryset() chooses.


class ApprovalAdmin(StoredCallPages):
    list_filter = [DecidedFilter]

    def get_urls(self) -> list[URLPattern]:
        upload = self.route("<str:call_id>/uploads/<slug:upload_id>/", self.upload_view, "upload")
        return [*super().get_urls(), upload]

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        if _lists_decided(request):
            return ["name", "state", "summary", "caller_and_client", "asked"]
        return ["name", "summary", "caller_and_client", "asked", "expires"]

    def get_ordering(self, request: HttpRequest) -> list[Any]:
        return ["-updated_at"] if _lists_decided(request) else ["created_at"]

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
        if _lists_decided(request):
            decided = super().get_queryset(request).filter(approver=request.user.get_username())
            return decided.exclude(pk__in=recovery.forgotten())
        calls = super().get_queryset(request).filter(pk__in=approvals.pending())
        if request.user.has_perm(VIEW_CALLS):
            return calls
        shown = list(_unhidden(calls, request))
        return calls.filter(Q(pk__in=shown) | Q(user_id=request.user.pk))

    def complete(self, viewer: Viewer, calls: list[Any]) -> None:
        by_key, refusals = {call.pk: call for call in calls}, dict[Any, str]()
        whole = primary(StoredCall).filter(pk__in=list(by_key)).iterator(approvals.BATCH_SIZE)
        for call in calls:
            call.has_details, call.shown, call.stale, call.dead_end = False, "", "", ""
        while batch := list(islice(whole, approvals.BATCH_SIZE)):
            reviews = approvals.Review.of(*batch)
            rows = viewer.see(*(each.rows for each in reviews), window=slice(0), rehearsed=True)
            edits = viewer.see(*(each.edits for each in reviews), window=slice(1), rehearsed=True)
            for review, seen, edited in zip(reviews, rows, edits, strict=True):
                stored, call = review.call, by_key[review.call.pk]
                is_offered = viewer.user.has_perms(stored.permissions) and not hidden_subjects(seen)
                if is_offered or viewer.sees_details(stored):
                    call.shown = json.dumps(stored.inputs["arguments"], ensure_ascii=False)
                call.dead_end = _why_it_cannot_run(review, refusals)
                if edited.rows:
                    lines = row_lines(review.mask(edited.rows))
                    call.stale = " ".join(map(str.strip, lines))

    def find(self, request: HttpRequest, call_id: str) -> Any:
        call, viewer = super().find(request, call_id), Viewer(request)
        if call is None or viewer.is_own(call) or request.user.has_perm(VIEW_CALLS):
            return call
        # Their approval may have changed its rows.
        is_approver = call.approver == request.user.get_username()
        return call if is_approver else next(approvals.unhidden([call], viewer), None)

    def not_offered(self, request: HttpRequest, call_id: str) -> HttpResponse:
        """Someone who holds the call's permission is told what else they need."""
        call = super().find(request, call_id)
        if call and call.status == Status.AWAITING_APPROVAL:
            obstacle = approvals.obstacle(call, request.user, request)
            self.message_user(request, obstacle, messages.INFO)
        return self.not_found(request)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if self.has_view_permission(request) and not request.GET:
            others = _held_by(request.user, approvals.pending().exclude(Q(user=request.user.pk)))
            hidden = others.exclude(pk__in=list(_unhidden(others, request)))
            rows = map(approvals.rows_of, hidden[: approvals.BATCH_SIZE])
            views = Viewer(request).see(*rows, window=slice(0), rehearsed=True)
            labels = {label for seen in views for label in hidden_subjects(seen)}
            if lacking := approvals.lacking(request.user, labels):
                message = _("Some calls are not offered to you. You lack %s.") % ", ".join(lacking)
                self.message_user(request, message, messages.INFO)
        return super().changelist_view(request, extra_context)

    @queued
    def call_view(self, request: HttpRequest, call_id: str) -> HttpResponse:
        if (call := self.find(request, call_id)) is None:
            return self.not_offered(request, call_id)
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
        sees_inputs = _sees_inputs(request, call, may_decide)
        inputs = call.inputs if sees_inputs else {"answers": []}
        return self.render_call(
            request,
            "approval/call.html",
            call,
            inputs.get("arguments"),
            answers=list(map(visible_items, inputs["answers"])),
            names=list(self._names(inputs.get("names", {}))),
            files=list(self._files(call)) if sees_inputs else [],
            may_decide=may_decide,
            obstacle=obstacle,
            reason=request.POST.get("reason", ""),
            max_reason_length=approvals.MAX_REASON_LENGTH,
            **self._effects(request, call, with_mail="arguments" in inputs),
        )

    def upload_view(self, request: HttpRequest, call_id: str, upload_id: str) -> HttpResponseBase:
        """A file among the call's arguments, for whoever may see those."""
        from mcp_tools.http.downloads import attachment  # Not at start-up.

        if (call := self.find(request, call_id)) is None:
            return self.not_found(request)
        is_awaiting = call.status == Status.AWAITING_APPROVAL
        may_decide = is_awaiting and not approvals.obstacle(call, request.user, request)
        if not _sees_inputs(request, call, may_decide):
            raise PermissionDenied
        return attachment(get_object_or_404(uploads.held_by(call), pk=upload_id), request)

    def _files(self, call: StoredCall) -> Iterator[dict[str, Any]]:
        for row in uploads.held_by(call):
            url = self.own_url("upload", call.pk, row.pk)
            yield {"row": row, "name": visible(row.name), "url": url}

    def _names(self, meanings: Meanings) -> Iterator[dict[str, str]]:
        for target, keys in meanings.items():
            label, _colon, column = target.partition(":")
            page = f"{label.lower().replace('.', '_')}_change"
            for name, key in keys.items():
                yield {
                    "text": visible_json(name),
                    "row": visible(f"{capfirst(model_name(label))} {key}"),
                    "url": "" if column else admin_url(self.admin_site, page, quote(key)),
                }

    def _effects(self, request: HttpRequest, call: StoredCall, with_mail: bool) -> dict[str, Any]:
        viewer, (review,) = Viewer(request), approvals.Review.of(call)
        exact: list[RowChange] = []

        def mask(rows: list[RowChange]) -> Any:
            exact[:] = rows
            return visible_data(review.mask(rows))

        if not call.is_open:
            return {"done": self._done(call, viewer)}
        present = partial(present_changes, viewer=viewer, site=self.admin_site, mask=mask)
        rehearsal = review.rehearsal
        changes = present(review.rows, rehearsal.changes["unlisted"] if rehearsal else [])
        # A message may tell of any row that the call concerns.
        is_whole = with_mail and not hidden_subjects(changes["seen"])
        mail = visible_data(review.mail[:MAX_MAIL]) if is_whole else []
        if rehearsal:
            _mark_what_varies(rehearsal, exact, changes["rows"], mail)
        return {
            "changes": changes if rehearsal else None,
            "targets": changes if review.rows and not rehearsal else None,
            "edits": present(review.edits, [], is_paged=False) if review.edits else None,
            "dead_end": _why_it_cannot_run(review, {}),
            "mail": mail,
            "mail_count": len(rehearsal.mail) if rehearsal else 0,
        }

    def _done(self, call: StoredCall, viewer: Viewer) -> dict[str, Any] | None:
        """What the approved call changed, from the audit log."""
        logged = primary(ToolCall).filter(history__key=call.pk).first()
        if logged is None or not call.seal:
            return None
        changes = changes_of(logged)
        return present_changes(changes["rows"], changes["unlisted"], viewer, self.admin_site)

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
        if not (call.stale or call.dead_end):
            return arguments
        html = '{}<div class="mcp-stale">{} <bdi>{}</bdi></div>'
        if call.dead_end:
            return format_html(html, arguments, badge(_("Cannot run"), "mcp-error"), call.dead_end)
        stale = badge(_("Stale"), "mcp-invalid")
        return format_html(html, arguments, stale, Truncator(call.stale).chars(120))


def _sees_inputs(request: HttpRequest, call: Any, may_decide: bool) -> bool:
    return bool(may_decide or call.approver == request.user.get_username() or call.has_details)


def _lists_decided(request: HttpRequest) -> bool:
    return request.GET.get(DecidedFilter.parameter_name) == "me"


def _why_it_cannot_run(review: approvals.Review, refusals: dict[Any, str]) -> str:
    """`refusals` spares a list from asking again about the same caller and tool."""
    if (call := review.call).status != Status.AWAITING_APPROVAL:
        return ""
    if review.has_lost_its_aim:
        return str(_("A row that it is aimed at has been deleted."))
    who = json.loads(call.caller or "{}")
    key = repr([who.get("user"), who.get("auth"), call.label, call.tools, call.fingerprint])
    if key not in refusals:
        from mcp_tools.stored import worker  # Not at start-up, as it imports the server.

        refusals[key] = worker.why_it_cannot_run(call)
    return refusals[key]


def _mark_what_varies(
    rehearsal: Rehearsal, exact: list[RowChange], rows: list[Any], mail: list[Any]
) -> None:
    """Give each field on the page, and each message, its `not_held`."""
    for row, shown in zip(exact, rows, strict=True):
        for change, field in zip(row["fields"], shown["fields"], strict=True):
            if rehearsal.holds(row, change["name"]):
                blanks = rehearsal.blanks_of(row, change["name"])
                field["not_held"] = _describe(blanks, field.get("new", {}).get("text", ""))
            else:
                field["not_held"] = _("its value")
    for index, message in enumerate(mail):
        message["not_held"] = {
            name: _describe(rehearsal.blanks_of_mail(index, name), str(value))
            for name, value in message.items()
        }


def _describe(blanks: list[Blank], shown: str) -> str:
    """A part is quoted only if it is on the page already, as it may have been masked."""

    def describe(blank: Blank) -> str:
        kind, part = _VARIES[blank["kind"]], blank["was"]
        return f"{kind} ({part})" if part and part != shown and part in shown else str(kind)

    return ", ".join(dict.fromkeys(map(describe, blanks)))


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
