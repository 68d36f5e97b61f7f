"""What a user can withdraw, by a name that sessions and streams can hold.

A client keeps its key through every refresh and every further consent.
"""

from typing import Any

from django.dispatch import Signal

# Sent with `key`, and with `user_id`, which is None when a client is gone for everyone.
withdrawn = Signal()


def token_key(token_id: Any) -> str:
    return f"token-{token_id}"


def client_key(application_id: Any) -> str:
    return f"client-{application_id or 'unknown'}"


def key_of(auth: Any) -> str:
    """The key of a request's `auth`, or "" if the project's own authenticator made it."""
    return str(getattr(auth, "credential_key", ""))
