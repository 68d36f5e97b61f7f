"""Requests that bring a revoked or expired token. They reach no tool, but staff should know."""

from django.db import Error as DatabaseError
from django.http import HttpRequest

from mcp_tools.auth import bearer_token
from mcp_tools.calls import limits
from mcp_tools.calls.redaction import storable
from mcp_tools.calls.secret_text import mask_text
from mcp_tools.conf import get_settings
from mcp_tools.declarations.registry import Registry
from mcp_tools.models import AccessToken, ToolCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.base import digest, primary
from mcp_tools.models.sqlite import insert_without_waiting
from mcp_tools.models.tokens import PREFIX
from mcp_tools.protocol.messages import Request

ATTEMPTS_PER_MINUTE = 5  # For each token. A client may go on trying for weeks.


def record_dead_token(registry: Registry, message: Request | None, request: HttpRequest) -> None:
    """There is no message if the request was refused before its body was parsed."""
    secret = bearer_token(request) or ""
    if get_settings().AUDIT == "off" or not secret.startswith(PREFIX):
        return
    try:
        token = primary(AccessToken).select_related("user").filter(digest=digest(secret)).first()
    except DatabaseError:  # The refusal must reach the client all the same.
        return
    if token is None or not (token.revoked_at or token.is_expired):
        return
    count = limits.count_refusal(token.credential_key)
    if count is None or count > ATTEMPTS_PER_MINUTE:
        return
    tool, detail = "", "The token was revoked." if token.revoked_at else "The token has expired."
    if message and message.method == "tools/call":
        tool = str(message.params.get("name", ""))
    elif message:
        detail += f" The request was {message.method}."
    if count == ATTEMPTS_PER_MINUTE:
        detail += " Further attempts with it in this minute are not stored."
    row = ToolCall(
        registry=registry.key,
        tool=storable(mask_text(tool), 200),
        user=token.user,
        username=storable(str(token.user.get_username()), 255),
        token=token,
        token_name=storable(str(token), 255),
        outcome=Outcome.DENIED,
        detail=storable(mask_text(detail)),
    )
    insert_without_waiting(row)
