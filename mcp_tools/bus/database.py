"""The default bus: a table that each listening process polls."""

import time
from typing import TYPE_CHECKING

from django.db import connections

from mcp_tools.models import Event
from mcp_tools.models.base import primary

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
        if not receiver.memory:
            old = primary(Event).values_list("pk", flat=True)
            receiver.memory.update(cursor=0, seen=dict.fromkeys(old, time.monotonic()))
        while receiver.is_wanted():
            _poll(receiver)
            receiver.connected()
            time.sleep(POLL_INTERVAL)
    finally:
        connections.close_all()


def _poll(receiver: "Receiver") -> None:
    seen: dict[int, float] = receiver.memory["seen"]
    rows = primary(Event).filter(pk__gt=receiver.memory["cursor"]).order_by("pk")
    now = time.monotonic()
    if fresh := [pk for pk in rows.values_list("pk", flat=True) if pk not in seen]:
        for pk, topic, payload in rows.filter(pk__gte=fresh[0]).values_list(
            "pk", "topic", "payload"
        ):
            if pk not in seen:
                seen[pk] = now
                receiver.deliver(topic, payload)
    if cursor := max((pk for pk, when in seen.items() if now - when > TRAIL), default=0):
        receiver.memory.update(cursor=cursor, seen={pk: seen[pk] for pk in seen if pk > cursor})
