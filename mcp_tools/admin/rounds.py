"""The rounds of a call that asked or waited, for its page."""

from django.utils.html import format_html_join
from django.utils.translation import gettext as _

from mcp_tools.admin.base import badge, shown_time
from mcp_tools.models import ToolCall


def rounds_list(call: ToolCall) -> str:
    return format_html_join(
        "",
        '<div class="mcp-text">{}. {} {} {} {}</div>',
        (
            (
                each.number,
                shown_time(each.started_at),
                badge(each.outcome.label, f"mcp-{each.outcome}"),
                _("%(count).0f ms") % {"count": each.duration_ms},
                f"{each.reference} {each.detail}".strip(),
            )
            for each in call.rounds
        ),
    )
