from collections.abc import Iterator
from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db import connections, router
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.defaultfilters import floatformat
from django.urls import URLPattern, path
from django.utils.decorators import method_decorator
from django.utils.html import format_html, format_html_join
from django.utils.http import urlencode
from django.utils.text import Truncator
from django.utils.timesince import timesince
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_POST

from mcp_tools.admin import tool_lists
from mcp_tools.admin.base import BaseAdmin, badge
from mcp_tools.admin.console import Console
from mcp_tools.admin.tool_pages import ToolSettingForm, describe
from mcp_tools.calls.catalog import Entry
from mcp_tools.models import ToolSetting
from mcp_tools.models.tool_settings import HINTS, INHERITED
from mcp_tools.protocol.revisions import LATEST
from mcp_tools.server.notifications import tools_changed


class ToolSettingAdmin(BaseAdmin):
    form = ToolSettingForm
    list_display = ["switch", "tool", "hints", "calls", "error_rate", "last_used"]
    list_display_links = None  # The tool column has its own.
    list_filter = [tool_lists.StateFilter, tool_lists.HintFilter, tool_lists.AppFilter]
    search_fields = ["name"]
    actions = ["enable", "disable", "reset"]
    fieldsets = [
        (_("What is enforced"), {"fields": ["enabled", "confirm", "throttle"]}),
        (
            _("What clients are told"),
            {
                "fields": ["title", "guidance", *HINTS],
                "description": _("A hint informs clients. It never loosens what is enforced."),
            },
        ),
    ]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        # Deleting the row of a live tool would be a reset, which takes the change permission.
        removed = obj is not None and str(obj) not in tool_lists.declared_tools()
        return removed and super().has_delete_permission(request, obj)

    def has_try_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request) and request.user.has_perm("mcp_tools.try_tool")

    def get_urls(self) -> list[URLPattern]:
        switch, console = map(self.admin_site.admin_view, (self.switch_view, self.try_view))
        # The tool has a transaction of its own, and its audit row must survive a rollback.
        console._non_atomic_requests = set(connections)  # type: ignore[attr-defined]
        return [
            path("<int:pk>/switch/", switch, name="mcp_tools_toolsetting_switch"),
            path("<int:pk>/try/", console, name="mcp_tools_toolsetting_try"),
            *super().get_urls(),
        ]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[Any]:
        return tool_lists.ToolChangeList

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        setting = super().get_object(request, object_id, from_field)
        if setting is not None:
            setting.entry = tool_lists.entry_of(setting, tool_lists.declared_tools())
        return setting

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[ToolSetting], search_term: str
    ) -> tuple[QuerySet[ToolSetting], bool]:
        def mentions(entry: Entry | None) -> bool:
            told = (entry and entry.definition(LATEST)) or {}
            text = " ".join(told.get(key, "") for key in ("name", "title", "description"))
            return all(word in text.casefold() for word in search_term.casefold().split())

        if not search_term:
            return queryset, False
        by_name = queryset.filter(name__icontains=search_term)
        return by_name | tool_lists.matching(queryset, mentions), False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if self.has_view_permission(request):
            tool_lists.add_missing_rows()
        return super().changelist_view(request, {"title": _("Tools"), **(extra_context or {})})

    def render_change_form(
        self, request: HttpRequest, context: Any, *args: Any, **kwargs: Any
    ) -> Any:
        setting = context["original"]
        if setting.entry:
            context.update(describe(setting.entry))
            if self.has_try_permission(request):
                context["try_url"] = self.url("toolsetting_try", setting.pk)
        if request.user.has_perm("mcp_tools.view_toolcall") and self.url("toolcall_changelist"):
            query = urlencode({"registry": setting.registry, "tool": setting.name})
            context["calls_url"] = f"{self.url('toolcall_changelist')}?{query}"
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        obj.save(update_fields=form.changed_data)

    @method_decorator(require_POST)
    def switch_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        if not self.has_change_permission(request, self._get_or_404(request, pk)):
            raise PermissionDenied
        # The button names the state it wants, so a stale page cannot flip a tool back on.
        action = self.enable if request.POST.get("switch") == "on" else self.disable
        action(request, self.get_queryset(request).filter(pk=pk))
        query = request.GET.urlencode()
        return HttpResponseRedirect(self.url("toolsetting_changelist") + f"?{query}" * bool(query))

    @method_decorator(sensitive_post_parameters())
    def try_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        if not self.has_try_permission(request):
            raise PermissionDenied
        setting = self._get_or_404(request, pk)
        if setting.entry is None or not setting.entry.is_offered_on(LATEST):
            raise Http404
        registry, _tool = tool_lists.declared_tools()[str(setting)]
        context = Console(request, registry, setting.entry).context()
        return self.render(
            request,
            "toolsetting/try.html",
            (_("Tools"), self.url("toolsetting_changelist")),
            (setting, self.url("toolsetting_change", pk)),
            title=_("Try %(tool)s") % {"tool": setting},
            **context,
        )

    @admin.action(description=_("Enable selected tools"), permissions=["change"])
    def enable(self, request: HttpRequest, settings: QuerySet[ToolSetting]) -> None:
        count = self._update(request, settings, {"enabled": True}, _("Switched on."))
        self.message_user(request, ngettext("%d tool is on.", "%d tools are on.", count) % count)

    @admin.action(description=_("Disable selected tools"), permissions=["change"])
    def disable(self, request: HttpRequest, settings: QuerySet[ToolSetting]) -> None:
        count = self._update(request, settings, {"enabled": False}, _("Switched off."))
        self.message_user(request, ngettext("%d tool is off.", "%d tools are off.", count) % count)

    @admin.action(description=_("Reset selected tools to the code"), permissions=["change"])
    def reset(self, request: HttpRequest, settings: QuerySet[ToolSetting]) -> None:
        count = self._update(request, settings, INHERITED, _("Reset to what the code says."))
        self.message_user(request, ngettext("Reset %d tool.", "Reset %d tools.", count) % count)

    @admin.display(description=_("enabled"))
    def switch(self, row: Any) -> str:
        if row.entry is None:
            return self.get_empty_value_display()
        on = row.entry.enabled
        return format_html(
            '<button class="mcp-switch" role="switch" aria-checked="{}" aria-label="{}" '
            'name="switch" value="{}" formaction="{}?{}" formnovalidate{}></button>',
            *("true" if on else "false", row, "off" if on else "on"),
            *(self.url("toolsetting_switch", row.pk), row.list_query),
            "" if row.can_change else " disabled",
        )

    @admin.display(description=_("tool"), ordering="name")
    def tool(self, row: Any) -> str:
        if row.entry is None:
            summary = badge(_("No longer in the code"), "mcp-error")
        else:
            description = (row.entry.definition(LATEST) or {}).get("description", "")
            summary = Truncator(description.partition("\n")[0]).chars(60)
        filters = urlencode({"_changelist_filters": row.list_query}) if row.list_query else ""
        return format_html(
            '<a href="{}?{}">{}</a><div class="mcp-summary">{}</div>',
            *(self.url("toolsetting_change", row.pk), filters, row, summary),
        )

    @admin.display(description=_("hints"))
    def hints(self, row: Any) -> str:
        return (
            format_html_join(" ", "{}", ([each] for each in _badges(row.entry)))
            if row.entry
            else ""
        )

    @admin.display(description=_("calls, 7 days"))
    def calls(self, row: Any) -> int:
        return int(row.usage.calls)

    @admin.display(description=_("errors"))
    def error_rate(self, row: Any) -> str | None:
        return f"{floatformat(row.usage.error_percent, 0)}%" if row.usage.calls else None

    @admin.display(description=_("last used"))
    def last_used(self, row: Any) -> str | None:
        when = row.usage.last_used
        return _("%(time)s ago") % {"time": timesince(when, depth=1)} if when else None

    def _get_or_404(self, request: HttpRequest, pk: int) -> Any:
        if (setting := self.get_object(request, str(pk))) is None:
            raise Http404
        return setting

    def _update(
        self, request: HttpRequest, settings: QuerySet[ToolSetting], values: Any, message: Any
    ) -> int:
        rows = list(settings)
        ToolSetting.objects.filter(pk__in=[row.pk for row in rows]).update(**values)
        self.log_changes(request, rows, message)
        for key in {row.registry for row in rows}:  # Once, however many tools changed.
            tools_changed(key, router.db_for_write(ToolSetting))
        return len(rows)


def _badges(entry: Entry) -> Iterator[str]:
    def shown(label: Any, kind: str, overridden: Any) -> str:
        if overridden:
            label = format_html('{} <abbr title="{}">✎</abbr>', label, _("Set by staff"))
        return badge(label, kind)

    for name, key in HINTS.items():
        label, overridden = tool_lists.hint_label(name), entry.overrides[name] is not None
        if entry.hints.get(key):
            yield shown(label, f"mcp-{name}", overridden)
        elif key in entry.hints:
            yield shown(_("not %(hint)s") % {"hint": label}, "mcp-negated", overridden)
    if entry.confirm:
        yield shown(_("asks first"), "mcp-asked", entry.overrides["confirm"])
    if entry.throttle:
        yield shown(entry.throttle, "", entry.overrides["throttle"])
