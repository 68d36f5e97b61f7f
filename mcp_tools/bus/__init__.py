"""How workers tell each other things. Delivery is best effort, so what matters is also a row.

Each process has one receiver thread, which runs only while something in the process listens.
A tenant that has our tables in its own schema has its own topics.
"""

import asyncio
import json
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Protocol, cast

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from mcp_tools import tenants
from mcp_tools.conf import get_settings
from mcp_tools.database.rows import digest
from mcp_tools.protocol import JSON
from mcp_tools.threads.coroutines import running_loop

LINGER = 3  # Seconds that the receiver outlives its last listener, in case another follows.

logger = logging.getLogger("mcp_tools.bus")

Callback = Callable[[JSON], None]


class Backend(Protocol):
    def send(self, topic: str, payload: str) -> None: ...
    def receive(self, receiver: "Receiver") -> None:
        """Deliver messages while the receiver is wanted. If this raises, it is called again."""


_lock = threading.Lock()
_listeners: dict[str, dict[Callback, asyncio.AbstractEventLoop | None]] = {}
_listening: Counter[str] = Counter()  # By source.
_receiver: "Receiver | None" = None


def publish(topic: str, payload: JSON) -> None:
    """Send to the topic's listeners on every worker, this one included."""
    try:
        _backend().send(_in_tenant(topic), json.dumps(payload))
    except Exception:
        logger.exception("Could not publish a message on the bus.")


def publish_on_commit(topic: str, payload: JSON, using: str | None = None) -> None:
    """Without `using`, it waits for whichever transaction is open."""
    opened = [each.alias for each in connections.all(initialized_only=True) if each.in_atomic_block]
    using = using or (DEFAULT_DB_ALIAS if DEFAULT_DB_ALIAS in opened else next(iter(opened), None))
    if using:
        transaction.on_commit(tenants.bound(lambda: publish(topic, payload)), using)
    else:
        publish(topic, payload)


def deliver(topic: str, payload: JSON) -> None:
    """Hand a message to this process's listeners, each on its own event loop if it has one."""
    _deliver(_in_tenant(topic), payload)


def _deliver(topic: str, payload: JSON) -> None:
    by_loop: dict[asyncio.AbstractEventLoop | None, list[Callback]] = {}
    with _lock:
        for callback, loop in _listeners.get(topic, {}).items():
            by_loop.setdefault(loop, []).append(callback)
    for loop, callbacks in by_loop.items():
        if loop is None:
            _call_each(callbacks, payload)
            continue
        with suppress(RuntimeError):  # It has just closed.
            loop.call_soon_threadsafe(_call_each, callbacks, payload)


class Listener:
    """A context that is cheap, and hears this process at once. For the others, see start()."""

    __slots__ = ("_callback", "_source", "_topic")

    def __init__(self, topic: str, callback: Callback) -> None:
        self._topic, self._callback, self._source = _in_tenant(topic), callback, _source()

    def __enter__(self) -> None:
        with _lock:
            _listeners.setdefault(self._topic, {})[self._callback] = running_loop()
            _listening[self._source] += 1

    def __exit__(self, *error: object) -> None:
        with _lock:
            del _listeners[self._topic][self._callback]
            if not _listeners[self._topic]:
                del _listeners[self._topic]
            _listening[self._source] -= 1


def start() -> Future[None]:
    """Done once messages from other workers are arriving, or the first attempt has failed."""
    global _receiver
    name = _source()
    with _lock:
        if _receiver is None:
            _receiver = Receiver()
            threading.Thread(target=_receiver.run, name="mcp-bus", daemon=True).start()
        return _receiver.sources.setdefault(name, Source(tenants.active())).started


async def connect() -> None:
    if not (started := start()).done():
        await asyncio.shield(asyncio.wrap_future(started))


@dataclass
class Source:
    """Somewhere that messages come from. There is more than one only if tenants have tables."""

    tenant: Any
    started: Future[None] = field(default_factory=Future)
    memory: dict[str, Any] = field(default_factory=dict)  # The backend's own, between attempts.
    last_wanted: float = field(default_factory=time.monotonic)


class Receiver:
    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        self._failing = False

    def run(self) -> None:
        while self.wanted():
            try:
                _backend().receive(self)
            except Exception:
                if not self._failing:
                    logger.exception("The bus is unreachable. Retrying until it is back.")
                self.connected(self.wanted())
                self._failing = True
                time.sleep(0.5)

    def connected(self, sources: list[Source]) -> None:
        self._failing = False
        for source in sources:
            if not source.started.done():
                source.started.set_result(None)

    def deliver(self, topic: str, payload: str) -> None:
        _deliver(topic, json.loads(payload))

    def wanted(self) -> list[Source]:
        """Once there are none, this receiver has ended."""
        global _receiver
        with _lock:
            now = time.monotonic()
            for name, source in list(self.sources.items()):
                if _listening[name] or not source.started.done():
                    source.last_wanted = now
                elif now - source.last_wanted > LINGER:
                    del self.sources[name]
            if _receiver is self and not self.sources:
                _receiver = None
            return list(self.sources.values())


def _source() -> str:
    return tenants.home() if get_settings().BUS == "database" else ""


def _in_tenant(topic: str) -> str:
    # A schema's whole name might not fit in the column.
    return f"{digest(home)[:20]}:{topic}" if (home := tenants.home()) else topic


def _backend() -> Backend:
    return cast(Backend, import_module(f"mcp_tools.bus.{get_settings().BUS}"))


def _call_each(callbacks: list[Callback], payload: JSON) -> None:
    for callback in callbacks:
        callback(payload)
