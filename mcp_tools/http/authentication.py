"""Who sent a request, by the configured DRF authenticators, and what follows when they refuse.

The client gets a challenge. A revoked or expired token also gets a row, since staff should know.
"""

from functools import cache
from typing import Any

from django.apps import apps
from django.contrib.auth.models import AnonymousUser
from django.db import Error as DatabaseError
from django.db.models import Q
from django.http import HttpRequest
from django.urls import NoReverseMatch, reverse
from django.utils import timezone
from django.utils.module_loading import import_string
from rest_framework.exceptions import APIException
from rest_framework.parsers import JSONParser
from rest_framework.request import Request

from mcp_tools.auth import bearer_token
from mcp_tools.calls import limits
from mcp_tools.conf import (
    METADATA_URL_NAME,
    OAUTH_AUTHENTICATION,
    TOKEN_AUTHENTICATION,
    TOKEN_PREFIX,
    get_settings,
)
from mcp_tools.database import write_without_waiting
from mcp_tools.database.rows import digest, primary
from mcp_tools.declarations.registry import Registry
from mcp_tools.models import AccessToken, ToolCall
from mcp_tools.models.audit import Outcome
from mcp_tools.protocol import messages
from mcp_tools.protocol.errors import InsufficientScope, InvalidRequest, MCPError, Unauthenticated
from mcp_tools.secrets.masking import mask_text
from mcp_tools.site.requests import set_user
from mcp_tools.text import storable

ATTEMPTS_PER_MINUTE = 5  # For each token. A client may go on trying for weeks.

# These look at nothing but the Authorization header.
_HEADER_ONLY = {
    TOKEN_AUTHENTICATION,
    OAUTH_AUTHENTICATION,
    "rest_framework.authentication.BasicAuthentication",
    "rest_framework.authentication.TokenAuthentication",
}
_load = cache(import_string)


def authenticate(request: HttpRequest) -> None:
    """Set request.user and request.auth. Raises InvalidRequest."""
    settings = get_settings()
    if request.META.get("QUERY_STRING") and "access_token" in request.GET:
        raise Unauthenticated("Send the token in the Authorization header, not in the URL.")
    wrapped = Request(request, parsers=[JSONParser()], authenticators=_authenticators())
    try:
        user, auth = wrapped.user, wrapped.auth
    except APIException as error:
        status = 401 if error.status_code == 401 else 403
        raise (Unauthenticated if status == 401 else InvalidRequest)(
            str(error.detail), status=status
        ) from None
    finally:
        wrapped.parser_context = {}  # It refers to itself, so it would wait for the collector.
    if user is None or not user.is_authenticated:
        # A bad token is refused even where no token is needed, so that its owner finds out.
        if bearer_token(request) is not None:
            raise Unauthenticated("The token is not valid.")
        if not settings.ALLOW_ANONYMOUS:
            raise Unauthenticated("Authentication is required. Send 'Authorization: Bearer TOKEN'.")
        user, auth = AnonymousUser(), None
    elif not getattr(user, "is_active", True):
        raise Unauthenticated("The user is inactive.")
    # Django's middleware may have put a cookie's user here, who has passed no CSRF check.
    set_user(request, user, auth)


def may_use_cookies() -> bool:
    return not _HEADER_ONLY.issuperset(get_settings().AUTHENTICATION_CLASSES)


def challenge(request: HttpRequest, error: MCPError) -> str:
    """The WWW-Authenticate header for a 401, or for a 403 that more scope would mend."""
    settings = get_settings()
    if not settings.uses_oauth:
        offers = (each.authenticate_header(Request(request)) for each in _authenticators())
        return next(filter(None, offers), 'Bearer realm="mcp"')
    if isinstance(error, InsufficientScope):
        fields = {"error": "insufficient_scope", "scope": " ".join(error.scopes)}
    else:
        fields = {"error": "invalid_token"} if bearer_token(request) is not None else {}
        fields["scope"] = " ".join(settings.OAUTH_INITIAL_SCOPES)
    try:
        path = reverse(METADATA_URL_NAME, args=[request.path_info.lstrip("/")])
        fields["resource_metadata"] = request.build_absolute_uri(path)
    except NoReverseMatch:  # A system check reports this.
        pass
    return "Bearer " + ", ".join(f'{name}="{value}"' for name, value in fields.items())


def _authenticators() -> list[Any]:
    return [_load(path)() for path in get_settings().AUTHENTICATION_CLASSES]


def record_dead_token(
    registry: Registry, message: messages.Request | None, request: HttpRequest
) -> None:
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
