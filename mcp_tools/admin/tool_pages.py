"""One tool's page: the form for its overrides, and what the model is told."""

from itertools import groupby
from typing import Any

from django import forms
from django.utils.translation import gettext as _

from mcp_tools.admin.base import pretty
from mcp_tools.calls.catalog import Entry
from mcp_tools.conf import get_settings
from mcp_tools.declarations.advice import advise, estimate_tokens
from mcp_tools.models.tool_settings import HINTS
from mcp_tools.protocol.revisions import LATEST, REVISIONS


class ToolSettingForm(forms.ModelForm):  # type: ignore[type-arg]
    """Shows the code's value beside each override."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        entry = getattr(self.instance, "entry", None)
        if entry is None or not self.fields:
            return
        tool, words = entry.tool, {True: _("Yes"), False: _("No")}
        in_code = {name: tool.annotations.get(key) for name, key in HINTS.items()}
        for name, value in {"enabled": tool.enabled, **in_code}.items():
            said = words[bool(value)] if value is not None else _("Not stated")
            inherit = _("Inherit (in the code: %(value)s)") % {"value": said}
            choices = [("unknown", inherit), ("true", words[True]), ("false", words[False])]
            self.fields[name].widget.choices = choices
        self.fields["guidance"].widget.attrs["rows"] = 3
        for name in ("title", "throttle"):
            self.fields[name].widget.attrs["placeholder"] = getattr(tool, name)
        if tool.confirm:
            self.fields["confirm"].help_text = _("The code already requires this.")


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
