"""How workers tell each other things. Delivery is best effort, so what matters is also a row.

Each process has one receiver thread, which runs only while something in the process listens.
"""

import asyncio
import json
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from typing import Any, Protocol, cast

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from mcp_tools.conf import get_settings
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
_receiver: "Receiver | None" = None


def publish(topic: str, payload: JSON) -> None:
    """Send to the topic's listeners on every worker, this one included."""
    try:
        _backend().send(topic, json.dumps(payload))
    except Exception:
        logger.exception("Could not publish a message on the bus.")


def publish_on_commit(topic: str, payload: JSON, using: str | None = None) -> None:
    """Without `using`, it waits for whichever transaction is open."""
    opened = [each.alias for each in connections.all(initialized_only=True) if each.in_atomic_block]
    using = using or (DEFAULT_DB_ALIAS if DEFAULT_DB_ALIAS in opened else next(iter(opened), None))
    if using:
        transaction.on_commit(lambda: publish(topic, payload), using)
    else:
        publish(topic, payload)


def deliver(topic: str, payload: JSON) -> None:
    """Hand a message to this process's listeners, each on its own event loop if it has one."""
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

    __slots__ = ("_callback", "_topic")

    def __init__(self, topic: str, callback: Callback) -> None:
        self._topic, self._callback = topic, callback

    def __enter__(self) -> None:
        with _lock:
            _listeners.setdefault(self._topic, {})[self._callback] = running_loop()

    def __exit__(self, *error: object) -> None:
        with _lock:
            del _listeners[self._topic][self._callback]
            if not _listeners[self._topic]:
                del _listeners[self._topic]


def start() -> Future[None]:
    """Done once messages from other workers are arriving, or the first attempt has failed."""
    global _receiver
    with _lock:
        if _receiver is None:
            _receiver = Receiver()
            threading.Thread(target=_receiver.run, name="mcp-bus", daemon=True).start()
        return _receiver.started


async def connect() -> None:
    if not (started := start()).done():
        await asyncio.shield(asyncio.wrap_future(started))


class Receiver:
    def __init__(self) -> None:
        self.started: Future[None] = Future()
        self.memory: dict[str, Any] = {}  # The backend's own, kept from one attempt to the next.
        self._failing = False
        self._last_wanted = time.monotonic()

    def run(self) -> None:
        while self.is_wanted():
            try:
                _backend().receive(self)
            except Exception:
                if not self._failing:
                    logger.exception("The bus is unreachable. Retrying until it is back.")
                self.connected()
                self._failing = True
                time.sleep(0.5)

    def connected(self) -> None:
        self._failing = False
        if not self.started.done():
            self.started.set_result(None)

    def deliver(self, topic: str, payload: str) -> None:
        deliver(topic, json.loads(payload))

    def is_wanted(self) -> bool:
        global _receiver
        with _lock:
            if _listeners:
                self._last_wanted = time.monotonic()
            elif _receiver is self and time.monotonic() - self._last_wanted > LINGER:
                _receiver = None
            return _receiver is self


def _backend() -> Backend:
    return cast(Backend, import_module(f"mcp_tools.bus.{get_settings().BUS}"))


def _call_each(callbacks: list[Callback], payload: JSON) -> None:
    for callback in callbacks:
        callback(payload)
