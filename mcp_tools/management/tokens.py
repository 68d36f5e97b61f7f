"""Access to the endpoints."""

from datetime import timedelta
from typing import Any

from django.core.management.base import CommandError
from django.core.paginator import Paginator
from django.utils import timezone

from mcp_tools.connected_apps import App, listing
from mcp_tools.connected_apps.tokens import warning_for
from mcp_tools.database.rows import BATCH_SIZE
from mcp_tools.management.base import Actions, find_tool, find_user, format_time
from mcp_tools.models import AccessToken
from mcp_tools.models.tokens import MAX_DAYS
from mcp_tools.text import visible

TIME_FORMAT = "Y-m-d H:i"


class TokenActions(Actions):
    def add_parsers(self, parsers: Any) -> None:
        token = self.add(parsers, "token", "username")
        token.add_argument("--name", default="Command line", help="Where it will be used.")
        token.add_argument("--days", type=float, help="Expire after this many days.")
        token.add_argument("--read-only", action="store_true")
        token.add_argument("--tool", action="append", default=[], help="Allow only this tool.")
        self.add(parsers, "tokens").add_argument("username", nargs="?", help="Only this user's.")
        revoke = self.add(parsers, "revoke", "username")
        revoke.add_argument("app", nargs="*", help="Its key from 'mcp tokens', name or client ID.")
        revoke.add_argument("--all", action="store_true", help="Everything that acts as the user.")

    def handle_token(
        self, username: str, name: str, days: float | None, tool: list[str], **options: Any
    ) -> None:
        """Issue a token for a user. Only the token goes to standard output."""
        user = find_user(username)
        if len(name) > 100:
            raise CommandError("--name takes up to 100 characters.")
        if not (days is None or 0 < days <= MAX_DAYS):
            raise CommandError(f"--days takes a number above 0, and up to {MAX_DAYS}.")
        token, secret = AccessToken.objects.issue(
            user,
            name,
            expires_at=timezone.now() + timedelta(days) if days else None,
            read_only=options["read_only"],
            tools=[find_tool(each)[1].label for each in tool],
        )
        self.stdout.write(secret)
        if warning := warning_for(token):
            self.stderr.write(warning)

    def handle_tokens(self, username: str | None, **options: Any) -> None:
        """List the tokens and OAuth clients that act as users."""
        if username is None:
            batches = Paginator(listing.users_with_apps(), BATCH_SIZE)
            apps = [app for users in batches for app in listing.apps_of(list(users))]
        else:
            apps = listing.apps_of([find_user(username, must_be_active=False)])
        if not apps:
            self.stdout.write("Nothing is connected.")
            return
        rows = [["USER", "KEY", "SINCE", "LAST USED", "NAME", "ACCESS"], *map(_cells, apps)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            self.stdout.write("  ".join(map(str.ljust, row, widths)).rstrip())

    def handle_revoke(self, username: str, app: list[str], **options: Any) -> None:
        """Withdraw a user's token or OAuth client, and end its sessions and streams."""
        if bool(app) == options["all"]:
            raise CommandError("Either name what to withdraw, as 'mcp tokens' does, or give --all.")
        # An inactive user's too, or they would work again when the user is made active.
        connected = listing.apps_of([find_user(username, must_be_active=False)])
        named = [_find_app(connected, each) for each in app]
        chosen = {each.key: each for each in named or connected}  # Each only once.
        for each in chosen.values():
            each.withdraw()
            self.stdout.write(f"Withdrew {each.key}: {visible(each.name)}")
            if each.caveat:
                self.stdout.write(each.caveat)
        if not connected:
            self.stdout.write("Nothing is connected.")


def _find_app(connected: list[App], wanted: str) -> App:
    # Keys first: a client chooses its own name, and could take another's key as that.
    matches = [app for app in connected if app.key == wanted]
    matches = matches or [app for app in connected if wanted in (app.name, app.identifier)]
    if not matches:
        raise CommandError(f"The user has nothing connected as {wanted!r}. See 'mcp tokens'.")
    if len(matches) > 1:
        keys = ", ".join(app.key for app in matches)
        raise CommandError(f"Several are named {wanted!r}. Give one of their keys: {keys}.")
    return matches[0]


def _cells(app: App) -> list[str]:
    since = format_time(app.since, TIME_FORMAT)
    last_used = format_time(app.last_used, TIME_FORMAT) if app.last_used else "never"
    cells = [app.user.get_username(), app.key, since, last_used, app.name, app.access]
    return [visible(str(cell)) for cell in cells]
