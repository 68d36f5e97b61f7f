"""The overview: figures from the audit log, and the settings that connect each client."""

from collections.abc import Iterable
from heapq import nlargest
from operator import attrgetter
from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext as _

from mcp_tools.admin import tool_lists
from mcp_tools.admin.base import ReadOnlyAdmin
from mcp_tools.conf import get_settings
from mcp_tools.declarations.registry import Registry
from mcp_tools.http.clients import HTTP_CLIENTS, PLACEHOLDER, client_settings, stdio_config_command
from mcp_tools.http.routes import endpoint_path, routed


def connections(request: HttpRequest, token: str = PLACEHOLDER) -> list[dict[str, Any]]:
    return [_connection(registry, request, token) for registry in routed()]


def _connection(registry: Registry, request: HttpRequest, token: str) -> dict[str, Any]:
    url = request.build_absolute_uri(endpoint_path(registry))
    clients = [
        {"client": client, "text": client_settings(key, registry, url, token)}
        for key, client in HTTP_CLIENTS.items()
    ]
    # Settings for stdio hold paths, and this server's are of no use on the reader's computer.
    desktop = stdio_config_command(registry, request.user.get_username())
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
        days, tools = tool_lists.by_day(DAYS), tool_lists.by_tool().values()
        peak = max(day.calls for day in days)
        return self.render(
            request,
            "overview.html",
            title=_("Overview"),
            bars=[(day, _bar(day.calls, peak), _bar(day.errors, peak)) for day in days],
            calls=sum(day.calls for day in days),
            errors=sum(day.errors for day in days),
            busiest=_top(tools, "calls"),
            slowest=_top(tools, "mean_ms"),
            failing=_top(tools, "errors"),
            calls_url=self.url("toolcall_changelist"),
            audit=get_settings().AUDIT,
            connections=connections(request),
        )


def _bar(count: int, peak: int) -> dict[str, int]:
    """In percent of the chart. The smallest count still shows."""
    height = max(1, round(100 * count / peak)) if count else 0
    return {"height": height, "top": 100 - height}


def _top(tools: Iterable[tool_lists.Usage], figure: str) -> list[tool_lists.Usage]:
    return nlargest(TOP, filter(attrgetter(figure), tools), key=attrgetter(figure))
