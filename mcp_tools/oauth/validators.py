"""Limits on clients that registered themselves. Those that staff made keep the toolkit's rules."""

from typing import Any
from urllib.parse import urlsplit

from oauth2_provider.oauth2_validators import OAuth2Validator

from mcp_tools.calls import limits
from mcp_tools.calls.callers import address_of
from mcp_tools.conf import READ_SCOPE, WRITE_SCOPE, get_settings

__all__ = ["Validator"]

GRANT_TYPES = ["authorization_code", "refresh_token"]
LOOPBACK_HOSTS = {"localhost", "127.0.0.1", "::1"}


def is_self_registered(application: Any) -> bool:
    return bool(application.registration_source != application.RegistrationSource.MANUAL)


def is_safe_redirect(uri: str) -> bool:
    """Plain HTTP would show the code to the network, unless it stays on the user's machine."""
    parts = urlsplit(uri)
    return parts.scheme != "http" or parts.hostname in LOOPBACK_HOSTS


def throttle_registration(request: Any) -> None:
    if rate := get_settings().OAUTH_REGISTRATION_THROTTLE:
        limits.throttle(rate, address_of(request), "client registration")


class Validator(OAuth2Validator):  # type: ignore[misc]
    def validate_grant_type(
        self, client_id: str, grant_type: str, client: Any, *args: Any, **kwargs: Any
    ) -> bool:
        # With client_credentials, a stranger would get a token that no user consented to.
        if is_self_registered(client) and grant_type not in GRANT_TYPES:
            return False
        return bool(super().validate_grant_type(client_id, grant_type, client, *args, **kwargs))

    def validate_bearer_token(self, token: str, scopes: Any, request: Any) -> bool:
        # The endpoints never ask this. The rest of the site does, and the user agreed to MCP only.
        valid = super().validate_bearer_token(token, scopes, request)
        return bool(valid) and not (request.client and is_self_registered(request.client))

    def validate_scopes(
        self, client_id: str, scopes: list[str], client: Any, *args: Any, **kwargs: Any
    ) -> bool:
        if is_self_registered(client) and not {READ_SCOPE, WRITE_SCOPE}.issuperset(scopes):
            return False
        return bool(super().validate_scopes(client_id, scopes, client, *args, **kwargs))

    def validate_redirect_uri(
        self, client_id: str, redirect_uri: str, request: Any, *args: Any, **kwargs: Any
    ) -> bool:
        if is_self_registered(request.client) and not is_safe_redirect(redirect_uri):
            return False
        return bool(
            super().validate_redirect_uri(client_id, redirect_uri, request, *args, **kwargs)
        )

    def get_default_redirect_uri(
        self, client_id: str, request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        uri = super().get_default_redirect_uri(client_id, request, *args, **kwargs)
        return None if is_self_registered(request.client) and not is_safe_redirect(uri) else uri
