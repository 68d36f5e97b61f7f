import secrets
from datetime import timedelta
from typing import Any

from django import forms
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from mcp_tools.database import writing
from mcp_tools.models import AccessToken, SpentState
from mcp_tools.models.base import digest, primary
from mcp_tools.oauth import names


class AlreadyIssued(Exception):
    """The same form was sent before, by a double click or a reload."""

    def __init__(self, token: AccessToken) -> None:
        self.token = token


class FormKeyField(forms.CharField):
    """New each time that the form is shown."""

    def __init__(self) -> None:
        super().__init__(required=False, widget=forms.HiddenInput)

    def prepare_value(self, value: Any) -> str:
        return str(value or secrets.token_hex(16))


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
    form_key = FormKeyField()

    def clean_name(self) -> str:
        if name := names.visible(self.cleaned_data["name"]):
            return name
        raise forms.ValidationError(_("Give it a name that can be seen."))

    def issue(self, user: Any) -> tuple[AccessToken, str]:
        """Raises AlreadyIssued."""
        days = self.cleaned_data["days"]
        token = AccessToken(
            user=user,
            name=self.cleaned_data["name"],
            read_only=self.cleaned_data["access"] == "read",
            expires_at=timezone.now() + timedelta(days) if days else None,
        )
        return token, issue_once(token, self.cleaned_data["form_key"])


def issue_once(token: AccessToken, form_key: str) -> str:
    """Save a new token and return its secret. Raises AlreadyIssued."""
    secret = token.generate_secret()
    # With the name, so that going back and entering another one issues a new token.
    nonce = digest(f"{form_key} {token.user_id} {token.name}")[:32]
    spent = primary(SpentState).filter(nonce=nonce)
    with writing(SpentState):
        if form_key and not SpentState.claim(nonce):
            issued = spent.select_for_update().values_list("outcome", flat=True).first()
            if earlier := primary(AccessToken).filter(digest=issued or "").first():
                raise AlreadyIssued(earlier)
        token.save()
        spent.update(outcome=token.digest)
    return secret
