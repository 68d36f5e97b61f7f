"""Serving a client that starts the process itself."""

import asyncio
from typing import Any

from django.db import connections

from mcp_tools.declarations.registry import DEFAULT_KEY
from mcp_tools.http.routes import endpoint_path
from mcp_tools.management.actions.base import Actions, find_registry, find_user
from mcp_tools.stdio.server import StdioServer
from mcp_tools.stdio.transport import Connection


class ServeActions(Actions):
    def add_parsers(self, parsers: Any) -> None:
        serve = self.add(parsers, "serve")
        serve.add_argument("--user", required=True, help="The username to act as.")
        serve.add_argument("--registry", default=DEFAULT_KEY)

    def handle_serve(self, user: str, registry: str, **options: Any) -> None:
        """Serve one client over standard input and output."""
        served = find_registry(registry)
        connection = Connection(served, find_user(user))
        connections.close_all()  # The event loop takes over this thread, and makes no queries.
        asyncio.run(StdioServer(connection, endpoint_path(served)).serve())
