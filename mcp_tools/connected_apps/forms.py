from datetime import timedelta
from typing import Any

from django import forms
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from mcp_tools.models import AccessToken


class TokenForm(forms.Form):
    name = forms.CharField(label=_("Name"), max_length=100, help_text=_("Where it will be used."))
    access = forms.ChoiceField(
        label=_("What it may do"),
        choices=[("read", _("Read only")), ("write", _("Read and write"))],
    )
    days = forms.TypedChoiceField(
        label=_("Expires"),
        choices=[
            (30, _("In 30 days")),
            (90, _("In 90 days")),
            (365, _("In a year")),
            (0, _("Never")),
        ],
        coerce=int,
        initial=90,
    )

    def issue(self, user: Any) -> tuple[AccessToken, str]:
        days = self.cleaned_data["days"]
        return AccessToken.objects.issue(
            user,
            self.cleaned_data["name"],
            read_only=self.cleaned_data["access"] == "read",
            expires_at=timezone.now() + timedelta(days) if days else None,
        )
