"""What connections.html shows: each endpoint's URL, with the settings for each client."""

from typing import Any

from django.http import HttpRequest

from mcp_tools.declarations.registry import Registry
from mcp_tools.http.clients import HTTP_CLIENTS, PLACEHOLDER, client_settings, stdio_config_command
from mcp_tools.http.routes import endpoint_path, routed


def connections(request: HttpRequest, token: str = PLACEHOLDER) -> list[dict[str, Any]]:
    return [_connection(registry, request, token) for registry in routed()]


def _connection(registry: Registry, request: HttpRequest, token: str) -> dict[str, Any]:
    url = request.build_absolute_uri(endpoint_path(registry))
    clients = [
        {"client": client, "text": client_settings(key, registry, url, token)}
        for key, client in HTTP_CLIENTS.items()
    ]
    # Settings for stdio hold paths, and this server's are of no use on the reader's computer.
    desktop = stdio_config_command(registry, request.user.get_username())
    return {"name": registry.name, "url": url, "clients": clients, "desktop": desktop}
