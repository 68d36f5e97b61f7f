"""Figures from the audit log. Each takes one query, however many tools there are."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta

from django.conf import settings
from django.db.models import Avg, Case, Count, Max, Q, QuerySet, When
from django.utils import timezone

from mcp_tools.models import ToolCall
from mcp_tools.models.audit import IS_NO_CALL, Outcome
from mcp_tools.models.tool_settings import qualified

WEEK = timedelta(days=7)

_COUNTS = {
    "calls": Count("*"),
    "errors": Count("outcome", filter=Q(outcome__in=[Outcome.ERROR, Outcome.INVALID])),
}


@dataclass(frozen=True)
class Usage:
    registry: str = ""
    tool: str = ""
    calls: int = 0
    errors: int = 0
    mean_ms: float = 0
    last_used: datetime | None = None

    @property
    def label(self) -> str:
        return qualified(self.registry, self.tool)

    @property
    def error_percent(self) -> float:
        return 100 * self.errors / self.calls if self.calls else 0


@dataclass(frozen=True)
class Day:
    date: date
    calls: int
    errors: int


def by_tool(names: Iterable[str] | None = None) -> dict[str, Usage]:
    """The past week, by qualified name."""
    rows = _calls_since(timezone.now() - WEEK)
    if names is not None:
        rows = rows.filter(tool__in=names)
    figures = rows.values("registry", "tool").annotate(
        **_COUNTS, mean_ms=Avg("duration_ms"), last_used=Max("started_at")
    )
    return {usage.label: usage for usage in (Usage(**row) for row in figures)}


def by_day(count: int) -> list[Day]:
    """The last few days in the current time zone, oldest first."""
    zone = timezone.get_current_timezone() if settings.USE_TZ else None
    dates = [datetime.now(zone).date() - timedelta(days=ago) for ago in range(count)]
    starts = [datetime.combine(day, time.min, zone) for day in dates]
    # Comparing with each midnight is several times quicker than converting each row's time zone.
    ago = Case(*(When(started_at__gte=start, then=index) for index, start in enumerate(starts)))
    rows = _calls_since(starts[-1]).values(ago=ago).annotate(**_COUNTS)
    figures = rows.values_list("ago", *_COUNTS)
    found = {dates[index]: (calls, errors) for index, calls, errors in figures}
    return [Day(day, *found.get(day, (0, 0))) for day in reversed(dates)]


def _calls_since(start: datetime) -> QuerySet[ToolCall]:
    return ToolCall.objects.filter(started_at__gte=start).exclude(IS_NO_CALL)
