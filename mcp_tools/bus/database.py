"""The default bus: a table that each listening process polls."""

import time
from typing import TYPE_CHECKING, Any

from django.db import ProgrammingError, connections

from mcp_tools import tenants
from mcp_tools.database.rows import primary
from mcp_tools.models import Event

if TYPE_CHECKING:
    from mcp_tools.bus import Receiver

POLL_INTERVAL = 0.2
LIFETIME = 120
# An insert that commits late can hold a lower id than rows already read. So the cursor trails
# this many seconds behind, and the rows above it are told apart by remembering their ids.
TRAIL = 30


def send(topic: str, payload: str) -> None:
    Event.add(LIFETIME, topic=topic, payload=payload)


def receive(receiver: "Receiver") -> None:
    try:
        while sources := receiver.wanted():
            failure = None
            for source in sources:
                try:
                    with tenants.activated(source.tenant):
                        _poll(receiver, source.memory)
                except ProgrammingError as error:  # One tenant's missing table stops no other's.
                    failure = error
            if failure:
                raise failure
            receiver.connected(sources)
            time.sleep(POLL_INTERVAL)
    finally:
        connections.close_all()


def _poll(receiver: "Receiver", memory: dict[str, Any]) -> None:
    if not memory:
        old = primary(Event).values_list("pk", flat=True)
        memory.update(cursor=0, seen=dict.fromkeys(old, time.monotonic()))
    seen: dict[int, float] = memory["seen"]
    rows = primary(Event).filter(pk__gt=memory["cursor"]).order_by("pk")
    now = time.monotonic()
    if fresh := [pk for pk in rows.values_list("pk", flat=True) if pk not in seen]:
        for pk, topic, payload in rows.filter(pk__gte=fresh[0]).values_list(
            "pk", "topic", "payload"
        ):
            if pk not in seen:
                seen[pk] = now
                receiver.deliver(topic, payload)
    if cursor := max((pk for pk, when in seen.items() if now - when > TRAIL), default=0):
        memory.update(cursor=cursor, seen={pk: seen[pk] for pk in seen if pk > cursor})
