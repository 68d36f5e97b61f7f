from django.db import models

from mcp_tools.models.base import Expiring


class ConsoleRun(Expiring):
    """A form of the admin's console that has been acted on, and so cannot be again."""

    key = models.CharField(max_length=64, unique=True)
    summary = models.TextField(blank=True)  # How it ended, in a sentence. Empty while it runs.
