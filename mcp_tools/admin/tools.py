"""The pages of tools: actions on several at once, one tool's overrides, and its switch."""

from collections.abc import Iterable
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db import connections, router
from django.db.models import QuerySet
from django.db.transaction import non_atomic_requests
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.defaultfilters import floatformat
from django.urls import URLPattern
from django.utils.decorators import method_decorator
from django.utils.html import format_html, format_html_join
from django.utils.http import urlencode
from django.utils.text import Truncator, get_text_list
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_POST

from mcp_tools.admin import tool_lists
from mcp_tools.admin.base import EditForm, QueuedAdmin, badge, pretty, queued, shown_time, tool_name
from mcp_tools.calls.catalog import Entry
from mcp_tools.changes.read_only import ADVICE, NOTHING_KEPT
from mcp_tools.checks.declarations import advise, estimate_tokens
from mcp_tools.conf import get_settings
from mcp_tools.database.rows import digest
from mcp_tools.declarations.skills import MAIN, Skill
from mcp_tools.declarations.tools import Tool
from mcp_tools.models import ToolCall, ToolSetting
from mcp_tools.models.tool_settings import CALL_RULES, HINTS, INHERITED
from mcp_tools.protocol.revisions import LATEST, REVISIONS
from mcp_tools.server.notifications import tools_changed

MAX_NAMED = 5
RECENT_CALLS = 200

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
        relays = tool_lists.matching(settings, lambda entry: entry and entry.tool.is_relay)
        if skipped := list(relays):
            warning = _("Approval cannot be required for %s, which only lead to other calls.")
            self.message_user(request, warning % _named(skipped), messages.WARNING)
        others = settings.exclude(pk__in=[row.pk for row in skipped])
        message = _("Approval is now required for %s.")
        self._update(request, others, {"approval": True}, _("Required approval."), message)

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
        rows = [row for row in settings.order_by("registry", "name") if overrides_of(row)]
        if not rows:
            if named := _named(list(settings)):
                self.message_user(request, _("There is nothing to reset for %s.") % named)
            return None
        # The button names what its page listed, so a page left open removes nothing else.
        listed = digest(pretty([[row.pk, *attrgetter(*INHERITED)(row)] for row in rows]))
        if request.POST.get("confirmed") == listed:
            history, message = (
                _("Reset to what the code says."),
                _("Reset %s to what the code says."),
            )
            self._update(request, rows, INHERITED, history, message)
            return None
        declared = tool_lists.declared_tools()
        losses = [
            {
                "name": str(row),
                "overrides": overrides_of(row),
                "is_switched_on": _would_switch_on(row, declared),
            }
            for row in rows
        ]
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
            listed=listed,
            has_changed="confirmed" in request.POST,
            selection=selection,
            back_url=back_url,
        )

    def _update(
        self,
        request: HttpRequest,
        settings: Iterable[ToolSetting],
        values: Any,
        history: Any,
        message: Any,
    ) -> None:
        rows = list(settings)
        if "enabled" not in values:
            declared = tool_lists.declared_tools()
            if skills := [row for row in rows if _is_skill(tool_lists.entry_of(row, declared))]:
                warning = _("A skill can only be switched on or off, so %s stayed the same.")
                self.message_user(request, warning % _named(skills), messages.WARNING)
                rows = [row for row in rows if row not in skills]
        if not rows:
            return
        ToolSetting.objects.filter(pk__in=[row.pk for row in rows]).update(**values)
        self.log_changes(request, rows, history)
        for key in {row.registry for row in rows}:  # Once, however many tools changed.
            tools_changed(key, router.db_for_write(ToolSetting))
        self.message_user(request, message % _named(rows))


def _is_skill(entry: Entry | None) -> bool:
    return entry is not None and isinstance(entry.tool, Skill)


def _can_be_tried(entry: Entry) -> bool:
    return not (entry.tool.is_relay or _is_skill(entry))


def _would_switch_on(setting: ToolSetting, declared: tool_lists.Declared) -> bool:
    entry = tool_lists.entry_of(setting, declared)
    return entry is not None and entry.tool.enabled and not entry.enabled


def _named(rows: list[ToolSetting]) -> str:
    names: list[Any] = [str(row) for row in rows[:MAX_NAMED]]
    if (others := len(rows) - MAX_NAMED) > 0:
        names.append(ngettext("%d other", "%d others", others) % others)
    return str(get_text_list(names, _("and")))


class ToolSettingForm(EditForm):
    """Shows the code's value beside each override."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        entry = getattr(self.instance, "entry", None)
        if entry is None or "enabled" not in self.fields:
            return
        code = in_code(entry.tool)
        for name in self.fields.keys() & {"enabled", "pinned", *HINTS}:
            inherit = gettext("Inherit (in the code: %(value)s)") % {"value": _worded(code[name])}
            choices = [("unknown", inherit), ("true", gettext("Yes")), ("false", gettext("No"))]
            self.fields[name].widget.choices = choices
        if "guidance" in self.fields:
            self.fields["guidance"].widget.attrs["rows"] = 3
        for name in self.fields.keys() & {"title", "throttle"}:
            self.fields[name].widget.attrs["placeholder"] = code[name]
        for name in self.fields.keys() & {"confirm", "approval"}:
            if code[name]:
                self.fields[name].help_text = gettext(
                    "The code already requires this, and staff cannot lift it."
                )


def in_code(tool: Tool) -> dict[str, Any]:
    """What the code says for each override."""
    return {
        **{name: tool.annotations.get(key) for name, key in HINTS.items()},
        "enabled": bool(tool.enabled),
        "pinned": bool(tool.pinned),
        "confirm": bool(tool.confirm),
        "approval": bool(tool.approval),
        "throttle": tool.throttle,
        "title": tool.title,
        "guidance": "",
    }


def overrides_of(setting: ToolSetting) -> list[tuple[str, str]]:
    """The label and value of each that staff have set."""
    values = {name: getattr(setting, name) for name in INHERITED}
    return [
        (tool_lists.label_of(name), _worded(value))
        for name, value in values.items()
        if value != INHERITED[name]
    ]


def in_effect(name: str) -> Any:
    """For those who may only view: a field with the value that applies, and its source."""

    @admin.display(description=tool_lists.label_of(name))
    def value_in_effect(setting: Any) -> str:
        if (value := getattr(setting, name)) != INHERITED[name]:
            return gettext("%(value)s (set by staff)") % {"value": _worded(value)}
        value = in_code(setting.entry.tool)[name] if setting.entry else None
        if value is None or value == "":
            return _worded(value)
        return gettext("%(value)s (in the code)") % {"value": _worded(value)}

    value_in_effect.__name__ = f"{name}_in_effect"
    return value_in_effect


def _worded(value: Any) -> str:
    if isinstance(value, bool):
        return gettext("Yes") if value else gettext("No")
    return gettext("Not stated") if value is None else str(value or gettext("Not set"))


def attempted_writes(setting: ToolSetting) -> dict[str, Any]:
    """What a read-only tool wrote in its latest calls. This text is ours, and names only models."""
    calls = ToolCall.objects.filter(registry=setting.registry, tool=setting.name)
    details = calls.order_by("-started_at").values_list("detail", flat=True)[:RECENT_CALLS]
    ours = (each for each in details if each.startswith(NOTHING_KEPT) and each.endswith(ADVICE))
    writes = {each.removeprefix(NOTHING_KEPT).removesuffix(ADVICE).strip() for each in ours}
    return {"writes": sorted(writes), "writes_advice": ADVICE}


def describe(entry: Entry) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "location": entry.tool.handler.location,
        "rules": entry.tool.access.describe(),
        "anonymous": get_settings().ALLOW_ANONYMOUS,
    }
    if isinstance(skill := entry.tool, Skill):
        text = skill.contents[MAIN].decode()
        return facts | {"skill": {"text": text, "files": list(skill.contents)}}
    latest = entry.definition(LATEST)
    told = [(name, entry.definition(revision)) for name, revision in reversed(REVISIONS.items())]
    return facts | {
        "tokens": estimate_tokens(latest) if latest else 0,
        "advice": list(advise(latest)) if latest else [],
        # Revisions that are told the same thing are shown once.
        "definitions": [
            (", ".join(name for name, _same in group), definition and pretty(definition))
            for definition, group in groupby(told, key=lambda pair: pair[1])
        ],
    }


IN_EFFECT = {name: in_effect(name) for name in INHERITED}


class ToolSettingAdmin(ToolActions):
    form = ToolSettingForm
    list_display = ["switch", "tool", "hints", "calls", "error_rate", "last_used"]
    list_display_links = None  # The tool column has its own.
    list_filter = [tool_lists.StateFilter, tool_lists.HintFilter, tool_lists.AppFilter]
    search_fields = ["name"]
    fieldsets = [
        (_("What is enforced"), {"fields": ["enabled", "confirm", "approval", "throttle"]}),
        (
            _("What clients are told"),
            {
                "fields": ["title", "guidance", "pinned", *HINTS, "shown"],
                "description": _("A hint informs clients. It never loosens what is enforced."),
            },
        ),
    ]

    class Media:
        js = [forms.Script("mcp_tools/admin.js", defer=True)]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        # Deleting the row of a live tool would be a reset, which takes the change permission.
        removed = obj is not None and str(obj) not in tool_lists.declared_tools()
        return removed and super().has_delete_permission(request, obj)

    def has_try_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request) and request.user.has_perm("mcp_tools.try_tool")

    def get_urls(self) -> list[URLPattern]:
        console = self.route("<int:pk>/try/", self.try_view, "try")
        # The tool has a transaction of its own, and its audit row must survive a rollback.
        for alias in connections:
            console.callback = non_atomic_requests(alias)(console.callback)
        return [
            self.route("<int:pk>/switch/", self.switch_view, "switch"),
            self.route("<int:pk>/reset/", self.reset_view, "reset"),
            console,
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
        return (tool_lists.search(queryset, search_term) if search_term else queryset), False

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        absent: Any = CALL_RULES if obj and obj.entry and obj.entry.tool.is_relay else ()
        shown: Any = {}
        if not self.has_change_permission(request, obj):
            shown, absent = IN_EFFECT, [*absent, "shown"]
        declared: Any = super().get_fieldsets(request, obj)
        if obj and _is_skill(obj.entry):
            declared = [(None, {"fields": ["enabled", "shown"]})]
        fieldsets = []
        for title, options in declared:
            fields = [shown.get(name, name) for name in options["fields"] if name not in absent]
            fieldsets.append((title, {**options, "fields": fields}))
        return fieldsets

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        return [*super().get_readonly_fields(request, obj), *IN_EFFECT.values()]

    @queued
    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        if self.has_view_permission(request):
            tool_lists.add_missing_rows()
        return super().changelist_view(request, {"title": _("Tools"), **(extra_context or {})})

    def render_change_form(
        self, request: HttpRequest, context: Any, *args: Any, **kwargs: Any
    ) -> Any:
        setting = context["original"]
        if setting.entry:
            context.update(describe(setting.entry))
            if setting.entry.read_only:
                context.update(attempted_writes(setting))
            if self.has_try_permission(request) and _can_be_tried(setting.entry):
                context["try_url"] = self.url("toolsetting_try", setting.pk)
        if overrides_of(setting) and self.has_change_permission(request, setting):
            context["reset_url"] = self.url("toolsetting_reset", setting.pk)
        if not _is_skill(setting.entry):
            calls = {"registry": setting.registry, "tool": setting.name}
            context["calls_url"] = self.calls_url(request, **calls)
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        obj.save(update_fields=form.changed_data)

    @method_decorator(require_POST)
    @queued
    def switch_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        if not self.has_change_permission(request, self._get_or_404(request, pk)):
            raise PermissionDenied
        # The button names the state it wants, so a stale page cannot flip a tool back on.
        action = self.enable if request.POST.get("switch") == "on" else self.disable
        action(request, self.get_queryset(request).filter(pk=pk))
        page, query = self.url("toolsetting_changelist"), request.GET.urlencode()
        return HttpResponseRedirect(f"{page}?{query}" if query else page)

    @queued
    def reset_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        if not self.has_change_permission(request, self._get_or_404(request, pk)):
            raise PermissionDenied
        page = self.url("toolsetting_change", pk)
        question = self.ask_then_reset(request, self.get_queryset(request).filter(pk=pk), page)
        return question or HttpResponseRedirect(page)

    @method_decorator(sensitive_post_parameters())
    def try_view(self, request: HttpRequest, pk: int) -> Any:
        # Not at start-up, as it imports the whole server.
        from mcp_tools.admin.console import CONTENT_TYPE, Console, stream

        if not self.has_try_permission(request):
            raise PermissionDenied
        setting = self._get_or_404(request, pk)
        entry = setting.entry
        if entry is None or not _can_be_tried(entry) or not entry.is_offered_on(LATEST):
            raise Http404
        registry, _tool = tool_lists.declared_tools()[str(setting)]
        posted = request.POST if request.method == "POST" else None
        open_console = partial(Console, self.admin_site, registry, setting.entry, posted)
        if posted is not None and request.headers.get("Accept") == CONTENT_TYPE:
            return stream(request, open_console)
        return self.render(
            request,
            "toolsetting/try.html",
            (_("Tools"), self.url("toolsetting_changelist")),
            (setting, self.url("toolsetting_change", pk)),
            title=_("Try %(tool)s") % {"tool": setting},
            **open_console(request).context(),
        )

    @admin.display(description=_("enabled"))
    def switch(self, row: Any) -> str:
        if row.entry is None:
            return self.get_empty_value_display()
        on = row.entry.enabled
        # The fragment outlasts the redirect, and brings the reader back to this switch.
        return format_html(
            '<button id="mcp-switch-{pk}" class="mcp-switch" role="switch" aria-checked="{on}" '
            'aria-label="{name}" name="switch" value="{wanted}" '
            'formaction="{url}?{query}#mcp-switch-{pk}" formnovalidate{disabled}></button>',
            pk=row.pk,
            name=row,
            on="true" if on else "false",
            wanted="off" if on else "on",
            url=self.url("toolsetting_switch", row.pk),
            query=row.list_query,
            disabled="" if row.can_change else " disabled",
        )

    @admin.display(description=_("tool"), ordering="name")
    def tool(self, row: Any) -> str:
        if row.entry is None:
            summary = badge(tool_lists.REMOVED, "mcp-error")
        else:
            description = tool_lists.description_of(row.entry)
            summary = Truncator(description.partition("\n")[0]).chars(60)
        filters = urlencode({"_changelist_filters": row.list_query}) if row.list_query else ""
        return format_html(
            '<div class="mcp-tool"><a href="{}?{}">{}</a><div class="mcp-summary">{}</div></div>',
            self.url("toolsetting_change", row.pk),
            filters,
            tool_name(str(row)),
            summary,
        )

    @admin.display(description=_("hints"))
    def hints(self, row: Any) -> str:
        badges = tool_lists.badges(row.entry) if row.entry else ()
        return format_html_join(" ", "{}", ([each] for each in badges))

    @admin.display(description=_("calls, 7 days"))
    def calls(self, row: Any) -> int | None:
        return None if _is_skill(row.entry) else int(row.usage.calls)

    @admin.display(description=_("errors"))
    def error_rate(self, row: Any) -> str | None:
        return f"{floatformat(row.usage.error_percent, 0)}%" if row.usage.calls else None

    @admin.display(description=_("last used"))
    def last_used(self, row: Any) -> str | None:
        return shown_time(row.usage.last_used) if row.usage.last_used else None

    def _get_or_404(self, request: HttpRequest, pk: int) -> Any:
        if (setting := self.get_object(request, str(pk))) is None:
            raise Http404
        return setting
