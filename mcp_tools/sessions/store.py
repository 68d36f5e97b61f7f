"""Opening, finding and ending the sessions of the handshake revisions."""

import secrets
import time
from datetime import timedelta
from typing import Any

from django.db.models import Model
from django.utils import timezone

from mcp_tools.calls.callers import Caller
from mcp_tools.calls.redaction import bounded, storable
from mcp_tools.declarations.registry import Registry
from mcp_tools.models import Session
from mcp_tools.models.base import digest, touch
from mcp_tools.models.transactions import writing
from mcp_tools.protocol.errors import InvalidRequest

# Long, and renewed by use: some clients never recover from the 404 of an expired session.
LIFETIME = timedelta(days=30)

# The anonymous sessions read in the current second, for calls that need no thread otherwise.
_recent: tuple[int, dict[str, Session]] = (0, {})


def create(caller: Caller) -> str:
    """Open a session and return its id."""
    session_id = secrets.token_urlsafe(32)
    caller.session = Session.add(
        LIFETIME.total_seconds(),
        digest=digest(session_id),
        user_id=_owner(caller.request.user),
        registry=caller.registry.key,
        revision=caller.revision.name,
        client_name=storable(caller.client.name, 200),
        client_version=storable(caller.client.version, 50),
        capabilities=bounded(caller.client.capabilities),
    )
    return session_id


def find(session_id: str, registry: Registry, user: Any) -> Session:
    """To anyone but its owner, a session does not exist."""
    recent, key = _this_second(), digest(session_id)
    session = next(iter(Session.live().filter(digest=key)), None)
    if session is None or (session.registry, session.user_id) != (registry.key, _owner(user)):
        raise InvalidRequest("The session has ended. Send initialize again.", status=404)
    touch(session, "last_seen_at", expires_at=timezone.now() + LIFETIME)
    if session.user_id is None:
        recent[key] = session
    return session


def find_recent(session_id: str, registry: Registry) -> Session | None:
    session = _this_second().get(digest(session_id))
    return session if session and session.registry == registry.key else None


def set_log_level(session: Session, level: str) -> None:
    with writing(Session):
        Session.live().filter(pk=session.pk).update(log_level=level)
    forget(session)


def end(session: Session) -> None:
    with writing(Session):
        session.delete()


def forget(session: Session) -> None:
    _this_second().pop(session.digest, None)


def _this_second() -> dict[str, Session]:
    global _recent
    if _recent[0] != (second := int(time.monotonic())):
        _recent = (second, {})
    return _recent[1]


def _owner(user: Any) -> Any:
    if user.is_authenticated and not isinstance(user, Model):
        # Such as the stateless user of a JWT library. It cannot own a row, nor pass for anonymous.
        raise InvalidRequest("A session needs a user that is stored in the database.")
    return user.pk
