"""Showing the statements that some code runs to its watchers, and to no one else's."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakSet

from django.db import connections
from django.db.backends.signals import connection_created
from django.dispatch import receiver

Watcher = Callable[..., Any]  # In the shape of Django's execute wrappers.

_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())
_opened: WeakSet[Any] = WeakSet()
_lock = threading.Lock()
_is_on_every_thread = False


class Watch:
    """It lasts until close(), which must be called in the same context."""

    def __init__(self, watcher: Watcher, *, is_async: bool) -> None:
        if is_async:
            _attach_to_every_thread()
        self._attached = [] if is_async else list(filter(_attach, connections.all()))
        self._token = _watchers.set((*_watchers.get(), watcher))

    def close(self) -> None:
        _watchers.reset(self._token)
        with _lock:
            if not _is_on_every_thread:
                for connection in self._attached:
                    connection.execute_wrappers.remove(_dispatch)


@contextmanager
def only(*watchers: Watcher) -> Iterator[None]:
    token = _watchers.set(watchers)
    try:
        yield
    finally:
        _watchers.reset(token)


def _dispatch(execute: Callable[..., Any], *statement: Any) -> Any:
    for watcher in _watchers.get():
        execute = partial(watcher, execute)
    return execute(*statement)


def _attach(connection: Any) -> bool:
    if _dispatch in connection.execute_wrappers:
        return False
    # First, since execute_wrapper() takes off whichever is last.
    connection.execute_wrappers.insert(0, _dispatch)
    return True


def _attach_to_every_thread() -> None:
    """A coroutine's queries may run on any thread, and only its context follows them there."""
    global _is_on_every_thread
    with _lock:
        if not _is_on_every_thread:
            _is_on_every_thread = True
            for connection in _opened:
                _attach(connection)


@receiver(connection_created)
def _note(*, connection: Any, **kwargs: Any) -> None:
    with _lock:
        _opened.add(connection)
        if _is_on_every_thread:
            _attach(connection)
