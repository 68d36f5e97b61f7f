from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from mcp_tools.admin.base import ReadOnlyAdmin, badge, code_block, pretty
from mcp_tools.admin.rounds import rounds_list
from mcp_tools.calls.history import end_unanswered
from mcp_tools.models import ToolCall
from mcp_tools.models.tool_settings import qualified

FEW = 500


class ToolCallAdmin(ReadOnlyAdmin):
    list_display = ["started_at", "name", "result", "username", "client", "duration", "summary"]
    list_filter = ["outcome", "started_at"]
    ordering = ["-started_at"]
    sortable_by = ["started_at", "duration"]
    search_fields = ["tool", "username", "token_name", "client", "reference"]
    search_help_text = _(
        "By tool, user, token, client or error reference. Among one tool's calls, by argument too."
    )
    show_full_result_count = False
    fields = readonly_fields = (
        *("started_at", "name", "result", "detail", "reference", "shown_arguments"),
        *("username", "token_name", "client", "revision", "duration", "result_size"),
        *("approver", "call_id", "shown_rounds"),
    )

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_queryset(self, request: HttpRequest) -> QuerySet[ToolCall]:
        end_unanswered(limit=200)
        return super().get_queryset(request)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[ToolCall], search_term: str
    ) -> tuple[QuerySet[ToolCall], bool]:
        for term in search_term.split():
            # Folding the case of a million rows takes seconds, so the term's is varied instead.
            forms = {term, term.lower(), term.capitalize()}
            tests = [(f"{name}__contains", form) for name in self.search_fields for form in forms]
            if "tool" in request.GET:
                tests += [("arguments__icontains", term), ("detail__icontains", term)]
            queryset = queryset.filter(Q(*tests, _connector=Q.OR))
        if search_term.strip():
            # A rare term costs a scan of the whole log, which the count and the page can share.
            keys = list(queryset.order_by().values_list("pk", flat=True)[:FEW])
            queryset = queryset.filter(pk__in=keys) if len(keys) < FEW else queryset
        return queryset, False

    @admin.display(description=_("tool"))
    def name(self, call: ToolCall) -> str:
        return qualified(call.registry, call.tool)

    @admin.display(description=_("outcome"))
    def result(self, call: ToolCall) -> str:
        return badge(call.get_outcome_display(), f"mcp-{call.outcome}")

    @admin.display(description=_("duration"), ordering="duration_ms")
    def duration(self, call: ToolCall) -> str:
        return _("%(count).0f ms") % {"count": call.duration_ms}

    @admin.display(description=_("detail"))
    def summary(self, call: ToolCall) -> str:
        return Truncator(f"{call.reference} {call.detail}".strip()).chars(60)

    @admin.display(description=_("rounds"))
    def shown_rounds(self, call: ToolCall) -> str:
        return rounds_list(call) or self.get_empty_value_display()

    @admin.display(description=_("arguments"))
    def shown_arguments(self, call: ToolCall) -> str:
        return code_block(pretty(call.arguments))
