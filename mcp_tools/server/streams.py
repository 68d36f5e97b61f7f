"""Streams of change notifications: subscriptions/listen, and a session's own stream."""

import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import nullcontext
from functools import partial

from mcp_tools import bus, tenants
from mcp_tools.calls import catalog, limits
from mcp_tools.calls.callers import Caller, key_of
from mcp_tools.models import Session
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidParams
from mcp_tools.protocol.messages import Request, encode_request, optional
from mcp_tools.server.notifications import TOOLS_CHANGED, registry_topic
from mcp_tools.server.tasks import TaskWatch
from mcp_tools.server.transports import Outbox
from mcp_tools.sessions import MAX_SUBSCRIPTIONS, credential_topic, readable, topic_of
from mcp_tools.threads.pool import on_pool
from mcp_tools.threads.timers import Alarm

RECHECK_INTERVAL = 45  # So that a stream ends within a minute of losing its right to exist.

_LISTS = {
    f"{kind}ListChanged": f"notifications/{kind}/list_changed"
    for kind in ("tools", "prompts", "resources")
}


class Stream:
    """Made on a thread, where it may query. Then it only waits, and holds no thread."""

    _tasks: TaskWatch | None = None

    def __init__(
        self, caller: Caller, outbox: Outbox, methods: Collection[str], uris: list[str], meta: JSON
    ) -> None:
        self._caller, self._outbox, self._methods, self._meta = caller, outbox, methods, meta
        self._uris = readable(caller, uris)
        self._opened_at, self._tenant = time.time(), tenants.current()
        self._has_begun = self._has_ended = False
        self._alarm = Alarm()

    @classmethod
    def requested(cls, caller: Caller, outbox: Outbox, message: Request) -> "Stream":
        wanted = optional(message.params, "notifications", dict) or {}
        uris = optional(wanted, "resourceSubscriptions", list) or []
        if len(uris) > MAX_SUBSCRIPTIONS or not all(isinstance(uri, str) for uri in uris):
            raise InvalidParams(f"Subscribe to a list of at most {MAX_SUBSCRIPTIONS} URIs.")
        methods = [method for name, method in _LISTS.items() if wanted.get(name) is True]
        meta = {"_meta": {"io.modelcontextprotocol/subscriptionId": message.id}}
        stream = cls(caller, outbox, methods, uris, meta)
        if task_ids := optional(wanted, "taskIds", list):
            stream._tasks = TaskWatch(caller, task_ids)
        return stream

    @classmethod
    def of_session(cls, caller: Caller, outbox: Outbox) -> "Stream":
        caller.require_scope()
        limits.throttle_upkeep(caller.identity, "new streams")
        return cls(caller, outbox, _LISTS.values(), [], {})

    def refresh(self, caller: Caller) -> None:
        """On a thread: keep only what the caller, as they are now, may read."""
        caller.require_scope()
        self._uris = readable(caller, self._uris)
        if self._tasks:
            self._tasks.look(caller)

    async def serve(self, recheck: Callable[[], Awaitable[None]]) -> JSON:
        """Relay notifications until `recheck` raises or the stream is otherwise ended."""
        caller, session = self._caller, self._caller.session
        own = session and bus.Listener(topic_of(session), self._session_changed)
        self._alarm.set()
        with (
            limits.stream_slot(caller.identity),
            bus.Listener(registry_topic(caller.registry.key), self._relay),
            bus.Listener(credential_topic(key_of(caller.auth)), self._withdrawn),
            own or nullcontext(),
            self._tasks.listening(self._alarm.ring) if self._tasks else nullcontext(),
        ):
            await bus.connect()
            if session and caller.registry.resources:
                await recheck()  # It may have subscribed just before this stream began to listen.
            await self._begin(session)
            if self._tasks:
                self._alarm.ring()  # One may have changed before this stream began to listen.
            while not self._has_ended:
                await self._alarm.sleep(RECHECK_INTERVAL)
                self._alarm.set()  # Before the check, so that a ring during it is not lost.
                if not self._has_ended:
                    await recheck()
                    for task in self._tasks.take_news() if self._tasks else ():
                        self._send("notifications/tasks", task)
        return self.farewell

    @property
    def farewell(self) -> JSON:
        return self._meta

    async def _begin(self, session: Session | None) -> None:
        self._has_begun = True
        if session:
            # A session's message may go down only one stream, so this one replaces any other.
            opened = {"opened_at": self._opened_at}
            await on_pool(partial(bus.publish, topic_of(session), opened))
            self._outbox.open()
            return
        honoured: JSON = {name: True for name, method in _LISTS.items() if method in self._methods}
        if self._uris:
            honoured["resourceSubscriptions"] = self._uris
        if self._tasks:
            honoured["taskIds"] = self._tasks.ids
        self._send("notifications/subscriptions/acknowledged", {"notifications": honoured})

    def _relay(self, message: JSON) -> None:
        if message.get("tenant", self._tenant) != self._tenant:  # They share our tables, not data.
            return
        if message["method"] == TOOLS_CHANGED:
            catalog.invalidate()  # The client is about to list again, perhaps on this worker.
        wanted = message["method"] in self._methods or message["params"].get("uri") in self._uris
        # Nothing may precede the acknowledgement, or follow a withdrawal that came just before.
        if wanted and self._has_begun and not self._has_ended:
            self._send(message["method"], message["params"])

    def _session_changed(self, message: JSON) -> None:
        if "subscribe" in message:
            self._uris = sorted({*self._uris, message["subscribe"]})
        elif "unsubscribe" in message:
            self._uris = [uri for uri in self._uris if uri != message["unsubscribe"]]
        elif "ended" in message or message["opened_at"] > self._opened_at:
            self._end()

    def _withdrawn(self, message: JSON) -> None:
        if message["user"] not in (None, str(self._caller.request.user.pk)):
            return
        if message.get("recheck"):  # Only some of the client's tokens have ended.
            self._alarm.ring()
        else:
            self._end()

    def _send(self, method: str, params: JSON) -> None:
        message = encode_request(method, {**params, **self._meta})
        self._outbox.put(message)
        if not self._outbox.has_room_for(message):
            self._end()  # The client reconnects, and what was buffered for it is freed.

    def _end(self) -> None:
        self._has_ended = True
        self._alarm.ring()
