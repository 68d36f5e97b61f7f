"""Settings to paste into clients."""

from typing import Any

from django.core.management.base import CommandError

from mcp_tools.declarations.registry import DEFAULT_KEY
from mcp_tools.http import clients
from mcp_tools.http.routes import endpoint_path, registries
from mcp_tools.management.actions.base import Actions, find_registry, find_user

DEFAULT_URL = "http://127.0.0.1:8000"


class ConfigActions(Actions):
    def add_parsers(self, parsers: Any) -> None:
        config = self.add(parsers, "config")
        config.add_argument("client", choices=sorted([*clients.HTTP_CLIENTS, clients.STDIO_CLIENT]))
        config.add_argument("--url", help=f"The site's address. The default is {DEFAULT_URL}.")
        config.add_argument("--token")
        config.add_argument("--user", help=f"Whom {clients.STDIO_CLIENT} acts as.")
        config.add_argument("--registry", default=DEFAULT_KEY)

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
