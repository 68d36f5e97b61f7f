"""The overview: figures from the audit log, and the settings that connect each client."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from heapq import nlargest
from operator import attrgetter
from typing import Any

from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.db.models import Avg, Case, Count, Max, Q, QuerySet, When
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils import timezone
from django.utils.translation import gettext as _

from mcp_tools.admin.base import ReadOnlyAdmin
from mcp_tools.conf import get_settings
from mcp_tools.declarations.registry import Registry
from mcp_tools.http.clients import HTTP_CLIENTS, PLACEHOLDER, client_settings, stdio_config_command
from mcp_tools.http.routes import endpoint_path, routed
from mcp_tools.models import ToolCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.tool_settings import qualified

WEEK = timedelta(days=7)

# A denied call says nothing of how a tool does, and a rehearsal is no use of it.
COUNTED: list[Outcome] = [
    each for each in Outcome if each not in (Outcome.DENIED, Outcome.REHEARSED)
]
FAILED = [Outcome.ERROR, Outcome.INVALID]
TIMED = [Outcome.OK, Outcome.ERROR, Outcome.CANCELLED]  # The tool ran, and has ended.

_COUNTS = {"calls": Count("*"), "errors": Count("outcome", filter=Q(outcome__in=FAILED))}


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
        **_COUNTS,
        mean_ms=Avg("duration_ms", filter=Q(outcome__in=TIMED), default=0),
        last_used=Max("started_at"),
    )
    return {usage.label: usage for usage in (Usage(**row) for row in figures)}


def by_day(count: int) -> list[Day]:
    """The last few days in the current time zone, oldest first."""
    today = timezone.localdate() if settings.USE_TZ else date.today()
    dates = [today - timedelta(days=ago) for ago in range(count)]
    starts = [_midnight(day) for day in dates]
    # Comparing with each midnight is several times quicker than converting each row's time zone.
    ago = Case(*(When(started_at__gte=start, then=index) for index, start in enumerate(starts)))
    rows = _calls_since(starts[-1]).values(ago=ago).annotate(**_COUNTS)
    figures = rows.values_list("ago", *_COUNTS)
    found = {dates[index]: (calls, errors) for index, calls, errors in figures}
    return [Day(day, *found.get(day, (0, 0))) for day in reversed(dates)]


def _midnight(day: date) -> datetime:
    return datetime.combine(
        day, time.min, timezone.get_current_timezone() if settings.USE_TZ else None
    )


def _calls_since(start: datetime) -> QuerySet[ToolCall]:
    return ToolCall.objects.filter(started_at__gte=start, outcome__in=COUNTED)


def connections(request: HttpRequest, token: str | None = None) -> list[dict[str, Any]]:
    return [_connection(registry, request, token) for registry in routed()]


def _connection(registry: Registry, request: HttpRequest, token: str | None) -> dict[str, Any]:
    url = request.build_absolute_uri(endpoint_path(registry))
    clients = [
        {"client": client, "text": client_settings(key, registry, url, token or PLACEHOLDER)}
        for key, client in HTTP_CLIENTS.items()
    ]
    # Settings for stdio hold paths, and this server's are of no use on the reader's computer.
    # They are not offered beside a token, as they would have neither its user nor its limits.
    desktop = None if token else stdio_config_command(registry, request.user.get_username())
    return {"name": registry.name, "url": url, "clients": clients, "desktop": desktop}


DAYS = 14
TOP = 5


class OverviewAdmin(ReadOnlyAdmin):
    """One page of figures, for whoever may read the audit log."""

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return bool(request.user.has_perm("mcp_tools.view_toolcall"))

    def get_urls(self) -> list[URLPattern]:
        return [self.route("", self.changelist_view, "changelist")]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        days, tools = by_day(DAYS), by_tool().values()
        peak = max(day.calls for day in days)
        first, week = _midnight(days[0].date), timezone.now() - WEEK
        denied = ToolCall.objects.filter(started_at__gte=first, outcome=Outcome.DENIED)

        def link(start: datetime, outcomes: list[Outcome]) -> str:
            """To just the calls that a figure counts."""
            return self.calls_url(request, started_at__gte=start, outcome__in=",".join(outcomes))

        return self.render(
            request,
            "overview.html",
            title=_("Overview"),
            bars=[(day, _bar(day.calls, peak), _bar(day.errors, peak)) for day in days],
            calls=sum(day.calls for day in days),
            errors=sum(day.errors for day in days),
            denied=denied.count(),
            denied_url=link(first, [Outcome.DENIED]),
            errors_url=link(first, FAILED),
            busiest=_top(tools, "calls"),
            slowest=_top(tools, "mean_ms"),
            failing=_top(tools, "errors"),
            busiest_url=link(week, COUNTED),
            slowest_url=link(week, TIMED),
            failing_url=link(week, FAILED),
            audit=get_settings().AUDIT,
            connections=connections(request),
        )


def _bar(count: int, peak: int) -> dict[str, int]:
    """In percent of the chart. The smallest count still shows."""
    height = max(1, round(100 * count / peak)) if count else 0
    return {"height": height, "top": 100 - height}


def _top(tools: Iterable[Usage], figure: str) -> list[Usage]:
    return nlargest(TOP, filter(attrgetter(figure), tools), key=attrgetter(figure))
