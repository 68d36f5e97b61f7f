"""Short-lived rows through which workers reach each other.

JSON that holds a client's text is stored escaped in a text column: jsonb refuses NUL.
"""

from django.db import models

from mcp_tools.models.base import Expiring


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
    """A requestState whose call has run, and so cannot run again."""

    nonce = models.CharField(max_length=32, unique=True)


class ConsoleRun(Expiring):
    """A form of the admin's console that has been acted on, and so cannot be again."""

    key = models.CharField(max_length=64, unique=True)
    summary = models.TextField(blank=True)  # How it ended, in a sentence. Empty while it runs.
