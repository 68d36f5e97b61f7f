"""The audit log's pages: its list and filters, a call's page, and undoing."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.utils import unquote
from django.contrib.admin.views.main import PAGE_VAR
from django.core.exceptions import PermissionDenied
from django.db.models import Exists, F, OuterRef, Prefetch, Q, QuerySet, prefetch_related_objects
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.urls import URLPattern
from django.utils.html import format_html, format_html_join
from django.utils.safestring import mark_safe
from django.utils.text import Truncator, capfirst
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from mcp_tools.admin import object_history
from mcp_tools.admin.base import (
    NO_DETAILS,
    CallAdmin,
    badge,
    code_block,
    pretty,
    queued,
    shown_time,
    time_column,
    tool_name,
)
from mcp_tools.admin.changes import BRIEF_ROWS, briefs, present_changes
from mcp_tools.admin.tool_lists import declared_tools
from mcp_tools.calls.rounds import end_unanswered
from mcp_tools.changes import finding
from mcp_tools.changes.data import is_log
from mcp_tools.changes.log import LOST, changes_of, count_changes, first_changes
from mcp_tools.changes.tables import table_of
from mcp_tools.changes.undo import MAX_CALLS, UNDO_CALL, Reversals, undone_by
from mcp_tools.changes.visibility import Viewer, masked
from mcp_tools.exceptions import ToolError
from mcp_tools.models import AccessToken, ToolCall
from mcp_tools.models.audit import Change, Outcome
from mcp_tools.models.tool_settings import qualified

MAX_UNSURE = 10
MAX_TOKENS = 200
MAX_LINKED = 100  # Of the calls that one undid.

_OUTCOMES = dict(Outcome.choices)


class CallFilter(admin.ListFilter):
    """Menus, as a site may have a thousand tools, in one form, so that one click applies them."""

    title = _("call")
    template = "admin/mcp_tools/toolcall/filter.html"
    names = ["tool", "model", "token", "since", "changed"]

    def __init__(self, request: HttpRequest, params: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(request, params, *args, **kwargs)
        for name in self.names:
            params.pop(name, None)
        self.values = _filter_values(request.GET)
        own = (*self.names, PAGE_VAR, *(["registry"] if self.values["tool"] else []))
        self.others = [(key, value) for key, value in request.GET.items() if key not in own]

    def has_output(self) -> bool:
        return True

    def expected_parameters(self) -> list[str | None]:
        return [*self.names]

    def choices(self, changelist: Any) -> Iterator[Any]:
        """The menus have no links, and making one for each tool would slow the page."""
        return iter(())

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(_filter_of(self.values))

    def menus(self) -> Iterator[tuple[str, Any, str]]:
        yield "tool", _("Tool"), self._options("tool", {n: n for n in sorted(declared_tools())})
        models = (m for m in apps.get_models() if table_of(m).is_recorded and not is_log(m))
        named = {
            model._meta.label: f"{capfirst(model._meta.verbose_name)} ({model._meta.app_label})"
            for model in models
            if not model._meta.proxy
        }
        by_name = dict(sorted(named.items(), key=lambda item: item[1]))
        yield "model", _("Model"), self._options("model", by_name)
        yield "token", _("Token"), self._options("token", self._tokens())

    def _tokens(self) -> dict[str, str]:
        """Those that were used last. Any other is reached from its own page."""
        has_calls = Exists(ToolCall.objects.filter(token=OuterRef("pk")))  # Which name it already.
        every = AccessToken.objects.filter(has_calls).select_related("user")
        tokens = [*every.order_by(F("last_used_at").desc(nulls_last=True))[:MAX_TOKENS]]
        tokens += every.filter(pk=self.values["token"]) if self.values["token"] else ()
        return {str(each.pk): f"{each.name} ({each.user.get_username()})" for each in tokens}

    def _options(self, name: str, labels: dict[str, str]) -> str:
        """With a thousand tools, this is quicker than a loop in the template."""
        if chosen := self.values[name]:
            labels.setdefault(chosen, chosen)
        marks = {chosen: mark_safe(" selected")}
        options = ((value, marks.get(value, ""), label) for value, label in labels.items())
        return format_html_join("", '<option{1} value="{0}">{2}</option>', options)


def _filter_values(query: QueryDict) -> dict[str, str]:
    values = {name: str(query.get(name, "")).strip() for name in CallFilter.names}
    # Other pages link here with the registry as a parameter of its own.
    if values["tool"] and (registry := query.get("registry")):
        values["tool"] = qualified(str(registry), values["tool"])
    return values


def _filter_of(values: dict[str, str]) -> Q:
    """Raises IncorrectLookupParameters."""
    test = finding.changed_something() if values["changed"] else Q()
    if values["tool"]:
        test &= finding.of_tool(values["tool"])
    if values["model"]:
        test &= finding.of_model(values["model"])
    if values["token"]:
        if not (values["token"].isdecimal() and len(values["token"]) < 19):
            raise IncorrectLookupParameters
        test &= Q(token=int(values["token"]))
    if values["since"]:
        if (moment := finding.moment_in(values["since"])) is None:
            raise IncorrectLookupParameters
        test &= Q(started_at__gte=moment)
    return test


class OutcomeFilter(admin.ChoicesFieldListFilter):
    """Also shows a choice of several, as the overview's links make, and replaces it."""

    def expected_parameters(self) -> list[Any]:
        return [*super().expected_parameters(), "outcome__in"]

    def choices(self, changelist: Any) -> Iterator[Any]:
        chosen = ",".join(changelist.filter_params.get("outcome__in", [])).split(",")
        chosen = [*filter(None, chosen), *(self.lookup_val or ())]
        for value, label in [(None, _("All")), *Outcome.choices]:
            query = changelist.get_query_string({self.lookup_kwarg: value}, ["outcome__"])
            is_selected = value in chosen if value else not chosen
            yield {"selected": is_selected, "query_string": query, "display": label}


class ToolCallAdmin(CallAdmin):
    list_display = ["when", "name", "result", "caller", "summary", "duration"]
    list_filter = [CallFilter, ("outcome", OutcomeFilter), "started_at"]
    actions = ["undo"]
    list_per_page = 50
    ordering = ["-started_at"]
    sortable_by = ["when", "duration"]
    search_fields = finding.SEARCHED
    search_help_text = _(
        "By a changed object's name or ID, as in Product 12, or by a call's number, tool, user, "
        "token, client, approver or error. Among one tool's calls, by argument too."
    )
    show_full_result_count = False
    readonly_fields = (
        "when",
        "name",
        "tools",
        "result",
        "detail",
        "reference",
        "shown_arguments",
        "username",
        "token_name",
        "client",
        "revision",
        "duration",
        "result_size",
        "approver",
        "call_id",
        "shown_rounds",
    )

    class Media:
        css = {"all": ["mcp_tools/admin.css", "mcp_tools/calls.css"]}

    def get_urls(self) -> list[URLPattern]:
        object_history.extend(self.admin_site)  # By now, every model has been registered.
        return [
            self.route("undo/", self.undo_view, "undo_chosen"),
            self.route("<path:object_id>/undo/", self.undo_view, "undo"),
            *super().get_urls(),
        ]

    def has_undo_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request) and request.user.has_perm(UNDO_CALL)

    def lookup_allowed(self, lookup: str, value: Any, request: Any = None) -> bool:
        return lookup in CallFilter.names or super().lookup_allowed(lookup, value, request)

    def get_queryset(self, request: HttpRequest) -> QuerySet[ToolCall]:
        end_unanswered(limit=200)
        return super().get_queryset(request)

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        if call := super().get_object(request, object_id, from_field):
            call.has_details = Viewer(request).sees_details(call)
        return call

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        """Without the empty rows, which would push what the call changed off the screen."""
        optional = ("tools", "detail", "reference", "token_name", "approver")
        empty = {name for name in optional if not getattr(obj, name, True)}
        if obj and not obj.rounds:
            empty.add("shown_rounds")
        if obj and not obj.has_details:
            empty.add("detail")
        return [name for name in self.readonly_fields if name not in empty]

    def complete(self, viewer: Viewer, calls: list[Any]) -> None:
        super().complete(viewer, calls)
        counts, reversals = count_changes(calls), Reversals([call.pk for call in calls])
        rows = first_changes([call for call in calls if call.pk in counts], BRIEF_ROWS)
        lines = briefs(viewer, [(rows[call.pk], counts[call.pk]) for call in calls])
        for call, changed in zip(calls, lines, strict=True):
            call.changed, call.is_undone = changed, reversals.is_undone(call.pk)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[ToolCall], search_term: str
    ) -> tuple[QuerySet[ToolCall], bool]:
        if not search_term:
            return queryset, False
        viewer = Viewer(request)
        found = finding.search(
            queryset,
            search_term,
            in_arguments=bool(request.GET.get("tool")),
            with_details=viewer.with_details(),
            visible=viewer.narrow,
        )
        unsure = finding.may_have_changed(queryset, finding.model_in(search_term))
        others = list(unsure.exclude(pk__in=found.order_by().values("pk"))[: MAX_UNSURE + 1])
        vars(request)["mcp_unsure"] = {
            "calls": [(call, self.url("toolcall_change", call.pk)) for call in others[:MAX_UNSURE]],
            "has_more": len(others) > MAX_UNSURE,
        }
        return found, False

    def render_change_form(
        self, request: HttpRequest, context: Any, *args: Any, **kwargs: Any
    ) -> Any:
        call = context["original"]
        prefetch_related_objects([call], Prefetch("changes", Change.objects.defer("sealed")))
        changes = changes_of(call)
        shown = present_changes(
            changes["rows"], changes["unlisted"], Viewer(request), self.admin_site
        )
        if call.detail.startswith(LOST):
            shown["notes"].append(LOST)
        is_undone = Reversals([call.pk]).is_undone(call.pk)
        has_changes = bool(changes["rows"] or shown["notes"])
        undid = undone_by([call]).order_by("-pk")
        context |= {
            "changes": shown,
            "has_changes": has_changes,
            "heading": self._heading(call, is_undone),
            "neighbours": list(self._neighbours(request, call)),
            "undone_by": self._links(ToolCall.objects.filter(pk__in=call.reversals.values("by"))),
            "undid": self._links(undid),
            "may_undo": has_changes and not is_undone and self.has_undo_permission(request),
            "undo_url": self.url("toolcall_undo", call.pk),
        }
        return super().render_change_form(request, context, *args, **kwargs)

    def _heading(self, call: Any, is_undone: bool) -> str:
        call.is_undone, user = is_undone, call.username or _("Anonymous")
        return format_html("{} <bdi>{}</bdi>, {}", self.result(call), user, self.when(call))

    def _neighbours(self, request: HttpRequest, call: ToolCall) -> Iterator[tuple[Any, str]]:
        """Under the menus of the list that led here."""
        kept = self.get_preserved_filters(request)
        values = _filter_values(QueryDict(QueryDict(kept).get("_changelist_filters", "")))
        try:
            calls = ToolCall.objects.filter(_filter_of(values)).values_list("pk", flat=True)
        except IncorrectLookupParameters:
            return
        for label, near in (
            (
                _("Previous call"),
                calls.filter(finding.older_than(call)).order_by("-started_at", "-pk"),
            ),
            (_("Next call"), calls.filter(finding.newer_than(call)).order_by("started_at", "pk")),
        ):
            if (key := near.first()) is not None:
                yield label, self.url("toolcall_change", key) + (f"?{kept}" if kept else "")

    def _links(self, calls: Any) -> str:
        found = list(calls[: MAX_LINKED + 1])
        parts = (
            (self.url("toolcall_change", call.pk), call, call.username or _("Anonymous"))
            for call in found[:MAX_LINKED]
        )
        links = format_html_join(", ", '<a href="{}">{}</a> (<bdi>{}</bdi>)', parts)
        return format_html("{}, {}", links, _("and older ones")) if found[MAX_LINKED:] else links

    # Undoing.

    @admin.action(description=_("Undo selected calls"), permissions=["undo"])
    def undo(self, request: HttpRequest, calls: QuerySet[ToolCall]) -> HttpResponse | None:
        chosen = calls.filter(finding.changed_something()).values_list("pk", flat=True)
        if keys := list(chosen[: MAX_CALLS + 1]):
            return self._preview(request, keys, request.get_full_path())
        self.message_user(request, _("None of those calls changed anything."), messages.WARNING)
        return None

    @queued
    def undo_view(self, request: HttpRequest, object_id: str = "") -> HttpResponse:
        """The form names the calls that were shown, so a filter's later matches are not undone."""
        from mcp_tools.builtin import history  # Not at start-up, as it imports the server.

        if not self.has_undo_permission(request):
            raise PermissionDenied
        back = self.url("toolcall_changelist")
        if object_id:
            if (call := self.get_object(request, unquote(object_id))) is None:
                raise Http404
            keys, back = [call.pk], self.url("toolcall_change", call.pk)
        else:
            listed = (request.POST or request.GET).get("calls", "").split(",")
            keys = [int(each) for each in listed if each.isdecimal() and len(each) < 19]
        if not keys:
            return HttpResponseRedirect(back)
        if request.method != "POST" or "confirmed" not in request.POST:
            return self._preview(request, keys, back)
        try:
            undoing = history.perform(request, keys, "Django admin", is_in_site=True)
        except ToolError as refusal:
            return self._preview(request, keys, back, str(refusal))
        message = _("Undone. Mail and other effects outside the database stay.")
        self.message_user(request, message, messages.SUCCESS)
        return HttpResponseRedirect(self.url("toolcall_change", undoing.pk) if undoing.pk else back)

    def _preview(
        self, request: HttpRequest, keys: list[int], back: str, failure: str = ""
    ) -> HttpResponse:
        from mcp_tools.builtin import history  # Not at start-up, as it imports the server.

        undo = history.preview(viewer := Viewer(request), keys)
        rows, count = undo.changes, len(undo.calls) or len(keys)
        changes = present_changes(
            rows, [], viewer, self.admin_site, mask=lambda shown: masked(shown, rows)
        )
        changes["is_in_form"] = True  # A link to another page could not hold thousands of calls.
        return self.render(
            request,
            "toolcall/undo.html",
            (_("Calls"), self.url("toolcall_changelist")),
            title=ngettext("Undo %(count)d call?", "Undo %(count)d calls?", count)
            % {"count": count},
            calls=self._links(undo.calls),
            keys=",".join(map(str, keys)),
            problems=undo.problems or failure.splitlines(),
            skipped=undo.skipped if undo.calls else [],
            changes=changes if rows else None,
            undo_url=self.url("toolcall_undo_chosen"),
            back=back,
        )

    when = time_column("started_at", _("when"))

    @admin.display(description=_("tool"))
    def name(self, call: ToolCall) -> str:
        return tool_name(qualified(call.registry, call.tool))

    @admin.display(description=_("outcome"))
    def result(self, call: ToolCall) -> str:
        # get_outcome_display() would translate every choice, for each row.
        outcome = badge(_OUTCOMES.get(call.outcome, call.outcome), f"mcp-{call.outcome}")
        is_undone = getattr(call, "is_undone", False)
        return format_html("{} {}", outcome, badge(_("Undone"))) if is_undone else outcome

    @admin.display(description=_("caller"))
    def caller(self, call: ToolCall) -> str:
        user = call.username or _("Anonymous")
        return format_html('<bdi>{}</bdi><div class="mcp-summary">{}</div>', user, call.client)

    @admin.display(description=_("duration"), ordering="duration_ms")
    def duration(self, call: ToolCall) -> str:
        return _milliseconds(call.duration_ms)

    @admin.display(description=_("summary"))
    def summary(self, call: Any) -> str:
        return format_html("{}{}", call.changed, Truncator(_ending(call, call)).chars(60))

    @admin.display(description=_("rounds"))
    def shown_rounds(self, call: Any) -> str:
        rounds = [
            (
                each.number,
                shown_time(each.started_at),
                badge(each.outcome.label, f"mcp-{each.outcome}"),
                _milliseconds(each.duration_ms),
                _ending(call, each),
            )
            for each in call.rounds
        ]
        return format_html_join("", '<div class="mcp-text">{}. {} {} {} {}</div>', rounds)

    @admin.display(description=_("arguments"))
    def shown_arguments(self, call: Any) -> str:
        return code_block(pretty(call.arguments)) if call.has_details else str(NO_DETAILS)


def _ending(call: Any, round: Any) -> str:
    return f"{round.reference} {round.detail if call.has_details else ''}".strip()


def _milliseconds(count: float) -> str:
    return _("%(count).0f ms") % {"count": count}
