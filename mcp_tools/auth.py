"""The default authenticator: the app's own bearer tokens."""

from typing import Any

from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed

from mcp_tools.calls import shared
from mcp_tools.conf import TOKEN_PREFIX
from mcp_tools.database.rows import digest, touch
from mcp_tools.models import AccessToken

__all__ = ["TokenAuthentication"]


def bearer_token(request: Any) -> str | None:
    scheme, _, credentials = request.META.get("HTTP_AUTHORIZATION", "").strip().partition(" ")
    return credentials.strip() if scheme.lower() == "bearer" else None


class TokenAuthentication(BaseAuthentication):
    """Leaves any bearer token without our prefix to the next authenticator."""

    def authenticate(self, request: Any) -> tuple[Any, AccessToken] | None:
        secret = bearer_token(request)
        if not (secret and secret.startswith(TOKEN_PREFIX)):
            return None
        token = shared.find(AccessToken, digest(secret), request, related="user")
        if token is None:
            raise AuthenticationFailed("The token is not valid.")
        if token.revoked_at:
            raise AuthenticationFailed("The token was revoked.")
        if token.is_expired:
            raise AuthenticationFailed("The token has expired.")
        if not token.user.is_active:
            raise AuthenticationFailed("The user is inactive.")
        touch(token, "last_used_at")
        return token.user, token

    def authenticate_header(self, request: Any) -> str:
        return 'Bearer realm="mcp"'
