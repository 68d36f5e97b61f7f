"""The app's own tokens: listing them, issuing one from a form, and warning if it is of no use."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django import forms
from django.contrib.auth import get_user_model
from django.db.models import Q, QuerySet
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from mcp_tools.calls import catalog
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.connected_apps import App
from mcp_tools.database import writing
from mcp_tools.database.rows import digest, primary
from mcp_tools.database.search import contains, search_terms
from mcp_tools.http.routes import endpoint_path, registries
from mcp_tools.models import AccessToken, SpentState
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.revisions import LATEST
from mcp_tools.site.requests import make_request
from mcp_tools.text import readable_name


@dataclass(frozen=True, kw_only=True)
class Token(App):
    token: AccessToken

    @property
    def kind(self) -> str:
        return gettext("Token")

    @property
    def identifier(self) -> str:
        return f"{self.token.preview}…"

    @property
    def access(self) -> str:
        if not self.token.tools:
            return super().access
        limits = {"access": super().access, "tools": ", ".join(self.token.tools)}
        return gettext("%(access)s, and only with %(tools)s") % limits

    def withdraw(self) -> None:
        self.token.revoke()


def rows(search: str) -> list[QuerySet[Any]]:
    live = primary(AccessToken).filter(revoked_at=None).exclude(expires_at__lte=timezone.now())
    username = f"user__{get_user_model().USERNAME_FIELD}"
    for term in search_terms(search):
        preview = Q(preview=term[:10])
        live = live.filter(contains("name", term) | contains(username, term) | preview)
    return [live]


def apps_of(users: list[Any], search: str) -> Iterator[App]:
    (live,) = rows(search)
    for token in live.filter(user__in=users).select_related("user"):
        yield Token(
            key=token.credential_key,
            user=token.user,
            name=readable_name(token.name) or gettext("An unnamed token"),
            can_write=not token.read_only,
            since=token.created_at,
            last_used=token.last_used_at,
            token=token,
        )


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
        if name := readable_name(self.cleaned_data["name"]):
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


def allows_a_tool(token: AccessToken, snapshot: catalog.Catalog) -> bool:
    """For a list of tokens. It asks no permission, which may run the site's code as that user."""
    return any(
        entry.enabled and not gate.token_refusal(entry.label, entry.read_only)
        for gate, entry in _entries(token, snapshot)
    )


def warning_for(token: AccessToken) -> str:
    """For whoever issues or edits it, or "" if it can call what it is meant to."""
    if not token.user.is_active:
        return gettext("This token can call no tool, because its user is inactive.")
    if token.tools:
        return _warning_for_chosen_tools(token)
    if any(not gate.refusal(entry) for gate, entry in _entries(token, catalog.current())):
        return ""
    return gettext(
        "This token can call no tool. Each is switched off, or needs more than the token or its "
        "user may do."
    )


def _warning_for_chosen_tools(token: AccessToken) -> str:
    known = {entry.label: gate.refusal(entry) for gate, entry in _entries(token, catalog.current())}
    chosen = {label: known.get(label, "There is no such tool.") for label in token.tools}
    reasons = [f"{label}: {reason}" for label, reason in chosen.items() if reason]
    if not reasons:
        return ""
    if len(reasons) == len(chosen):
        return " ".join([gettext("This token can call no tool."), *reasons])
    return " ".join([gettext("This token cannot call some of its tools."), *reasons])


def _entries(token: AccessToken, snapshot: catalog.Catalog) -> Iterator[tuple[Gate, catalog.Entry]]:
    for registry in registries().values():
        request = make_request(token.user, token, endpoint_path(registry))
        gate = Gate(Caller(registry, snapshot, request, LATEST, Client()))
        for entry in snapshot.entries(registry):
            yield gate, entry
