"""Which of the scopes that a client asks for are put to the user."""

from collections.abc import Iterable
from typing import Any

from oauth2_provider.scopes import get_scopes_backend

from mcp_tools.conf import READ_SCOPE, WRITE_SCOPE
from mcp_tools.oauth.clients import is_self_registered

MCP_SCOPES = frozenset({READ_SCOPE, WRITE_SCOPE})


def is_for_mcp_only(scopes: Iterable[str]) -> bool:
    wanted = set(scopes)
    return bool(wanted) and wanted <= MCP_SCOPES


def read_only(scope: str) -> str:
    """The same scopes, with the read scope in place of the write scope."""
    names = (READ_SCOPE if name == WRITE_SCOPE else name for name in scope.split())
    return " ".join(dict.fromkeys(names))


def split(scopes: list[str]) -> list[str]:
    """Each name once. Some clients put commas between them."""
    return list(dict.fromkeys(" ".join(scopes).replace(",", " ").split()))


def on_offer(asked: list[str], client: Any, request: Any) -> list[str]:
    """Clients add scopes out of habit, such as offline_access. RFC 6749 lets us ignore those."""
    if is_self_registered(client):
        return [scope for scope in split(asked) if scope in MCP_SCOPES]
    available = get_scopes_backend().get_available_scopes(application=client, request=request)
    if MCP_SCOPES.isdisjoint(asked):  # It wants the site's other APIs, so a mistake is refused.
        return [
            scope for scope in asked if scope in available or scope not in ("", "offline_access")
        ]
    return [scope for scope in asked if scope in available]
