"""Calls and files that outlive their request.

JSON that holds a client's text is stored escaped in a text column: jsonb refuses NUL.
"""

import json
from typing import Any

from django.conf import settings
from django.db import models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from mcp_tools.declarations.registry import DEFAULT_KEY, MAX_KEY_LENGTH
from mcp_tools.declarations.tools import MAX_NAME_LENGTH
from mcp_tools.models.base import BaseModel, TenantModel
from mcp_tools.models.fields import SealedTextField
from mcp_tools.models.tool_settings import qualified


class Status(models.TextChoices):
    AWAITING_APPROVAL = "awaiting_approval", _("Awaiting approval")
    QUEUED = "queued", _("Queued")
    RUNNING = "running", _("Running")
    INPUT_REQUIRED = "input_required", _("Waiting for an answer")
    FINISHED = "finished", _("Finished")  # With the tool's result, which may be an error.
    REJECTED = "rejected", _("Rejected")
    FAILED = "failed", _("Failed")
    CANCELLED = "cancelled", _("Cancelled")


OPEN = (Status.AWAITING_APPROVAL, Status.QUEUED, Status.RUNNING, Status.INPUT_REQUIRED)
RETURNED_ERROR = "The tool returned an error."  # The message of a call that finished with one.
# The columns that may each be megabytes long.
BULKY = (
    *("masked_arguments", "caller", "arguments", "answers", "questions", "replies"),
    *("review", "rehearsal", "expected", "result"),
)


class StoredCall(TenantModel):
    """A call that runs in the background or waits for approval. Only stored/ may change one."""

    id = models.CharField(_("call id"), max_length=32, primary_key=True)
    registry = models.CharField(_("server"), max_length=MAX_KEY_LENGTH, default=DEFAULT_KEY)
    tool = models.CharField(_("tool"), max_length=MAX_NAME_LENGTH)
    # For a batch, the names of the tools in it, joined by spaces.
    tools = models.TextField(_("tools"), blank=True, db_default="", default="")
    # The ids of the uploads that it names, joined by spaces. They are kept while it is open.
    uploads = models.TextField(blank=True, db_default="", default="")
    fingerprint = models.CharField(max_length=64)  # Of the tool as it was called, if that is known.
    read_only = models.BooleanField(_("read-only"))
    is_repeatable = models.BooleanField()  # Whether a run that was killed has left nothing behind.
    has_run = models.BooleanField(default=False)  # As far as a question, or ctx.defer().

    # No constraint: the call stays, and fails, if its user is deleted.
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL,
        models.DO_NOTHING,
        null=True,
        db_constraint=False,
        related_name="+",
    )
    identity = models.CharField(max_length=100)  # Whom limits are counted against.
    username = models.CharField(_("user"), max_length=255, blank=True)
    token_name = models.CharField(_("token"), max_length=255, blank=True)
    client = models.CharField(_("client"), max_length=200, blank=True)
    masked_arguments = models.TextField()

    # For a run and its approver. These may hold secrets, so they are erased when the call ends.
    caller = SealedTextField(blank=True)
    arguments = SealedTextField(blank=True)
    answers = SealedTextField(blank=True)
    questions = SealedTextField(blank=True)  # Those that are open.
    replies = SealedTextField(blank=True)  # Those that no run has seen yet.
    review = SealedTextField(blank=True)  # The arguments and answers that an approver is shown.
    rehearsal = SealedTextField(blank=True)
    expected = SealedTextField(blank=True, default="", db_default="")  # Its rows, if not rehearsed.

    permission = models.CharField(_("approval needs"), max_length=255, blank=True)
    approver = models.CharField(_("decided by"), max_length=255, blank=True)
    seal = models.TextField(blank=True)  # A signature of what was approved.

    status = models.CharField(_("status"), max_length=20, choices=Status)
    version = models.PositiveIntegerField(default=0)  # Grows with each change to the row.
    crashes = models.PositiveSmallIntegerField(default=0)
    message = models.TextField(_("message"), blank=True)
    result = SealedTextField(blank=True)  # Or the JSON-RPC error of a call that failed.
    created_at = models.DateTimeField(_("asked"), default=timezone.now)
    updated_at = models.DateTimeField(_("updated"), default=timezone.now)
    # When an open call has been in its status for too long, and when an ended one is forgotten.
    expires_at = models.DateTimeField(_("expires"), null=True, db_index=True)

    shares_unowned_rows = True  # Or their callers could not follow them to their end.

    class Meta:
        verbose_name = _("background call")
        verbose_name_plural = _("background calls")
        default_permissions = ("view",)
        permissions = [
            ("approve_call", "Can approve other users' calls"),
            ("cancel_call", "Can cancel other users' calls"),
        ]
        indexes = [models.Index(fields=["status", "identity"], name="mcp_tools_stored_by_status")]

    def __str__(self) -> str:
        return f"{self.label} {self.id}"

    @property
    def label(self) -> str:
        return qualified(self.registry, self.tool)

    @property
    def permissions(self) -> list[str]:
        """All that its approver must hold. A batch may need several."""
        return self.permission.split()

    @property
    def is_open(self) -> bool:
        return self.status in OPEN

    @property
    def has_error_result(self) -> bool:
        if self.status != Status.FINISHED or "result" in self.get_deferred_fields():
            return self.message == RETURNED_ERROR
        return bool(json.loads(self.result or "{}").get("isError"))

    @property
    def shown_arguments(self) -> dict[str, Any]:
        """Every argument, with whatever may be a secret masked, as in the audit log."""
        arguments: dict[str, Any] = json.loads(self.masked_arguments)
        return arguments

    @property
    def inputs(self) -> dict[str, Any]:
        """Its `arguments` and `answers`. For an approver, only declared secrets are masked."""
        if not self.review:
            return {"arguments": self.shown_arguments, "answers": []}
        inputs: dict[str, Any] = json.loads(self.review)
        return inputs


class Heartbeat(BaseModel):
    """The last sign of life of a stored call.

    It is a row apart, so that it never conflicts with the transaction that stores the result.
    """

    call = models.OneToOneField(StoredCall, models.CASCADE, primary_key=True)
    sent_at = models.DateTimeField()
    progress = models.TextField(blank=True)

    class Meta:
        default_permissions = ()


class Approval(StoredCall):
    """Gives the admin's Approvals page its place in the menu."""

    class Meta:
        proxy = True
        verbose_name = _("approval")
        verbose_name_plural = _("approvals")
        default_permissions = ()


class StoredFile(TenantModel):
    """A file behind a link: a result that was too large to embed, or an upload."""

    # A digest of a result's token, or an upload's id.
    id = models.CharField(max_length=64, primary_key=True)
    path = models.TextField()  # As the storage named it, which may not be as we asked.
    is_local = models.BooleanField(default=False)  # If so, the path is on the client's own disk.
    name = SealedTextField()
    media_type = models.TextField()
    size = models.PositiveBigIntegerField()
    grant = SealedTextField(blank=True)  # Who got it, and from which tool or prompt.
    expires_at = models.DateTimeField(db_index=True)

    # An upload gets its path and size when a sender takes the link, and then its checksum.
    owner = models.CharField(max_length=100, blank=True, db_default="", default="", db_index=True)
    sha256 = models.CharField(max_length=64, blank=True, db_default="", default="")
    is_used = models.BooleanField(db_default=False, default=False)  # By a call that succeeded.

    class Meta:
        default_permissions = ()
