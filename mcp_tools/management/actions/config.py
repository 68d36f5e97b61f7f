"""Settings to paste into clients."""

from typing import Any

from django.core.management.base import CommandError

from mcp_tools.declarations.registry import DEFAULT_KEY
from mcp_tools.http.clients import CLIENTS, PLACEHOLDER, client_settings
from mcp_tools.http.routes import endpoint_path, registries
from mcp_tools.management.actions.base import Actions


class ConfigActions(Actions):
    def add_parsers(self, parsers: Any) -> None:
        config = self.add(parsers, "config")
        config.add_argument("client", choices=CLIENTS)
        config.add_argument("--url", default="http://127.0.0.1:8000", help="The site's address.")
        config.add_argument("--token", default=PLACEHOLDER)
        config.add_argument("--registry", default=DEFAULT_KEY)

    def handle_config(self, client: str, url: str, token: str, **options: Any) -> None:
        """Print the settings to paste into a client."""
        registry = registries().get(options["registry"])
        path = endpoint_path(registry) if registry else None
        if registry is None or path is None:
            raise CommandError(f"No endpoint serves the registry {options['registry']!r}.")
        url = url.rstrip("/").removesuffix(path) + path
        self.stdout.write(client_settings(client, registry, url, token))
