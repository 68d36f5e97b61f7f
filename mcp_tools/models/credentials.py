"""What a user can withdraw, by a name that sessions and streams can hold.

A client keeps its key through every refresh and every further consent.
"""

from datetime import datetime
from typing import Any

from django.dispatch import Signal

from mcp_tools.models.base import primary

# Sent by the model that was written, with `key` and `user_id`. It is None for a deleted client.
withdrawn = Signal()

TOKEN_KEY, CLIENT_KEY = "token-", "client-"  # How the keys begin.


def token_key(token_id: Any) -> str:
    return f"{TOKEN_KEY}{token_id}"


def client_key(application_id: Any) -> str:
    return f"{CLIENT_KEY}{application_id or 'unknown'}"


def key_of(auth: Any) -> str:
    """The key of a request's `auth`, or "" if it is nothing that can be withdrawn here."""
    if is_oauth_token(auth):
        return client_key(auth.application_id)
    return str(getattr(auth, "credential_key", ""))


def is_oauth_token(auth: Any) -> bool:
    """Told by its shape, since the toolkit is optional and its models can be swapped."""
    return hasattr(type(auth), "source_refresh_token")


def successor_of(auth: Any, since: datetime) -> Any:
    """The OAuth token that has taken this one's place, if any: a refresh deletes the old one."""
    if not is_oauth_token(auth):
        return None
    tokens = primary(type(auth))
    if family := getattr(auth, "token_family", None):
        return tokens.filter(refresh_token__token_family=family).first()
    # Another authenticator than ours has not noted the family.
    refreshed = tokens.filter(source_refresh_token__isnull=False, created__gte=since)
    return refreshed.filter(user=auth.user_id, application=auth.application_id).first()
