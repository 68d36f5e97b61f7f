from django.conf import settings
from django.db import models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from mcp_tools.declarations.registry import MAX_KEY_LENGTH
from mcp_tools.models.base import BaseModel, Expiring


class Session(Expiring):
    """What a client on a handshake revision said about itself, for any worker to read."""

    # Of the id. Where anonymous access is on, the id is all that guards a session.
    digest = models.CharField(max_length=64, unique=True, editable=False)
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL,
        models.CASCADE,
        null=True,
        related_name="mcp_sessions",
        verbose_name=_("user"),
    )
    # The key of the token or client that uses it, so that withdrawing one ends its sessions.
    credential = models.CharField(max_length=64, blank=True, db_default="", editable=False)
    registry = models.CharField(_("server"), max_length=MAX_KEY_LENGTH)
    revision = models.CharField(_("revision"), max_length=10)
    client_name = models.CharField(_("client"), max_length=200, blank=True)
    client_version = models.CharField(_("client version"), max_length=50, blank=True)
    capabilities = models.JSONField(_("capabilities"), default=dict)
    log_level = models.CharField(_("log level"), max_length=10, default="info")
    created_at = models.DateTimeField(_("opened"), default=timezone.now)
    last_seen_at = models.DateTimeField(_("last seen"), default=timezone.now, db_index=True)

    class Meta:
        verbose_name = _("session")
        verbose_name_plural = _("sessions")
        default_permissions = ("delete", "view")

    def __str__(self) -> str:
        return f"{self.client_name or _('Unnamed client')} #{self.pk}"


class Subscription(BaseModel):
    """A resource whose updates a session wants."""

    session = models.ForeignKey(Session, models.CASCADE, related_name="subscriptions")
    uri = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.uri
