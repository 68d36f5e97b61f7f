"""The app's own tokens, as connected apps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from django.contrib.auth import get_user_model
from django.db.models import Q, QuerySet
from django.utils import timezone
from django.utils.translation import gettext as _

from mcp_tools.connected_apps.base import App
from mcp_tools.database.search import contains, search_terms
from mcp_tools.models import AccessToken
from mcp_tools.models.base import primary
from mcp_tools.oauth import names


@dataclass(frozen=True, kw_only=True)
class Token(App):
    token: AccessToken

    @property
    def kind(self) -> str:
        return _("Token")

    @property
    def identifier(self) -> str:
        return f"{self.token.preview}…"

    @property
    def access(self) -> str:
        if not self.token.tools:
            return super().access
        limits = {"access": super().access, "tools": ", ".join(self.token.tools)}
        return _("%(access)s, and only with %(tools)s") % limits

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
            name=names.visible(token.name) or _("An unnamed token"),
            can_write=not token.read_only,
            since=token.created_at,
            last_used=token.last_used_at,
            token=token,
        )
