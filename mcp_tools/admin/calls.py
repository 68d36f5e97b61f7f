from collections.abc import Iterator
from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import PAGE_VAR, ChangeList
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.safestring import mark_safe
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from mcp_tools.admin.base import ReadOnlyAdmin
from mcp_tools.admin.changes import present_changes, viewable_labels
from mcp_tools.admin.formatting import badge, code_block, pretty, shown_time, time_column, tool_name
from mcp_tools.admin.tool_lists import declared_tools
from mcp_tools.calls.history import end_unanswered
from mcp_tools.changes import finding
from mcp_tools.changes.log import changes_of, summaries
from mcp_tools.models import ToolCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.tool_settings import qualified

_OUTCOMES = dict(Outcome.choices)


class ToolFilter(admin.SimpleListFilter):
    title, parameter_name = _("tool"), "tool"
    template = "admin/mcp_tools/toolcall/tool_filter.html"

    def __init__(self, request: HttpRequest, *args: Any, **kwargs: Any) -> None:
        # Other pages link here with the registry as a parameter of its own.
        name, registry = request.GET.get("tool", ""), request.GET.get("registry")
        self.label = qualified(registry, name) if name and registry else name
        own = ("tool", "registry", PAGE_VAR)
        self.others = [(key, value) for key, value in request.GET.items() if key not in own]
        super().__init__(request, *args, **kwargs)

    def has_output(self) -> bool:
        return True

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(label, label) for label in sorted({*declared_tools(), self.label} - {""})]

    def options(self) -> str:
        """With a thousand tools, this is quicker than a loop in the template."""
        marks = {self.label: mark_safe(" selected")}
        options = ((label, marks.get(label, "")) for label, _text in self.lookup_choices)
        return format_html_join("", '<option{1} value="{0}">{0}</option>', options)

    def choices(self, changelist: Any) -> Iterator[Any]:
        """The menu has no links, and making one for each tool would slow the page."""
        return iter(())

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(finding.of_tool(self.label)) if self.label else queryset


class CallChangeList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        if isinstance(self.result_list, list):  # Keys, from get_paginator().
            rows = self.root_queryset.filter(pk__in=self.result_list)
            self.result_list = rows.order_by(*self.queryset.query.order_by)
        changed = summaries(self.result_list)
        for call in self.result_list:
            call.changed = changed.get(call.pk, "")


class ToolCallAdmin(ReadOnlyAdmin):
    list_display = ["when", "name", "result", "caller", "duration", "summary"]
    list_filter = [ToolFilter, "outcome", "started_at"]
    list_per_page = 50
    ordering = ["-started_at"]
    sortable_by = ["when", "duration"]
    search_fields = finding.SEARCHED
    search_help_text = _(
        "By a changed object's name, ID or app.Model:ID, or by tool, user, token, client or "
        "error. Among one tool's calls, by argument too."
    )
    show_full_result_count = False
    readonly_fields = (
        "when",
        "name",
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

    def get_queryset(self, request: HttpRequest) -> QuerySet[ToolCall]:
        end_unanswered(limit=200)
        return super().get_queryset(request)

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        """Without the empty rows, which would push what the call changed off the screen."""
        optional = ("detail", "reference", "token_name", "approver")
        empty = {name for name in optional if not getattr(obj, name, True)}
        if obj and not obj.rounds:
            empty.add("shown_rounds")
        return [name for name in self.readonly_fields if name not in empty]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return CallChangeList

    def get_paginator(self, request: HttpRequest, queryset: Any, *args: Any, **kwargs: Any) -> Any:
        if finding.is_bounded(queryset):  # One query then serves both the count and the page.
            queryset = list(queryset.values_list("pk", flat=True))
        return super().get_paginator(request, queryset, *args, **kwargs)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[ToolCall], search_term: str
    ) -> tuple[QuerySet[ToolCall], bool]:
        if not search_term:
            return queryset, False
        labels = viewable_labels(request, self.admin_site)
        in_arguments = bool(request.GET.get("tool"))
        found = finding.search(
            queryset,
            search_term,
            in_arguments=in_arguments,
            visible=lambda changes, name: changes.filter(model__in=labels),
        )
        return found, False

    def render_change_form(
        self, request: HttpRequest, context: Any, *args: Any, **kwargs: Any
    ) -> Any:
        changes = changes_of(context["original"])
        context["changes"] = present_changes(changes, request, self.admin_site)
        return super().render_change_form(request, context, *args, **kwargs)

    when = time_column("started_at", _("when"))

    @admin.display(description=_("tool"))
    def name(self, call: ToolCall) -> str:
        return tool_name(qualified(call.registry, call.tool))

    @admin.display(description=_("outcome"))
    def result(self, call: ToolCall) -> str:
        # get_outcome_display() would translate every choice, for each row.
        return badge(_OUTCOMES.get(call.outcome, call.outcome), f"mcp-{call.outcome}")

    @admin.display(description=_("caller"))
    def caller(self, call: ToolCall) -> str:
        user = call.username or _("Anonymous")
        return format_html('<bdi>{}</bdi><div class="mcp-summary">{}</div>', user, call.client)

    @admin.display(description=_("duration"), ordering="duration_ms")
    def duration(self, call: ToolCall) -> str:
        return _milliseconds(call.duration_ms)

    @admin.display(description=_("summary"))
    def summary(self, call: Any) -> str:
        parts = filter(None, [call.changed, f"{call.reference} {call.detail}".strip()])
        return " · ".join(Truncator(part).chars(60) for part in parts)

    @admin.display(description=_("rounds"))
    def shown_rounds(self, call: ToolCall) -> str:
        rounds = [
            (
                each.number,
                shown_time(each.started_at),
                badge(each.outcome.label, f"mcp-{each.outcome}"),
                _milliseconds(each.duration_ms),
                f"{each.reference} {each.detail}".strip(),
            )
            for each in call.rounds
        ]
        return format_html_join("", '<div class="mcp-text">{}. {} {} {} {}</div>', rounds)

    @admin.display(description=_("arguments"))
    def shown_arguments(self, call: ToolCall) -> str:
        return code_block(pretty(call.arguments))


def _milliseconds(count: float) -> str:
    return _("%(count).0f ms") % {"count": count}
