"""Removing what has expired."""

from typing import Any

from django.apps import apps

from mcp_tools.calls.history import end_unanswered
from mcp_tools.files.storage import delete_expired
from mcp_tools.management.actions.base import Actions
from mcp_tools.models.base import delete_batch
from mcp_tools.models.sqlite import PATIENCE
from mcp_tools.server import cleanup
from mcp_tools.stored import recovery


class CleanupActions(Actions):
    def add_parsers(self, parsers: Any) -> None:
        self.add(parsers, "cleanup")

    def handle_cleanup(self, **options: Any) -> None:
        """Delete expired sessions, old audit rows and other leftovers. Run it daily."""
        recovery.sweep()
        end_unanswered(patience=PATIENCE)
        stale = list(cleanup.stale_rows())
        if apps.is_installed("oauth2_provider"):
            from mcp_tools.oauth.cleanup import stale_rows

            stale += stale_rows()
        for what, rows in stale:
            count = 0
            while deleted := delete_batch(rows):
                count += deleted
            self.stdout.write(f"Deleted {what}: {count:,}")
        self.stdout.write(f"Deleted expired files: {delete_expired():,}")
