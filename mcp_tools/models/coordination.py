"""Short-lived rows through which workers reach each other.

JSON that holds a client's text is stored escaped in a text column: jsonb refuses NUL.
"""

from contextlib import nullcontext

from django.db import IntegrityError, connections, models, router, transaction

from mcp_tools.models.base import Expiring
from mcp_tools.models.fields import SealedTextField

FORM_LIFETIME = 7 * 86_400  # A browser sends a form again when it restores an old tab.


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
