"""What staff can do to several tools at once."""

from typing import Any

from django.contrib import admin, messages
from django.db import router
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.text import get_text_list
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from mcp_tools.admin import tool_lists
from mcp_tools.admin.tool_pages import overrides_of
from mcp_tools.admin.writes import QueuedAdmin
from mcp_tools.models import ToolSetting
from mcp_tools.models.tool_settings import INHERITED
from mcp_tools.server.notifications import tools_changed

MAX_NAMED = 5

Settings = QuerySet[ToolSetting]


class ToolActions(QueuedAdmin):
    actions = ["enable", "disable", "require_approval", "lift_approval", "pin", "unpin", "reset"]

    @admin.action(description=_("Enable selected tools"), permissions=["change"])
    def enable(self, request: HttpRequest, settings: Settings) -> None:
        self._update(request, settings, {"enabled": True}, _("Switched on."), _("Switched on %s."))

    @admin.action(description=_("Disable selected tools"), permissions=["change"])
    def disable(self, request: HttpRequest, settings: Settings) -> None:
        self._update(
            request, settings, {"enabled": False}, _("Switched off."), _("Switched off %s.")
        )

    @admin.action(description=_("Require approval for selected tools"), permissions=["change"])
    def require_approval(self, request: HttpRequest, settings: Settings) -> None:
        message = _("Approval is now required for %s.")
        self._update(request, settings, {"approval": True}, _("Required approval."), message)

    @admin.action(
        description=_("Stop requiring approval for selected tools"), permissions=["change"]
    )
    def lift_approval(self, request: HttpRequest, settings: Settings) -> None:
        in_code = tool_lists.matching(settings, lambda entry: entry and entry.tool.approval)
        if kept := list(in_code):
            warning = _("The code requires approval for %s, and staff cannot lift that.")
            self.message_user(request, warning % _named(kept), messages.WARNING)
        others = settings.exclude(pk__in=[row.pk for row in kept])
        message = _("Approval is no longer required for %s.")
        self._update(request, others, {"approval": False}, _("Lifted approval."), message)

    @admin.action(description=_("Pin selected tools"), permissions=["change"])
    def pin(self, request: HttpRequest, settings: Settings) -> None:
        self._update(request, settings, {"pinned": True}, _("Pinned."), _("Pinned %s."))

    @admin.action(description=_("Unpin selected tools"), permissions=["change"])
    def unpin(self, request: HttpRequest, settings: Settings) -> None:
        self._update(request, settings, {"pinned": False}, _("Unpinned."), _("Unpinned %s."))

    @admin.action(description=_("Reset selected tools to the code"), permissions=["change"])
    def reset(self, request: HttpRequest, settings: Settings) -> HttpResponse | None:
        return self.ask_then_reset(request, settings, request.get_full_path())

    def ask_then_reset(
        self, request: HttpRequest, settings: Settings, back_url: str
    ) -> HttpResponse | None:
        """The page that asks, or None once there is nothing more to do."""
        if "confirmed" in request.POST:
            history = _("Reset to what the code says.")
            self._update(
                request, settings, INHERITED, history, _("Reset %s to what the code says.")
            )
            return None
        declared = tool_lists.declared_tools()
        losses = [
            {
                "name": str(row),
                "overrides": overrides,
                "is_switched_on": _would_switch_on(row, declared),
            }
            for row in settings
            if (overrides := overrides_of(row))
        ]
        if not losses:
            self.message_user(
                request, _("There is nothing to reset for %s.") % _named(list(settings))
            )
            return None
        selection = [
            (name, value)
            for name in ("action", "select_across", "_selected_action")
            for value in request.POST.getlist(name)
        ]
        return self.render(
            request,
            "toolsetting/reset.html",
            (_("Tools"), self.url("toolsetting_changelist")),
            title=_("Reset to the code?"),
            losses=losses,
            selection=selection,
            back_url=back_url,
        )

    def _update(
        self, request: HttpRequest, settings: Settings, values: Any, history: Any, message: Any
    ) -> None:
        if not (rows := list(settings)):
            return
        ToolSetting.objects.filter(pk__in=[row.pk for row in rows]).update(**values)
        self.log_changes(request, rows, history)
        for key in {row.registry for row in rows}:  # Once, however many tools changed.
            tools_changed(key, router.db_for_write(ToolSetting))
        self.message_user(request, message % _named(rows))


def _would_switch_on(setting: ToolSetting, declared: tool_lists.Declared) -> bool:
    entry = tool_lists.entry_of(setting, declared)
    return entry is not None and entry.tool.enabled and not entry.enabled


def _named(rows: list[ToolSetting]) -> str:
    names: list[Any] = [str(row) for row in rows[:MAX_NAMED]]
    if (others := len(rows) - MAX_NAMED) > 0:
        names.append(ngettext("%d other", "%d others", others) % others)
    return str(get_text_list(names, _("and")))
