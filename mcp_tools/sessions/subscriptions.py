"""The resources whose updates a session wants."""

from mcp_tools import bus
from mcp_tools.calls import limits
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.models import Session, Subscription
from mcp_tools.models.base import primary
from mcp_tools.protocol.errors import InvalidParams
from mcp_tools.sessions.store import topic_of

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
