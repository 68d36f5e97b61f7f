"""Running the server: its settings for clients, stdio, and removing what has expired."""

import asyncio
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from django.apps import apps
from django.core.management.base import CommandError
from django.db import connections
from django.db.models import QuerySet
from django.utils import timezone

from mcp_tools.calls.links import delete_expired
from mcp_tools.calls.rounds import end_unanswered
from mcp_tools.conf import get_settings
from mcp_tools.database import PATIENCE
from mcp_tools.database.rows import delete_batch, primary
from mcp_tools.declarations.registry import DEFAULT_KEY
from mcp_tools.http import clients
from mcp_tools.http.routes import endpoint_path, registries
from mcp_tools.management.base import Actions, find_registry, find_user
from mcp_tools.models import (
    BrowserState,
    Cancellation,
    Event,
    LostReply,
    PushedQuestion,
    RateCount,
    Session,
    SpentState,
    ToolCall,
)
from mcp_tools.models.audit import Change
from mcp_tools.stdio.server import StdioServer
from mcp_tools.stdio.transport import Connection
from mcp_tools.stored import recovery

DEFAULT_URL = "http://127.0.0.1:8000"


class ServerActions(Actions):
    def add_parsers(self, parsers: Any) -> None:
        config = self.add(parsers, "config")
        config.add_argument("client", choices=sorted([*clients.HTTP_CLIENTS, clients.STDIO_CLIENT]))
        config.add_argument("--url", help=f"The site's address. The default is {DEFAULT_URL}.")
        config.add_argument("--token")
        config.add_argument("--user", help=f"Whom {clients.STDIO_CLIENT} acts as.")
        config.add_argument("--registry", default=DEFAULT_KEY)
        serve = self.add(parsers, "serve")
        serve.add_argument("--user", required=True, help="The username to act as.")
        serve.add_argument("--registry", default=DEFAULT_KEY)
        self.add(parsers, "cleanup")

    def handle_config(
        self, client: str, url: str | None, token: str | None, user: str | None, **options: Any
    ) -> None:
        """Print the settings to paste into a client."""
        if client == clients.STDIO_CLIENT:
            if url or token:
                raise CommandError(
                    f"{client} starts this project on this computer, so it takes --user, and no "
                    "--url or --token. To reach a site, add its URL as a custom connector."
                )
            self.stdout.write(_over_stdio(options["registry"], user))
        elif user:
            raise CommandError(f"{client} acts as its token's user. Give --token, not --user.")
        else:
            self.stdout.write(_over_http(client, options["registry"], url or DEFAULT_URL, token))

    def handle_serve(self, user: str, registry: str, **options: Any) -> None:
        """Serve one client over standard input and output."""
        served = find_registry(registry)
        connection = Connection(served, find_user(user))
        connections.close_all()  # The event loop takes over this thread, and makes no queries.
        asyncio.run(StdioServer(connection, endpoint_path(served)).serve())

    def handle_cleanup(self, **options: Any) -> None:
        """Delete expired sessions, old audit rows and other leftovers. Run it daily."""
        recovery.sweep()
        end_unanswered(patience=PATIENCE)
        for what, rows in list(_stale_rows()):
            count = 0
            while deleted := delete_batch(rows):
                count += deleted
            self.stdout.write(f"Deleted {what}: {count:,}")
        self.stdout.write(f"Deleted expired files: {delete_expired():,}")


def _over_http(client: str, key: str, url: str, token: str | None) -> str:
    registry = registries().get(key)
    path = endpoint_path(registry) if registry else None
    if registry is None or path is None:
        raise CommandError(f"No endpoint serves the registry {key!r}.")
    if not url.lower().startswith(("http://", "https://")):
        raise CommandError(f"The URL {url!r} must start with https:// or http://.")
    url = url.rstrip("/").removesuffix(path) + path
    return clients.client_settings(client, registry, url, token or clients.PLACEHOLDER)


def _over_stdio(key: str, username: str | None) -> str:
    registry = find_registry(key)
    if username:
        find_user(username)  # The client would report a wrong name only as a failure to start.
    return clients.stdio_settings(registry, username or clients.USER_PLACEHOLDER)


def _stale_rows() -> Iterator[tuple[str, QuerySet[Any]]]:
    yield "expired sessions", Session.expired()
    yield "bus messages", Event.expired()
    yield "unanswered questions", PushedQuestion.expired()
    yield "cancellations", Cancellation.expired()
    yield "spent request states and forms", SpentState.expired()
    yield "counts of rate limits", RateCount.expired()
    yield "lost replies", LostReply.expired()
    yield "cookies and forms of pages", BrowserState.expired()
    yield "results of stored calls", recovery.forgotten()
    if days := get_settings().AUDIT_RETENTION_DAYS:
        cutoff = timezone.now() - timedelta(days=days)
        # First, or each batch of calls would take all of its changes with it, under one lock.
        yield "recorded changes", primary(Change).filter(call__started_at__lt=cutoff)
        old = ToolCall.of_every_tenant().filter(started_at__lt=cutoff)
        yield f"calls older than {days} days", old
    if apps.is_installed("oauth2_provider"):
        from mcp_tools.oauth import grants

        yield from grants.stale_rows()
