"""Short-lived rows through which any worker can serve any request.

JSON that holds a client's text is stored escaped in a text column: jsonb refuses NUL.
"""

import json
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import IntegrityError, connections, models, router, transaction
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from mcp_tools.database import compiled
from mcp_tools.database.rows import primary
from mcp_tools.declarations.registry import MAX_KEY_LENGTH
from mcp_tools.models.base import BaseModel, Expiring
from mcp_tools.models.fields import SealedTextField

FORM_LIFETIME = 7 * 86_400  # A browser sends a form again when it restores an old tab.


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


class Event(Expiring):
    """A message on the database bus."""

    topic = models.CharField(max_length=100)
    payload = models.TextField()


class PushedQuestion(Expiring):
    """A question sent down a session's stream. Any worker may write its reply."""

    key = models.CharField(max_length=64, unique=True)  # Of the session and the request id.
    reply = models.TextField(blank=True)


class Cancellation(Expiring):
    """A session's wish to stop one of its requests."""

    key = models.CharField(max_length=64, db_index=True)  # Of the session and the request id.
    sent_at = models.FloatField()


class RateCount(Expiring):
    """The calls that have been counted against a limit, in the period that ends as this expires."""

    key = models.CharField(max_length=64, unique=True)  # Of the caller and the limit.
    count = models.PositiveIntegerField(default=1)


class SpentState(Expiring):
    """Something that may be acted on once, and has been: a requestState, or a page's form."""

    nonce = models.CharField(max_length=32, unique=True)
    outcome = models.TextField(blank=True, db_default="", default="")  # For a repeat to be told.

    @classmethod
    def claim(cls, nonce: str, lifetime: float = FORM_LIFETIME) -> bool:
        """Whether this is its first use. Of two at once, the unique index lets one through."""
        using = router.db_for_write(cls)
        try:
            # A refusal must not break a transaction that is open.
            with transaction.atomic(using) if connections[using].in_atomic_block else nullcontext():
                cls.add(lifetime, nonce=nonce)
        except IntegrityError:
            return False
        return True


class LostReply(Expiring):
    """A write whose client has left: a mark while it still runs, and then its reply."""

    id = models.CharField(max_length=32, primary_key=True)
    credential = models.CharField(max_length=64, db_index=True)  # A digest of it.
    digest = models.CharField(max_length=64)  # Of the tool and its arguments.
    is_running = models.BooleanField(default=True)
    reply = SealedTextField(blank=True)


class BrowserState(Expiring):
    """What a browser would hold for open_page: a caller's cookies, or the forms of one page."""

    key = models.CharField(max_length=64, unique=True)  # A digest, which takes in the caller.
    data = SealedTextField()

    @classmethod
    def load(cls, key: str) -> Any:
        (row,) = compiled.lookup(cls, "key", None, router.db_for_write(cls)).find_all([key])
        return (
            json.loads(row.data) if row and row.data and row.expires_at > timezone.now() else None
        )

    @classmethod
    def start(cls, key: str, data: Any, lifetime: float) -> None:
        """A dataclass in `data` is stored as its fields."""
        cls.add(lifetime, key=key, data=json.dumps(data, default=vars))

    @classmethod
    def keep(cls, key: str, data: Any, lifetime: float) -> None:
        """In place of what it held."""
        until = timezone.now() + timedelta(seconds=lifetime)
        primary(cls).update_or_create({"data": json.dumps(data), "expires_at": until}, key=key)
