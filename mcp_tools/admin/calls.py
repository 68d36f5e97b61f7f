"""The audit log's pages, and showing what a call changed to someone who may not see it all."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.contrib import admin
from django.contrib.admin import AdminSite
from django.contrib.admin.utils import quote
from django.contrib.admin.views.main import PAGE_VAR
from django.db import router
from django.db.models import DateTimeField, ForeignKey, Prefetch, QuerySet, prefetch_related_objects
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.http import urlencode
from django.utils.safestring import mark_safe
from django.utils.text import Truncator, capfirst
from django.utils.translation import gettext_lazy as _

from mcp_tools.admin.base import (
    NO_DETAILS,
    CallAdmin,
    admin_url,
    badge,
    code_block,
    pretty,
    shown_time,
    time_column,
    tool_name,
)
from mcp_tools.admin.tool_lists import declared_tools
from mcp_tools.calls.history import end_unanswered
from mcp_tools.changes import data, finding
from mcp_tools.changes.data import FieldChange, RowChange, Unlisted
from mcp_tools.changes.log import LOST, changes_of, summaries
from mcp_tools.changes.visibility import Seen, Viewer, describe_hidden
from mcp_tools.models import ToolCall
from mcp_tools.models.audit import Action, Change, Outcome
from mcp_tools.models.tool_settings import qualified
from mcp_tools.secrets.masking import MASK

PER_PAGE = 100
ROWS_VAR = "rows"
MAX_LINKS = 100  # Of one many-to-many field.


def present_changes(
    rows: list[RowChange],
    unlisted: list[Unlisted],
    viewer: Viewer,
    site: AdminSite,
    *,
    mask: Callable[[list[RowChange]], list[RowChange]] | None = None,
    is_paged: bool = True,
) -> dict[str, Any]:
    """What changes.html takes. `mask` is for the exact rows of a call that has yet to run."""
    asked = viewer.request.GET.get(ROWS_VAR, "") if is_paged else ""
    number = max(1, int(asked[:9])) if asked.isdecimal() else 1
    start = (number - 1) * PER_PAGE
    (seen,) = viewer.see(rows, window=slice(start, start + PER_PAGE), rehearsed=bool(mask))
    has_calls = viewer.user.has_perm("mcp_tools.view_toolcall")
    calls_url = admin_url(site, "mcp_tools_toolcall_changelist") if has_calls else ""
    shown = []
    for row, is_partial in zip(mask(seen.rows) if mask else seen.rows, seen.partial, strict=True):
        # A key that was only rehearsed may be another object's by now.
        is_stored = not (mask and row["action"] == Action.CREATED)
        shown.append({**_row(row, site, calls_url, is_stored), "is_partial": is_partial})
    return {
        "rows": shown,
        "seen": seen._replace(rows=[]),
        "notes": [*filter(None, [describe_hidden(seen)]), *map(data.describe_unlisted, unlisted)],
        "page": _page(seen, number, is_paged),
    }


def _page(seen: Seen, number: int, is_paged: bool) -> dict[str, Any] | None:
    if number == 1 and seen.total <= PER_PAGE:
        return None
    numbers = range(1, (seen.total - 1) // PER_PAGE + 2) if is_paged else ()
    return {"number": number, "numbers": list(numbers), "count": len(seen.rows)}


def _row(row: RowChange, site: AdminSite, calls_url: str, is_stored: bool) -> dict[str, Any]:
    model, label = data.find_model(row["model"]), str(capfirst(data.model_name(row["model"])))
    # In another database, the same key may be another object's.
    is_usual = model is not None and row["database"] == router.db_for_write(model)
    shown = {
        "action": Action(row["action"]),
        "model": label,
        "pk": row["pk"],
        "name": "" if row["name"] == f"{label} {row['pk']}" else row["name"],
        "database": "" if is_usual else row["database"],
        "fields": [_field(row["model"], field, site) for field in row["fields"]],
    }
    if model and is_stored and row["pk"] != MASK:
        if is_usual and row["action"] != Action.DELETED:
            shown["url"] = _object_url(model, row["pk"], site)
        reference = f"{row['model']}:{row['pk']}"
        query = urlencode({"q": f'"{reference}"' if " " in reference else reference})
        shown["calls_url"] = calls_url and f"{calls_url}?{query}"
    return shown


def _field(label: str, change: FieldChange, site: AdminSite) -> dict[str, Any]:
    values: dict[str, Any] = {**change}
    field = data.find_field(label, change["name"])
    sides: dict[str, Any] = {
        side: _value(field, values[side], site) for side in ("old", "new") if side in values
    }
    for side in ("added", "removed"):
        keys = values.get(side, ())
        sides[side] = [_value(field, key, site) for key in keys[:MAX_LINKS]]
        if len(keys) > MAX_LINKS:
            sides[side].append({"text": _("and %d more") % (len(keys) - MAX_LINKS)})
    return {
        "label": str(capfirst(getattr(field, "verbose_name", "")) or change["name"]),
        "looks_unchanged": "old" in sides and sides["old"] == sides.get("new"),
        **sides,
    }


def _value(field: Any, value: Any, site: AdminSite) -> dict[str, Any]:
    """As the object's own page would show it, where that takes no query."""
    text = value if isinstance(value, str) else pretty(value)
    shown = {"text": text, "is_null": value is None, "is_empty": value == ""}
    if field is None or value in (None, MASK):
        return shown
    if field.is_relation:
        if field.related_model and not isinstance(value, list) and _holds_primary_keys(field):
            shown["url"] = _object_url(field.related_model, text, site)
    elif isinstance(field, DateTimeField):
        with suppress(ValueError, OverflowError):  # It may have been another kind of field then.
            shown["text"] = shown_time(datetime.fromisoformat(text))
    elif isinstance(field.choices, list):  # Choices from a function may need a query.
        label = next((label for key, label in field.flatchoices if str(key) == text), text)
        if str(label) != text:
            shown["text"] = f"{label} ({text})"
    return shown


def _holds_primary_keys(field: Any) -> bool:
    return not isinstance(field, ForeignKey) or field.target_field.primary_key


def _object_url(model: Any, pk: str, site: AdminSite) -> str:
    return admin_url(site, f"{model._meta.app_label}_{model._meta.model_name}_change", quote(pk))


MAX_UNSURE = 10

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


class ToolCallAdmin(CallAdmin):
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

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        if call := super().get_object(request, object_id, from_field):
            call.has_details = Viewer(request).sees_details(call)
        return call

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        """Without the empty rows, which would push what the call changed off the screen."""
        optional = ("detail", "reference", "token_name", "approver")
        empty = {name for name in optional if not getattr(obj, name, True)}
        if obj and not obj.rounds:
            empty.add("shown_rounds")
        if obj and not obj.has_details:
            empty.add("detail")
        return [name for name in self.readonly_fields if name not in empty]

    def complete(self, viewer: Viewer, calls: list[Any]) -> None:
        super().complete(viewer, calls)
        changed = summaries(calls)
        for call in calls:
            call.changed = changed.get(call.pk, "")

    def get_paginator(self, request: HttpRequest, queryset: Any, *args: Any, **kwargs: Any) -> Any:
        if finding.is_bounded(queryset):  # One query then serves both the count and the page.
            queryset = list(queryset.values_list("pk", flat=True))
        return super().get_paginator(request, queryset, *args, **kwargs)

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
        context["changes"] = shown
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
        parts = filter(None, [call.changed, _ending(call, call)])
        return " · ".join(Truncator(part).chars(60) for part in parts)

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
