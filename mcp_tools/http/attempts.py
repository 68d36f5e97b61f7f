"""Requests that bring a revoked or expired token. They reach no tool, but staff should know."""

from typing import Any

from django.apps import apps
from django.db import Error as DatabaseError
from django.db.models import Q
from django.http import HttpRequest
from django.utils import timezone

from mcp_tools.auth import bearer_token
from mcp_tools.calls import limits
from mcp_tools.conf import TOKEN_PREFIX, get_settings
from mcp_tools.database import write_without_waiting
from mcp_tools.declarations.registry import Registry
from mcp_tools.models import AccessToken, ToolCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.base import digest, primary
from mcp_tools.protocol.messages import Request
from mcp_tools.secrets.masking import mask_text
from mcp_tools.text import storable

ATTEMPTS_PER_MINUTE = 5  # For each token. A client may go on trying for weeks.


def record_dead_token(registry: Registry, message: Request | None, request: HttpRequest) -> None:
    """There is no message if the request was refused before its body was parsed."""
    secret = bearer_token(request)
    if get_settings().AUDIT == "off" or not secret:
        return
    try:
        row = _own_token(secret) if secret.startswith(TOKEN_PREFIX) else _oauth_token(secret)
    except DatabaseError:  # The refusal must reach the client all the same.
        return
    if row is None:
        return
    count = limits.count_refusal(f"dead:{digest(secret)}")
    if count is None or count > ATTEMPTS_PER_MINUTE:
        return
    tool, detail = "", row.detail
    if message and message.method == "tools/call":
        tool = str(message.params.get("name", ""))
    elif message:
        detail += f" The request was {message.method}."
    if count == ATTEMPTS_PER_MINUTE:
        detail += " Further attempts with it in this minute are not stored."
    row.registry, row.tool = registry.key, storable(mask_text(tool), 200)
    row.detail = storable(mask_text(detail))
    write_without_waiting(row, row.save)


def _own_token(secret: str) -> ToolCall | None:
    token = primary(AccessToken).select_related("user").filter(digest=digest(secret)).first()
    if token is None or not (token.revoked_at or token.is_expired):
        return None
    detail = "The token was revoked." if token.revoked_at else "The token has expired."
    return _denial(token.user, detail, token=token, token_name=storable(str(token), 255))


def _oauth_token(secret: str) -> ToolCall | None:
    """Not one that can be refreshed, since being refused is how a client learns to do that."""
    if not apps.is_installed("oauth2_provider"):
        return None
    from oauth2_provider.models import get_access_token_model

    expired = primary(get_access_token_model()).filter(
        token_checksum=digest(secret), expires__lte=timezone.now(), user__isnull=False
    )
    dead = expired.filter(Q(refresh_token=None) | Q(refresh_token__revoked__isnull=False))
    if (token := dead.select_related("user", "application").first()) is None:
        return None
    detail = "The OAuth token has expired, and cannot be refreshed."
    return _denial(token.user, detail, client=storable(str(token.application or ""), 200))


def _denial(user: Any, detail: str, **fields: Any) -> ToolCall:
    username = storable(str(user.get_username()), 255)
    return ToolCall(user=user, username=username, outcome=Outcome.DENIED, detail=detail, **fields)
