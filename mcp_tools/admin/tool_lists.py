"""The tool list's rows, search and filters. Most of it is in the code, and not in the table."""

from collections.abc import Callable, Iterator
from typing import Any

from django.apps import apps
from django.contrib import admin
from django.contrib.admin.views.main import ChangeList
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

from mcp_tools.admin.base import badge
from mcp_tools.admin.overview import Usage, by_tool
from mcp_tools.calls.catalog import Entry
from mcp_tools.database.rows import primary
from mcp_tools.database.search import mentions
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.skills import Skill, skills_of
from mcp_tools.declarations.tools import Tool
from mcp_tools.http.routes import registries
from mcp_tools.models import ToolSetting
from mcp_tools.models.tool_settings import HINTS, INHERITED, IS_INHERITED, qualified

Declared = dict[str, tuple[Registry, Tool]]

REMOVED = _("No longer in the code")


def declared_tools() -> Declared:
    return {
        qualified(key, name): (registry, tool)
        for key, registry in registries().items()
        for name, tool in (registry.tools | registry.built_ins | skills_of(registry)).items()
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
    if model_admin := getattr(tool.handler, "admin", None):  # Its location names no module.
        return str(model_admin.opts.app_config.verbose_name)
    app = apps.get_containing_app_config(tool.handler.location)
    return str(app.verbose_name) if app else tool.handler.location.partition(".")[0]


def description_of(entry: Entry) -> str:
    """Builds no contract, which for a site's every view would take many seconds."""
    tool, handler = entry.tool, entry.tool.handler
    in_code = handler.summary if handler.is_lazy else handler.contract.description
    return f"{tool.description or in_code}\n{entry.overrides['guidance']}".strip()


def traits(entry: Entry) -> Iterator[tuple[Any, str, bool]]:
    """Its hints and what is enforced: a label, a badge's kind, and whether staff set it."""
    if isinstance(entry.tool, Skill):
        yield _("skill"), "", False
        return
    overrides = entry.overrides
    for name, key in HINTS.items():
        label, is_overridden = label_of(name), overrides[name] is not None
        if entry.hints.get(key):
            yield label, f"mcp-{name}", is_overridden
        elif key in entry.hints:
            yield _("not %(hint)s") % {"hint": label}, "mcp-negated", is_overridden
    if entry.confirm:
        yield _("asks first"), "mcp-asked", overrides["confirm"]
    if entry.approval:
        yield _("needs approval"), "mcp-asked", overrides["approval"]
    if entry.throttle:
        yield entry.throttle, "", bool(overrides["throttle"])
    if entry.pinned:
        yield _("pinned"), "", overrides["pinned"] is not None


def badges(entry: Entry) -> Iterator[str]:
    for label, kind, is_overridden in traits(entry):
        if is_overridden:
            label = format_html('{} <abbr title="{}">✎</abbr>', label, _("Set by staff"))
        yield badge(label, kind)


def search(settings: QuerySet[ToolSetting], query: str) -> QuerySet[ToolSetting]:
    declared = declared_tools()

    def text_of(setting: ToolSetting) -> str:
        if (entry := entry_of(setting, declared)) is None:
            return f"{setting} {REMOVED}"
        # Without the negated hints, or a search for "destructive" would find "not destructive".
        labels = [label for label, kind, _by_staff in traits(entry) if kind != "mcp-negated"]
        parts = [setting, setting.title or entry.tool.title, description_of(entry), *labels]
        return " ".join(" ".join(map(str, parts)).split())

    return settings.filter(pk__in=[row.pk for row in settings if mentions(text_of(row), query)])


def matching(
    settings: QuerySet[ToolSetting], test: Callable[[Entry | None], Any]
) -> QuerySet[ToolSetting]:
    declared = declared_tools()
    return settings.filter(pk__in=[row.pk for row in settings if test(entry_of(row, declared))])


class ToolChangeList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        declared, week = declared_tools(), by_tool([row.name for row in self.result_list])
        can_change = self.model_admin.has_change_permission(request)
        for row in self.result_list:
            row.entry, row.usage = entry_of(row, declared), week.get(str(row), Usage())
            row.can_change, row.list_query = can_change, request.GET.urlencode()


class AppFilter(admin.SimpleListFilter):
    title, parameter_name = _("app"), "app"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        names = {app_of(tool) for _registry, tool in declared_tools().values()}
        return [(name, name) for name in sorted(names)]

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
            ("approval", _("Needs approval")),
            ("pinned", _("Pinned")),
            ("overridden", _("Changed by staff")),
            ("removed", REMOVED),
        ]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        match self.value():
            case "on" | "off" as state:
                return matching(queryset, lambda entry: entry and entry.enabled == (state == "on"))
            case "approval":
                return matching(queryset, lambda entry: entry and entry.approval)
            case "pinned":
                return matching(queryset, lambda entry: entry and entry.pinned)
            case "overridden":
                return queryset.exclude(IS_INHERITED)
            case "removed":
                return matching(queryset, lambda entry: entry is None)
        return queryset


class HintFilter(admin.SimpleListFilter):
    title, parameter_name = _("hint"), "hint"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [*((name, capfirst(label_of(name))) for name in HINTS), ("none", _("No hints"))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if self.value() == "none":
            return matching(queryset, lambda e: e and not e.hints.keys() & HINTS.values())
        if key := HINTS.get(self.value() or ""):
            return matching(queryset, lambda entry: entry and entry.hints.get(key))
        return queryset


def label_of(name: str) -> Any:
    return getattr(ToolSetting, name).field.verbose_name
