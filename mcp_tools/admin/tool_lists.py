"""The tool list's rows and filters. Most of what they show is in the code, not in the table."""

from collections.abc import Callable
from typing import Any

from django.apps import apps
from django.contrib import admin
from django.contrib.admin.views.main import ChangeList
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

from mcp_tools.admin import usage
from mcp_tools.calls.catalog import Entry
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Tool
from mcp_tools.http.routes import registries
from mcp_tools.models import ToolSetting
from mcp_tools.models.base import primary
from mcp_tools.models.tool_settings import HINTS, INHERITED, IS_INHERITED, qualified

Declared = dict[str, tuple[Registry, Tool]]


def declared_tools() -> Declared:
    return {
        qualified(key, name): (registry, tool)
        for key, registry in registries().items()
        for name, tool in registry.tools.items()
    }


def add_missing_rows() -> None:
    """A new row overrides nothing, so adding one changes nothing for clients."""
    stored = {qualified(*row) for row in primary(ToolSetting).values_list("registry", "name")}
    missing = [
        ToolSetting(registry=registry.key, name=tool.name)
        for label, (registry, tool) in declared_tools().items()
        if label not in stored
    ]
    if missing:
        ToolSetting.objects.bulk_create(missing, ignore_conflicts=True)


def entry_of(setting: ToolSetting, declared: Declared) -> Entry | None:
    """None if the tool has left the code."""
    if str(setting) not in declared:
        return None
    overrides = {name: getattr(setting, name) for name in INHERITED}
    return Entry(setting.registry, declared[str(setting)][1], overrides)


def app_of(tool: Tool) -> str:
    app = apps.get_containing_app_config(tool.handler.location)
    return str(app.verbose_name) if app else tool.handler.location.partition(".")[0]


def matching(
    settings: QuerySet[ToolSetting], test: Callable[[Entry | None], Any]
) -> QuerySet[ToolSetting]:
    declared = declared_tools()
    return settings.filter(pk__in=[row.pk for row in settings if test(entry_of(row, declared))])


class ToolChangeList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        declared, week = declared_tools(), usage.by_tool([row.name for row in self.result_list])
        can_change = self.model_admin.has_change_permission(request)
        for row in self.result_list:
            row.entry, row.usage = entry_of(row, declared), week.get(str(row), usage.Usage())
            row.can_change, row.list_query = can_change, request.GET.urlencode()


class AppFilter(admin.SimpleListFilter):
    title, parameter_name = _("app"), "app"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return sorted({(app := app_of(tool), app) for _, tool in declared_tools().values()})

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if self.value() is None:
            return queryset
        return matching(queryset, lambda entry: entry and app_of(entry.tool) == self.value())


class StateFilter(admin.SimpleListFilter):
    title, parameter_name = _("state"), "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [
            ("on", _("On")),
            ("off", _("Off")),
            ("overridden", _("Changed by staff")),
            ("removed", _("No longer in the code")),
        ]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        match self.value():
            case "on" | "off" as state:
                return matching(queryset, lambda entry: entry and entry.enabled == (state == "on"))
            case "overridden":
                return queryset.exclude(IS_INHERITED)
            case "removed":
                return matching(queryset, lambda entry: entry is None)
        return queryset


class HintFilter(admin.SimpleListFilter):
    title, parameter_name = _("hint"), "hint"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [*((name, capfirst(hint_label(name))) for name in HINTS), ("none", _("No hints"))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if self.value() == "none":
            return matching(queryset, lambda e: e and not e.hints.keys() & HINTS.values())
        if key := HINTS.get(self.value() or ""):
            return matching(queryset, lambda entry: entry and entry.hints.get(key))
        return queryset


def hint_label(name: str) -> Any:
    return getattr(ToolSetting, name).field.verbose_name
