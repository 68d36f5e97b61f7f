"""The clients that are connected with a session, and ending those."""

from typing import Any

from django.apps import apps
from django.contrib import admin
from django.contrib.auth import get_user_model
from django.db.models import CharField, OuterRef, QuerySet, Subquery, Value
from django.db.models.functions import Cast, Coalesce, Concat
from django.http import HttpRequest
from django.utils import timezone
from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from mcp_tools.admin.base import CredentialAdmin, code_block, pretty, time_column
from mcp_tools.declarations.registry import DEFAULT_KEY
from mcp_tools.models import AccessToken, Session
from mcp_tools.models.tokens import CLIENT_KEY, TOKEN_KEY


class SessionAdmin(CredentialAdmin):
    list_display = ["client", "who", "token", "protocol", "last_seen", "opened"]
    list_filter = ["revision", "last_seen_at"]
    list_select_related = ["user"]
    ordering = ["-last_seen_at"]
    actions = ["end"]
    last_use_column = "last_seen"
    fields = readonly_fields = (
        "who",
        "token",
        "client",
        "revision",
        "registry",
        "shown_capabilities",
        "opened",
        "last_seen",
        "expires",
    )

    opened = time_column("created_at", _("opened"))
    last_seen = time_column("last_seen_at", _("last seen"))
    expires = time_column("expires_at", _("expires"))

    def calls_filter(self, row: Session) -> dict[str, Any]:
        """The log names no session, so these are its client's calls since it was opened."""
        filters = {
            "registry": row.registry,
            "client": row.client_name,
            "revision": row.revision,
            "started_at__gte": row.created_at,
        }
        if row.credential.startswith(TOKEN_KEY):
            return {**filters, "token": row.credential.removeprefix(TOKEN_KEY)}
        return (
            {**filters, "user": row.user_id} if row.user_id else {**filters, "user__isnull": True}
        )

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_queryset(self, request: HttpRequest) -> QuerySet[Session]:
        live = super().get_queryset(request).filter(expires_at__gt=timezone.now())
        sessions: QuerySet[Session] = live.annotate(credential_name=_credential_name())
        return sessions

    def get_search_fields(self, request: HttpRequest) -> list[str]:
        username = f"user__{get_user_model().USERNAME_FIELD}"
        return [
            "client_name",
            "client_version",
            username,
            "credential_name",
            "registry",
            "revision",
        ]

    @admin.display(description=_("client"), ordering="client_name")
    def client(self, session: Session) -> str:
        return f"{session.client_name or _('Unnamed client')} {session.client_version}"

    @admin.display(description=_("user"), ordering="user")
    def who(self, session: Session) -> str:
        return str(session.user.get_username() if session.user else _("Anonymous"))

    @admin.display(description=_("token"))
    def token(self, session: Any) -> str:
        name = session.credential_name or session.credential
        if session.credential.startswith(TOKEN_KEY):
            page = self.url("accesstoken_change", session.credential.removeprefix(TOKEN_KEY))
            return format_html('<a href="{}">{}</a>', page, name) if page else str(name)
        return str(name or self.get_empty_value_display())

    @admin.display(description=_("revision"), ordering="revision")
    def protocol(self, session: Session) -> str:
        """With the server, if the site has more than the default one."""
        server = "" if session.registry == DEFAULT_KEY else session.registry
        return format_html('<span class="nowrap">{}</span> {}', session.revision, server)

    @admin.display(description=_("capabilities"))
    def shown_capabilities(self, session: Session) -> str:
        return code_block(pretty(session.capabilities))

    @admin.action(description=_("End selected sessions"), permissions=["delete"])
    def end(self, request: HttpRequest, sessions: QuerySet[Session]) -> None:
        self.log_deletions(request, sessions)
        count = sessions.delete()[1].get(Session._meta.label, 0)
        message = ngettext(
            "Ended %d session. Its client can open another, unless you withdraw it under "
            "Connected apps.",
            "Ended %d sessions. Their clients can open others, unless you withdraw them under "
            "Connected apps.",
            count,
        )
        self.message_user(request, message % count)


def _credential_name() -> Coalesce | Subquery:
    """The name of the token or the OAuth client whose key a session holds."""
    token = _held(AccessToken.objects.all(), TOKEN_KEY, "pk", "name")
    if not apps.is_installed("oauth2_provider"):
        return token
    from oauth2_provider.models import get_access_token_model

    granted = get_access_token_model().objects.all()
    return Coalesce(token, _held(granted, CLIENT_KEY, "application", "application__name"))


def _held(rows: QuerySet[Any], prefix: str, id_field: str, name_field: str) -> Subquery:
    own = rows.alias(key=Concat(Value(prefix), Cast(id_field, CharField())))
    own = own.filter(user=OuterRef("user"), key=OuterRef("credential"))
    return Subquery(own.order_by().values(name_field)[:1])
