"""The audit log: each call, its rounds and the objects that it changed."""

from dataclasses import dataclass
from datetime import datetime

from django.conf import settings
from django.db import models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from mcp_tools.declarations.registry import DEFAULT_KEY, MAX_KEY_LENGTH
from mcp_tools.declarations.tools import MAX_NAME_LENGTH
from mcp_tools.models.base import BaseModel, TenantModel
from mcp_tools.models.tokens import AccessToken
from mcp_tools.models.tool_settings import qualified


class Outcome(models.TextChoices):
    OK = "ok", _("OK")
    ERROR = "error", _("Error")
    INVALID = "invalid", _("Invalid")
    DENIED = "denied", _("Denied")
    ASKED = "asked", _("Asked")
    WAITING = "waiting", _("Waiting")
    CANCELLED = "cancelled", _("Cancelled")
    REHEARSED = "rehearsed", _("Rehearsed")


OPEN = frozenset({Outcome.ASKED, Outcome.WAITING})  # The call has not ended yet.


@dataclass(frozen=True)
class Round:
    number: int
    started_at: datetime
    outcome: Outcome
    detail: str
    reference: str
    duration_ms: float


class ToolCall(TenantModel):
    """One call of a tool. Names are copied in, so the row outlives its user and token."""

    # With no index, which every call would pay for. CallHistory has one for those that need it.
    call_id = models.CharField(_("call ID"), max_length=32, blank=True, db_default="", default="")
    started_at = models.DateTimeField(_("when"), default=timezone.now, db_index=True)
    registry = models.CharField(_("server"), max_length=MAX_KEY_LENGTH, default=DEFAULT_KEY)
    tool = models.CharField(_("tool"), max_length=MAX_NAME_LENGTH)
    # For a batch, the names of the tools in it, joined by spaces.
    tools = models.TextField(_("tools"), blank=True, db_default="", default="")
    # No constraints: a tool may delete its own caller in the transaction that writes this row.
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.SET_NULL, null=True, db_constraint=False, related_name="+"
    )
    token = models.ForeignKey(
        AccessToken, models.SET_NULL, null=True, db_constraint=False, related_name="+"
    )
    username = models.CharField(_("user"), max_length=255, blank=True)
    token_name = models.CharField(_("token"), max_length=255, blank=True)
    approver = models.CharField(
        _("approver"), max_length=255, blank=True, db_default="", default=""
    )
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
        permissions = [
            ("view_call_details", "Can view the arguments and errors of other users' calls"),
            ("undo_call", "Can undo a call"),
        ]
        indexes = [models.Index(fields=["tool", "started_at"], name="mcp_tools_call_by_tool")]

    def __str__(self) -> str:
        return f"{qualified(self.registry, self.tool)} #{self.pk}"

    @property
    def rounds(self) -> list[Round]:
        """Oldest first. A call that neither asked nor waited has none."""
        return [
            Round(
                each["number"],
                datetime.fromisoformat(each["started_at"]),
                Outcome(each["outcome"]),
                each["detail"],
                each["reference"],
                each["duration_ms"],
            )
            for each in (self.history.rounds if hasattr(self, "history") else ())
        ]


class CallHistory(BaseModel):
    """The rounds of a call that asked or waited, and the way back to its row for the next."""

    call = models.OneToOneField(ToolCall, models.CASCADE, primary_key=True, related_name="history")
    key = models.CharField(max_length=32, unique=True)  # The call's id.
    rounds = models.JSONField(default=list)
    answer_by = models.DateTimeField(null=True, db_index=True)  # Set while a question is open.

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.key

    @property
    def has_lapsed(self) -> bool:
        return self.answer_by is not None and self.answer_by <= timezone.now()


class Overview(ToolCall):
    """Gives the admin's overview page its place in the menu."""

    class Meta:
        proxy = True
        verbose_name = verbose_name_plural = _("overview")
        default_permissions = ()


MAX_SEARCH_TEXT = 300  # What MySQL's limit on an index leaves.


class Action(models.TextChoices):
    CREATED = "created", _("Created")
    UPDATED = "updated", _("Updated")
    DELETED = "deleted", _("Deleted")
    UNLISTED = "unlisted", _("Not listed")


class Change(BaseModel):
    """One object that a call changed, or a count of rows that could not be listed.

    Its columns are masked and cut. If that lost anything, `sealed` has the exact key and fields.
    """

    call = models.ForeignKey(ToolCall, models.CASCADE, related_name="changes")
    action = models.CharField(_("action"), max_length=10, choices=Action)
    database = models.CharField(_("database"), max_length=200, blank=True)
    model = models.CharField(_("model"), max_length=255, blank=True)
    object_pk = models.CharField(_("primary key"), max_length=200, blank=True)
    name = models.CharField(_("name"), max_length=200, blank=True)
    keywords = models.TextField(_("keywords"), blank=True)
    search_text = models.CharField(max_length=MAX_SEARCH_TEXT, blank=True)
    fields = models.JSONField(_("fields"), default=list)
    count = models.PositiveBigIntegerField(_("rows"), null=True)
    is_exact = models.BooleanField(default=False, db_default=False)  # Whether nothing was lost.
    sealed = models.TextField(blank=True, default="", db_default="")

    class Meta:
        default_permissions = ()
        # With the text in it, a search by name reads the index and not the far larger table.
        indexes = [
            models.Index(
                fields=["object_pk", "model", "search_text"], name="mcp_tools_change_by_object"
            )
        ]

    def __str__(self) -> str:
        return f"{self.action} {self.model}:{self.object_pk}"


class Reversal(BaseModel):
    """That one call undid another. It stays, also when that call is undone in its turn."""

    call = models.ForeignKey(ToolCall, models.CASCADE, related_name="reversals")
    # None if the log was off, so that the call which undid it has no row.
    by = models.ForeignKey(ToolCall, models.SET_NULL, null=True, related_name="+")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"#{self.call_id} by #{self.by_id}"
