"""Access to the endpoints."""

from datetime import timedelta
from typing import Any

from django.core.management.base import CommandError
from django.utils import timezone

from mcp_tools.management.actions.base import Actions, find_tool, find_user
from mcp_tools.models import AccessToken


class TokenActions(Actions):
    def add_parsers(self, parsers: Any) -> None:
        token = self.add(parsers, "token", "username")
        token.add_argument("--name", default="Command line", help="Where it will be used.")
        token.add_argument("--days", type=float, help="Expire after this many days.")
        token.add_argument("--read-only", action="store_true")
        token.add_argument("--tool", action="append", default=[], help="Allow only this tool.")

    def handle_token(
        self, username: str, name: str, days: float | None, tool: list[str], **options: Any
    ) -> None:
        """Issue a token for a user. Only the token goes to standard output."""
        user = find_user(username)
        if len(name) > 100 or not (days is None or 0 < days <= 36_500):
            raise CommandError("--name takes up to 100 characters, and --days from 0 to 36500.")
        _, secret = AccessToken.objects.issue(
            user,
            name,
            expires_at=timezone.now() + timedelta(days) if days else None,
            read_only=options["read_only"],
            tools=[find_tool(each)[1].label for each in tool],
        )
        self.stdout.write(secret)
