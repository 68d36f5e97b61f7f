"""The sessions of the handshake revisions, and the resources whose updates each one wants."""

import secrets
from datetime import timedelta
from typing import Any

from django.db import router
from django.db.models import Model
from django.dispatch import receiver
from django.http import HttpRequest
from django.utils import timezone

from mcp_tools import bus
from mcp_tools.calls import limits
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.conf import get_settings
from mcp_tools.declarations.registry import Registry
from mcp_tools.models import Session, Subscription, shared
from mcp_tools.models.base import BATCH_SIZE, digest, primary, touch
from mcp_tools.models.tokens import key_of, withdrawn
from mcp_tools.protocol.errors import InvalidParams, InvalidRequest
from mcp_tools.text import bounded, storable

# Long, and renewed by use: some clients never recover from the 404 of an expired session.
LIFETIME = timedelta(days=30)

# Every anonymous caller's sessions count together, as nothing tells those callers apart.
ANONYMOUS_SHARES = 10


def create(caller: Caller) -> str:
    """Open a session and return its id."""
    limits.throttle_upkeep(caller.identity, "new sessions")
    session_id = secrets.token_urlsafe(32)
    caller.session = Session.add(
        LIFETIME.total_seconds(),
        digest=digest(session_id),
        user_id=_owner(caller.request.user),
        credential=key_of(caller.auth),
        registry=caller.registry.key,
        revision=caller.revision.name,
        client_name=storable(caller.client.name, 200),
        client_version=storable(caller.client.version, 50),
        capabilities=bounded(caller.client.capabilities),
    )
    _end_surplus(caller.session.user_id)
    return session_id


def find(session_id: str, registry: Registry, request: HttpRequest) -> Session:
    """To anyone but its owner, a session does not exist."""
    session, now = shared.find(Session, digest(session_id), request), timezone.now()
    owner = (registry.key, _owner(request.user))
    if session is None or session.expires_at <= now or (session.registry, session.user_id) != owner:
        raise InvalidRequest("The session has ended. Send initialize again.", status=404)
    # It may have been opened with another of the user's credentials, or before they were noted.
    key = key_of(getattr(request, "auth", None))
    touch(session, "last_seen_at", expires_at=now + LIFETIME, credential=key)
    return session


def set_log_level(session: Session, level: str) -> None:
    Session.live().filter(pk=session.pk).update(log_level=level)


def end(session_id: str) -> None:
    primary(Session).filter(digest=digest(session_id)).delete()


def topic_of(session: Session) -> str:
    """Where the bus carries news of a session."""
    return f"session:{session.digest}"


def credential_topic(key: str) -> str:
    """Where the bus says that a token or a client was withdrawn."""
    return f"credential:{key}"


def request_key(session_digest: str, request_id: object) -> str:
    """What a row about one request of one session is stored under."""
    return digest(f"{session_digest} {request_id!r}")


@receiver(withdrawn)
def _end_withdrawn(sender: type[Model], *, key: str, user_id: Any, **kwargs: Any) -> None:
    sessions = primary(Session).filter(credential=key)
    (sessions if user_id is None else sessions.filter(user=user_id)).delete()
    # For the streams that belong to no session.
    message = {"user": None if user_id is None else str(user_id)}
    bus.publish_on_commit(credential_topic(key), message, router.db_for_write(sender))


def _end_surplus(user_id: Any) -> None:
    """Clients seldom end their sessions, so the one unused for longest makes way."""
    if (limit := get_settings().MAX_SESSIONS_PER_USER) is not None:
        limit *= ANONYMOUS_SHARES if user_id is None else 1
        own = primary(Session).filter(user=user_id).order_by("-last_seen_at", "-pk")
        if surplus := list(own.values_list("pk", flat=True)[limit : limit + BATCH_SIZE]):
            own.filter(pk__in=surplus).delete()


def _owner(user: Any) -> Any:
    if user.is_authenticated and not isinstance(user, Model):
        # Such as the stateless user of a JWT library. It cannot own a row, nor pass for anonymous.
        raise InvalidRequest("A session needs a user that is stored in the database.")
    return user.pk


MAX_SUBSCRIPTIONS = 1_000
MAX_URI_LENGTH = 2_048


def subscribe(caller: Caller, session: Session, uri: str) -> None:
    if len(uri) > MAX_URI_LENGTH or not uri.isprintable():
        raise InvalidParams(f"A URI is at most {MAX_URI_LENGTH} printable characters.")
    Gate(caller).resource(uri)
    limits.throttle_upkeep(caller.identity, "subscriptions")
    uris = _subscribed(session)
    if uri not in uris:
        if len(uris) >= MAX_SUBSCRIPTIONS:
            raise InvalidParams(f"A session has at most {MAX_SUBSCRIPTIONS} subscriptions.")
        Subscription.objects.create(session=session, uri=uri)
    bus.publish(topic_of(session), {"subscribe": uri})


def unsubscribe(session: Session, uri: str) -> None:
    if uri in _subscribed(session):
        primary(Subscription).filter(session=session, uri=uri).delete()
        bus.publish(topic_of(session), {"unsubscribe": uri})


def readable(caller: Caller, uris: list[str]) -> list[str]:
    """A session's subscriptions are rows. Those of a listen request come with it."""
    wanted = _subscribed(caller.session) if caller.session else uris
    return sorted(filter(Gate(caller).can_read, set(wanted)))


def _subscribed(session: Session) -> list[str]:
    return list(primary(Subscription).filter(session=session).values_list("uri", flat=True))
