"""How the pages show data, labels and times."""

import json
import re
from datetime import datetime
from typing import Any

from django.contrib import admin
from django.utils import dateformat, timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import mark_safe


def pretty(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, default=str)


def code_block(text: str) -> str:
    return format_html('<pre class="mcp-code" tabindex="0">{}</pre>', text)


def badge(text: Any, kind: str = "") -> str:
    return format_html('<span class="mcp-badge {}">{}</span>', kind, text)


def tool_name(label: str) -> str:
    """So that a long one wraps between its words."""
    words = re.split(r"(?<=[_:])", label)
    return format_html_join(mark_safe("<wbr>"), "{}", ([word] for word in words))


def shown_time(moment: datetime) -> str:
    """With seconds and zone, so that it can be matched with a log. It may wrap after the date."""
    local = timezone.localtime(moment) if timezone.is_aware(moment) else moment
    return format_html(
        '<time datetime="{}"><span class="nowrap">{}</span> <span class="nowrap">{}</span></time>',
        local.isoformat(timespec="seconds"),
        dateformat.format(local, "Y-m-d"),
        dateformat.format(local, "H:i:s T"),
    )


def time_column(field: str, label: Any) -> Any:
    """A ModelAdmin's method that shows a DateTimeField, for list_display or readonly_fields."""

    @admin.display(description=label, ordering=field)
    def column(model_admin: Any, row: Any) -> Any:
        moment = getattr(row, field)
        return shown_time(moment) if moment else model_admin.get_empty_value_display()

    return column
