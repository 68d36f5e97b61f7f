"""Streams of change notifications: subscriptions/listen, and a session's own stream."""

import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial

from mcp_tools import bus
from mcp_tools.calls import catalog, limits
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.models import Session, Subscription
from mcp_tools.models.base import primary
from mcp_tools.models.transactions import writing
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidParams
from mcp_tools.protocol.messages import encode_request, optional
from mcp_tools.server.alarms import Alarm
from mcp_tools.server.hosts import on_pool
from mcp_tools.server.links import Link
from mcp_tools.server.notifications import TOOLS_CHANGED, registry_topic, session_topic

RECHECK_INTERVAL = 45  # So that a stream ends within a minute of losing its right to exist.
MAX_SUBSCRIPTIONS = 1_000
MAX_URI_LENGTH = 2_048

_LISTS = {
    f"{kind}ListChanged": f"notifications/{kind}/list_changed"
    for kind in ("tools", "prompts", "resources")
}


class Stream:
    """Made on a thread, where it may query. Then it only waits, and holds no thread."""

    def __init__(self, link: Link, methods: set[str], uris: list[str], meta: JSON) -> None:
        self._link, self._methods, self._meta = link, methods, meta
        self._uris = _readable(link.caller, uris)
        self._opened_at = time.time()
        self._has_begun = self._has_ended = False
        self._alarm = Alarm()

    @classmethod
    def requested(cls, link: Link) -> "Stream":
        wanted = optional(link.request.params, "notifications", dict) or {}
        uris = optional(wanted, "resourceSubscriptions", list) or []
        if len(uris) > MAX_SUBSCRIPTIONS or not all(isinstance(uri, str) for uri in uris):
            raise InvalidParams(f"Subscribe to a list of at most {MAX_SUBSCRIPTIONS} URIs.")
        methods = {method for name, method in _LISTS.items() if wanted.get(name) is True}
        meta = {"_meta": {"io.modelcontextprotocol/subscriptionId": link.request.id}}
        return cls(link, methods, uris, meta)

    @classmethod
    def of_session(cls, link: Link) -> "Stream":
        link.caller.require_scope()
        return cls(link, set(_LISTS.values()), [], {})

    def refresh(self, caller: Caller) -> None:
        """On a thread: keep only what the caller, as they are now, may read."""
        caller.require_scope()
        self._uris = _readable(caller, list(self._uris))

    async def serve(self, recheck: Callable[[], Awaitable[None]]) -> JSON:
        """Relay notifications until `recheck` raises or the stream is otherwise ended."""
        caller, session = self._link.caller, self._link.caller.session
        own = session and bus.Listener(session_topic(session), self._session_changed)
        with (
            limits.stream_slot(caller.identity),
            bus.Listener(registry_topic(caller.registry.key), self._relay),
            own or nullcontext(),
        ):
            await bus.connect()
            if session and caller.registry.resources:
                await recheck()  # It may have subscribed just before this stream began to listen.
            await self._begin(session)
            while not self._has_ended:
                await self._alarm.sleep(RECHECK_INTERVAL)
                if not self._has_ended:
                    await recheck()
        return self.farewell

    @property
    def farewell(self) -> JSON:
        return self._meta

    async def _begin(self, session: Session | None) -> None:
        self._has_begun = True
        if session:
            # A session's message may go down only one stream, so this one replaces any other.
            opened = {"opened_at": self._opened_at}
            await on_pool(partial(bus.publish, session_topic(session), opened))
            self._link.outbox.open()
            return
        honoured: JSON = {name: True for name, method in _LISTS.items() if method in self._methods}
        if self._uris:
            honoured["resourceSubscriptions"] = sorted(self._uris)
        self._send("notifications/subscriptions/acknowledged", {"notifications": honoured})

    def _relay(self, message: JSON) -> None:
        if message["method"] == TOOLS_CHANGED:
            catalog.invalidate()  # The client is about to list again, perhaps on this worker.
        wanted = message["method"] in self._methods or message["params"].get("uri") in self._uris
        if wanted and self._has_begun:  # Nothing may precede the acknowledgement.
            self._send(message["method"], message["params"])

    def _session_changed(self, message: JSON) -> None:
        if "subscribe" in message:
            self._uris.add(message["subscribe"])
        elif "unsubscribe" in message:
            self._uris.discard(message["unsubscribe"])
        elif "ended" in message or message["opened_at"] > self._opened_at:
            self._end()

    def _send(self, method: str, params: JSON) -> None:
        message = encode_request(method, {**params, **self._meta})
        self._link.outbox.put(message)
        if not self._link.outbox.has_room_for(message):
            self._end()  # The client reconnects, and what was buffered for it is freed.

    def _end(self) -> None:
        self._has_ended = True
        self._alarm.ring()


def subscribe(caller: Caller, session: Session, uri: str) -> None:
    if len(uri) > MAX_URI_LENGTH or not uri.isprintable():
        raise InvalidParams(f"A URI is at most {MAX_URI_LENGTH} printable characters.")
    Gate(caller).resource(uri)
    with writing(Subscription):
        uris = _subscribed(session)
        if uri not in uris:
            if len(uris) >= MAX_SUBSCRIPTIONS:
                raise InvalidParams(f"A session has at most {MAX_SUBSCRIPTIONS} subscriptions.")
            Subscription.objects.create(session=session, uri=uri)
    bus.publish(session_topic(session), {"subscribe": uri})


def unsubscribe(session: Session, uri: str) -> None:
    if uri in _subscribed(session):
        with writing(Subscription):
            primary(Subscription).filter(session=session, uri=uri).delete()
        bus.publish(session_topic(session), {"unsubscribe": uri})


def _subscribed(session: Session) -> list[str]:
    return list(primary(Subscription).filter(session=session).values_list("uri", flat=True))


def _readable(caller: Caller, uris: list[str]) -> set[str]:
    """A session's subscriptions are rows. Those of a listen request come with it."""
    wanted = _subscribed(caller.session) if caller.session else uris
    return set(filter(Gate(caller).can_read, wanted))
