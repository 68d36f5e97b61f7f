"""OAuth clients, as connected apps. They are read from the toolkit's own rows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from django.contrib.auth import get_user_model
from django.db.models import Min, Q, QuerySet
from django.utils.translation import gettext as _
from oauth2_provider.models import get_access_token_model
from oauth2_provider.scopes import get_scopes_backend

from mcp_tools.calls.callers import client_key
from mcp_tools.conf import WRITE_SCOPE
from mcp_tools.connected_apps import App
from mcp_tools.database.search import contains, search_terms
from mcp_tools.models.tokens import withdrawn
from mcp_tools.oauth import grants
from mcp_tools.oauth.clients import MCP_SCOPES
from mcp_tools.text import readable_name


@dataclass(frozen=True, kw_only=True)
class Client(App):
    application: Any  # The toolkit also allows a token that belongs to no client.
    scopes: frozenset[str]

    @property
    def kind(self) -> str:
        return _("OAuth client")

    @property
    def identifier(self) -> str:
        return str(self.application.client_id) if self.application else ""

    @property
    def access(self) -> str:
        if self.scopes and self.scopes <= MCP_SCOPES:
            return super().access
        described = get_scopes_backend().get_all_scopes()
        parts = [str(described.get(scope, scope)) for scope in sorted(self.scopes - MCP_SCOPES)]
        if self.scopes & MCP_SCOPES:
            parts.append(_("MCP tools: %(access)s") % {"access": super().access})
        return "; ".join(parts) or _("Whatever needs no scope")

    @property
    def caveat(self) -> str:
        if self.application and self.application.skip_authorization:
            return _(
                "This site lets it connect without asking, so it can come back once withdrawn."
            )
        return ""

    def withdraw(self) -> None:
        grants.end(self.user.pk, self.application.pk if self.application else None)
        withdrawn.send(get_access_token_model(), key=self.key, user_id=self.user.pk)


def rows(search: str) -> list[QuerySet[Any]]:
    wanted = Q(user__isnull=False)
    username = f"user__{get_user_model().USERNAME_FIELD}"
    for term in search_terms(search):
        client = contains("application__name", term) | Q(application__client_id=term)
        wanted &= client | contains(username, term)
    return [grants.live_tokens().filter(wanted), grants.live_codes().filter(wanted)]


def apps_of(users: list[Any], search: str) -> Iterator[App]:
    tokens, codes = (
        each.filter(user__in=users).select_related("user", "application") for each in rows(search)
    )
    held = defaultdict(list)
    for row in (*tokens, *codes):
        held[row.user_id, row.application_id].append(row)
    began = _first_issued(tokens)
    for pair, group in held.items():
        application, since = group[0].application, min(row.created for row in group)
        uses = [row.updated for row in group if isinstance(row, tokens.model)]
        scopes = frozenset(scope for row in group for scope in row.scope.split())
        yield Client(
            key=client_key(group[0].application_id),
            user=group[0].user,
            name=(application and readable_name(application.name)) or _("An unnamed application"),
            can_write=WRITE_SCOPE in scopes,
            since=min(since, began.get(pair, since)),
            last_used=max(uses, default=None),
            application=application,
            scopes=scopes,
        )


def _first_issued(tokens: QuerySet[Any]) -> dict[tuple[Any, Any], Any]:
    """A refresh deletes the access token, but the spent refresh token stays in its family."""
    families = tokens.values("refresh_token__token_family")
    pairs = grants.refresh_tokens().filter(token_family__in=families).order_by()
    firsts = pairs.values_list("user", "application").annotate(Min("created"))
    return {(user, application): created for user, application, created in firsts}
