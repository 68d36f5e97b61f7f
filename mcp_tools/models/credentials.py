"""What a user can withdraw, by a name that sessions and streams can hold.

A client keeps its key through every refresh and every further consent.
"""

from typing import Any

from django.dispatch import Signal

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
