"""One tool's page: the form for its overrides, and what the model is told."""

from itertools import groupby
from typing import Any

from django.contrib import admin
from django.utils.translation import gettext as _

from mcp_tools.admin.base import EditForm, pretty
from mcp_tools.admin.tool_lists import label_of
from mcp_tools.calls.catalog import Entry
from mcp_tools.changes.read_only import ADVICE, NOTHING_KEPT
from mcp_tools.conf import get_settings
from mcp_tools.declarations.tools import Tool, advise, estimate_tokens
from mcp_tools.models import ToolCall, ToolSetting
from mcp_tools.models.tool_settings import HINTS, INHERITED
from mcp_tools.protocol.revisions import LATEST, REVISIONS

RECENT_CALLS = 200


class ToolSettingForm(EditForm):
    """Shows the code's value beside each override."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        entry = getattr(self.instance, "entry", None)
        if entry is None or "enabled" not in self.fields:
            return
        code = in_code(entry.tool)
        for name in ("enabled", "pinned", *HINTS):
            inherit = _("Inherit (in the code: %(value)s)") % {"value": _worded(code[name])}
            choices = [("unknown", inherit), ("true", _("Yes")), ("false", _("No"))]
            self.fields[name].widget.choices = choices
        self.fields["guidance"].widget.attrs["rows"] = 3
        for name in self.fields.keys() & {"title", "throttle"}:
            self.fields[name].widget.attrs["placeholder"] = code[name]
        for name in self.fields.keys() & {"confirm", "approval"}:
            if code[name]:
                self.fields[name].help_text = _(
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
        (label_of(name), _worded(value))
        for name, value in values.items()
        if value != INHERITED[name]
    ]


def in_effect(name: str) -> Any:
    """For those who may only view: a field with the value that applies, and its source."""

    @admin.display(description=label_of(name))
    def value_in_effect(setting: Any) -> str:
        if (value := getattr(setting, name)) != INHERITED[name]:
            return _("%(value)s (set by staff)") % {"value": _worded(value)}
        value = in_code(setting.entry.tool)[name] if setting.entry else None
        if value is None or value == "":
            return _worded(value)
        return _("%(value)s (in the code)") % {"value": _worded(value)}

    value_in_effect.__name__ = f"{name}_in_effect"
    return value_in_effect


def _worded(value: Any) -> str:
    if isinstance(value, bool):
        return _("Yes") if value else _("No")
    return _("Not stated") if value is None else str(value or _("Not set"))


def attempted_writes(setting: ToolSetting) -> dict[str, Any]:
    """What a read-only tool wrote in its latest calls. This text is ours, and names only models."""
    calls = ToolCall.objects.filter(registry=setting.registry, tool=setting.name)
    details = calls.order_by("-started_at").values_list("detail", flat=True)[:RECENT_CALLS]
    ours = (each for each in details if each.startswith(NOTHING_KEPT) and each.endswith(ADVICE))
    writes = {each.removeprefix(NOTHING_KEPT).removesuffix(ADVICE).strip() for each in ours}
    return {"writes": sorted(writes), "writes_advice": ADVICE}


def describe(entry: Entry) -> dict[str, Any]:
    latest = entry.definition(LATEST)
    told = [(name, entry.definition(revision)) for name, revision in reversed(REVISIONS.items())]
    return {
        "location": entry.tool.handler.location,
        "rules": entry.tool.access.describe(),
        "anonymous": get_settings().ALLOW_ANONYMOUS,
        "tokens": estimate_tokens(latest) if latest else 0,
        "advice": list(advise(latest)) if latest else [],
        # Revisions that are told the same thing are shown once.
        "definitions": [
            (", ".join(name for name, _same in group), definition and pretty(definition))
            for definition, group in groupby(told, key=lambda pair: pair[1])
        ],
    }
