from django.conf import settings
from django.db import models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from mcp_tools.declarations.registry import DEFAULT_KEY, MAX_KEY_LENGTH
from mcp_tools.declarations.tools import MAX_NAME_LENGTH
from mcp_tools.models.sqlite import QueuedModel
from mcp_tools.models.tokens import AccessToken
from mcp_tools.models.tool_settings import qualified


class Outcome(models.TextChoices):
    OK = "ok", _("OK")
    ERROR = "error", _("Error")
    INVALID = "invalid", _("Invalid")
    DENIED = "denied", _("Denied")
    ASKED = "asked", _("Asked")
    CANCELLED = "cancelled", _("Cancelled")


class ToolCall(QueuedModel):
    """One attempt to call a tool. Names are copied in, so the row outlives its user and token."""

    started_at = models.DateTimeField(_("when"), default=timezone.now, db_index=True)
    registry = models.CharField(_("server"), max_length=MAX_KEY_LENGTH, default=DEFAULT_KEY)
    tool = models.CharField(_("tool"), max_length=MAX_NAME_LENGTH)
    # No constraints: a tool may delete its own caller in the transaction that writes this row.
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.SET_NULL, null=True, db_constraint=False, related_name="+"
    )
    token = models.ForeignKey(
        AccessToken, models.SET_NULL, null=True, db_constraint=False, related_name="+"
    )
    username = models.CharField(_("user"), max_length=255, blank=True)
    token_name = models.CharField(_("token"), max_length=255, blank=True)
    client = models.CharField(_("client"), max_length=200, blank=True)
    revision = models.CharField(_("revision"), max_length=10)
    arguments = models.JSONField(_("arguments"), default=dict)
    outcome = models.CharField(_("outcome"), max_length=10, choices=Outcome)
    detail = models.TextField(_("detail"), blank=True)
    reference = models.CharField(_("error reference"), max_length=12, blank=True)
    duration_ms = models.FloatField(_("duration (ms)"), default=0)
    result_size = models.PositiveBigIntegerField(_("result size (bytes)"), default=0)

    class Meta:
        verbose_name = _("call")
        verbose_name_plural = _("calls")
        default_permissions = ("view",)
        indexes = [models.Index(fields=["tool", "started_at"], name="mcp_tools_call_by_tool")]

    def __str__(self) -> str:
        return f"{qualified(self.registry, self.tool)} #{self.pk}"


class Overview(ToolCall):
    """Gives the admin's overview page its place in the menu."""

    class Meta:
        proxy = True
        verbose_name = verbose_name_plural = _("overview")
        default_permissions = ()
