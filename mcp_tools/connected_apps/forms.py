from datetime import timedelta
from typing import Any

from django import forms
from django.db.models import QuerySet
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from mcp_tools.models import AccessToken
from mcp_tools.models.base import primary
from mcp_tools.oauth import names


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
    # The user's newest token when the form was shown, which tells a reload from a new request.
    newest = forms.IntegerField(required=False, widget=forms.HiddenInput)

    @classmethod
    def blank(cls, user: Any) -> "TokenForm":
        keys = primary(AccessToken).filter(user=user).order_by("pk").values_list("pk", flat=True)
        return cls(initial={"newest": keys.last() or 0})

    def clean_name(self) -> str:
        if name := names.visible(self.cleaned_data["name"]):
            return name
        raise forms.ValidationError(_("Give it a name that can be seen."))

    def already_issued(self, user: Any) -> AccessToken | None:
        """The token that this same form gave when it was sent before."""
        name, newest = self.cleaned_data["name"], self.cleaned_data["newest"]
        if newest is None:
            return None
        tokens: QuerySet[AccessToken] = primary(AccessToken)
        return tokens.filter(user=user, name=name, pk__gt=newest).first()

    def issue(self, user: Any) -> tuple[AccessToken, str]:
        days = self.cleaned_data["days"]
        return AccessToken.objects.issue(
            user,
            self.cleaned_data["name"],
            read_only=self.cleaned_data["access"] == "read",
            expires_at=timezone.now() + timedelta(days) if days else None,
        )
