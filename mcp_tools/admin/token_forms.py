from datetime import datetime, timedelta
from typing import Any

from django import forms
from django.core import signing
from django.utils import timezone
from django.utils.functional import cached_property
from django.utils.translation import gettext_lazy as _

from mcp_tools.admin.base import CHANGED_MEANWHILE
from mcp_tools.admin.tool_lists import declared_tools
from mcp_tools.connected_apps.forms import FormKeyField
from mcp_tools.models.tokens import MAX_DAYS

EDITABLE = ["name", "expires_at", "read_only", "tools"]
SALT = "mcp_tools.token_form"


class TokenForm(forms.ModelForm):  # type: ignore[type-arg]
    tools = forms.MultipleChoiceField(
        label=_("Only these tools"),
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text=_("Choose none to allow everything that the user may use."),
    )
    form_key = FormKeyField()
    # The values that the page opened with, so that only this person's edits are saved.
    shown = forms.CharField(required=False, widget=forms.HiddenInput)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["expires_at"] = self.instance.expiry
        self._stored = {name: self.initial.get(name) for name in EDITABLE}
        self._shown = {**self._stored, **_unseal(self.data.get("shown"))}
        self.initial.update(self._shown, shown=_seal(self._shown))
        if isinstance(field := self.fields.get("tools"), forms.MultipleChoiceField):
            # A tool that left the code stays on offer: dropping the last would lift the limit.
            names = {*declared_tools(), *self.instance.tools, *(self._shown["tools"] or ())}
            field.choices = [(name, name) for name in sorted(names)]

    @cached_property
    def changed_data(self) -> list[str]:
        """Without the hidden fields, which the admin's history would list."""
        return [name for name in super().changed_data if name not in ("form_key", "shown")]

    def clean_expires_at(self) -> datetime | None:
        moment: datetime | None = self.cleaned_data["expires_at"]
        if moment and "expires_at" in self.changed_data:
            if moment <= timezone.now():
                raise forms.ValidationError(_("That time has passed. Choose a later one."))
            if moment > timezone.now() + timedelta(MAX_DAYS):
                raise forms.ValidationError(
                    _("That is over 100 years away. For no expiry, leave it empty.")
                )
        return moment

    def clean(self) -> None:
        super().clean()
        if "expires_at" not in self.changed_data:  # It may be in the hour that clocks repeat.
            self.errors.pop("expires_at", None)
        for name in self._stored.keys() & self.changed_data:
            stored = self._stored[name]
            if stored not in (self._shown[name], self.cleaned_data.get(name, stored)):
                self.add_error(name, CHANGED_MEANWHILE)
                self._shown[name] = stored
                self.data = self.data.copy()  # type: ignore[attr-defined]
                self.data["shown"] = _seal(self._shown)


def _seal(values: dict[str, Any]) -> str:
    expiry = values.get("expires_at")
    return signing.dumps({**values, "expires_at": expiry and expiry.isoformat()}, salt=SALT)


def _unseal(text: str | None) -> dict[str, Any]:
    """Nothing for a post that did not come from the page. It is compared with what is stored."""
    try:
        values: dict[str, Any] = signing.loads(text or "", salt=SALT)
    except signing.BadSignature:
        return {}
    expiry = values["expires_at"]
    return {**values, "expires_at": expiry and datetime.fromisoformat(expiry)}
