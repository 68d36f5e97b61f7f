"""The statement watcher: it shows the SQL that some code runs to that code's listeners alone.

A listener is called as listener(statement, run), and must call run() to let the statement through.
The one that began to listen first is outermost.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any
from weakref import WeakSet

from django.apps import apps
from django.conf import settings
from django.core.signals import setting_changed
from django.db import connections
from django.db.backends.signals import connection_created
from django.dispatch import receiver
from django.utils.functional import cached_property

from mcp_tools.database.internals import running_compiler

ROW_VERBS = frozenset({"INSERT", "UPDATE", "DELETE", "REPLACE", "MERGE"})
OTHER_WRITES = frozenset({"ALTER", "CALL", "CREATE", "DO", "DROP", "TRUNCATE"})

_VERB = re.compile(r"(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*+(\w*)", re.DOTALL)
_TARGET = re.compile(
    r"""\b(?:INTO | DELETE\s+FROM | TRUNCATE(?:\s+TABLE)?
    | (?<!FOR\ )(?<!KEY\ )UPDATE(?:\s+OR\s+\w+)?)
    (?:\s+ONLY)? \s+ (?:["`]?\w+["`]?\.)? ["`]?(\w+)""",
    re.IGNORECASE | re.VERBOSE,
)
_LITERAL = re.compile(r"'[^']*'")
_SAVEPOINT = re.compile(r"\s*(?:RELEASE|ROLLBACK TO)?\s*SAVEPOINT\s+(\S+)", re.IGNORECASE)


class Statement:
    """One piece of SQL that is about to run."""

    def __init__(self, sql: Any, params: Any, many: bool, context: dict[str, Any]) -> None:
        self.connection, self.cursor = context["connection"], context["cursor"]
        self.sql, self.params, self.many = _text(sql, self.connection), params, many
        match = _VERB.match(self.sql)
        self.verb = match[1].upper() if match else ""

    @property
    def is_write(self) -> bool:
        verb = self.verb
        return verb in ROW_VERBS or verb in OTHER_WRITES or (verb == "WITH" and bool(self.table))

    @cached_property
    def savepoint(self) -> str:
        """The name of the one that it makes, releases or rolls back to, which its verb tells."""
        return match[1] if (match := _SAVEPOINT.match(self.sql)) else ""

    @cached_property
    def compiler(self) -> Any:
        """The ORM's, or None for raw SQL. It knows the same for every database, unlike the text."""
        return running_compiler(self.verb, self.sql)

    @cached_property
    def table(self) -> str:
        """The name of the one that it writes to, if that can be told."""
        if self.compiler is not None:
            return str(self.compiler.query.model._meta.db_table)
        return match[1] if (match := _TARGET.search(_LITERAL.sub("", self.sql))) else ""

    @cached_property
    def model(self) -> Any:
        """The concrete one that it writes to, or None."""
        if self.compiler is not None:
            return self.compiler.query.model._meta.concrete_model
        return _model_named(self.table.lower())

    @property
    def is_for_a_cache(self) -> bool:
        """Django's database cache writes with raw SQL, to a table that has no model."""
        caches = settings.CACHES.values()
        return bool(self.table) and any(each.get("LOCATION") == self.table for each in caches)


Listener = Callable[[Statement, Callable[[], Any]], Any]

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())
_opened: WeakSet[Any] = WeakSet()
_lock = threading.Lock()
_is_on_every_thread = False


@contextmanager
def listening(listener: Listener, *, is_async: bool = False) -> Iterator[None]:
    """With `is_async`, it follows sync_to_async() to other threads.

    A task that the code leaves running keeps its listeners, and they may be called after the end.
    """
    if is_async:
        _attach_to_every_thread()
    attached = [] if _is_on_every_thread and is_async else list(filter(_attach, connections.all()))
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)
        with _lock:
            if not _is_on_every_thread:
                for connection in attached:
                    connection.execute_wrappers.remove(_dispatch)


@contextmanager
def only(*listeners: Listener) -> Iterator[None]:
    """Hide what runs in here from every other listener."""
    token = _listeners.set(listeners)
    try:
        yield
    finally:
        _listeners.reset(token)


def _dispatch(execute: Callable[..., Any], *query: Any) -> Any:
    if not (listeners := _listeners.get()):
        return execute(*query)
    statement, run = Statement(*query), partial(execute, *query)
    for listener in reversed(listeners):
        run = partial(listener, statement, run)
    return run()


def _text(sql: Any, connection: Any) -> str:
    if isinstance(sql, bytes):
        return sql.decode(errors="replace")
    # Composed with psycopg.sql.
    return str(sql.as_string(connection.connection) if hasattr(sql, "as_string") else sql)


@lru_cache(256)
def _model_named(table: str) -> Any:
    for model in apps.get_models(include_auto_created=True):
        if model._meta.db_table.lower() == table:
            return model._meta.concrete_model
    return None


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


@receiver(setting_changed)
def _forget(**kwargs: Any) -> None:
    _model_named.cache_clear()
