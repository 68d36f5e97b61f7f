"""Access tokens from django-oauth-toolkit, held to what the MCP specification requires."""

from typing import Any

from django.db.models import F
from oauth2_provider.models import get_access_token_model
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed

from mcp_tools.auth import bearer_token
from mcp_tools.database.rows import digest, primary, require_tables, touch
from mcp_tools.http.routes import canonical_url
from mcp_tools.oauth.resources import normal

__all__ = ["OAuthAuthentication"]


class OAuthAuthentication(BaseAuthentication):
    """Leaves any bearer token that the toolkit did not issue to the next authenticator."""

    def authenticate(self, request: Any) -> tuple[Any, Any] | None:
        if not (secret := bearer_token(request)):
            return None
        require_tables()
        tokens = primary(get_access_token_model()).select_related("application", "user")
        # By its family, a call that outlasts a refresh finds the token that replaced this one.
        tokens = tokens.annotate(token_family=F("refresh_token__token_family"))
        token = next(iter(tokens.filter(token_checksum=digest(secret))), None)
        if token is None:
            return None
        if token.is_expired():
            raise AuthenticationFailed("The token has expired.")
        if token.user is None or not token.user.is_active:
            raise AuthenticationFailed("The token belongs to no active user.")
        if token.application and not token.application.is_usable(request):
            raise AuthenticationFailed("The token's client is no longer allowed.")
        # The toolkit would take a token with no audience, or with any prefix of this URL.
        url = canonical_url(request, request.path_info)
        if normal(url) not in map(normal, token.resource or ()):
            raise AuthenticationFailed(f"The token was not issued for the resource {url}.")
        touch(token, "updated")  # Shown as the client's last use.
        return token.user, token

    def authenticate_header(self, request: Any) -> str:
        return "Bearer"
