from django.contrib import admin
from django.contrib.auth import get_user_model
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from mcp_tools.admin.base import ReadOnlyAdmin, code_block, pretty
from mcp_tools.models import Session


class SessionAdmin(ReadOnlyAdmin):
    list_display = ["client", "who", "revision", "registry", "last_seen_at", "created_at"]
    list_filter = ["revision", "last_seen_at"]
    list_select_related = ["user"]
    ordering = ["-last_seen_at"]
    actions = ["end"]
    fields = readonly_fields = (
        *("who", "client", "revision", "registry", "shown_capabilities"),
        *("created_at", "last_seen_at", "expires_at"),
    )

    def get_queryset(self, request: HttpRequest) -> QuerySet[Session]:
        return super().get_queryset(request).filter(expires_at__gt=timezone.now())

    def get_search_fields(self, request: HttpRequest) -> list[str]:
        return ["client_name", f"user__{get_user_model().USERNAME_FIELD}"]

    @admin.display(description=_("client"), ordering="client_name")
    def client(self, session: Session) -> str:
        return f"{session.client_name or _('Unnamed client')} {session.client_version}"

    @admin.display(description=_("user"), ordering="user")
    def who(self, session: Session) -> str:
        return str(session.user.get_username() if session.user else _("Anonymous"))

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
