"""The statement watcher: it shows the SQL that some code runs to that code's listeners alone.

A listener is called as listener(statement, run), and must call run() to let the statement through.
The one that began to listen first is outermost.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any, TypeVar
from weakref import WeakSet

from django.apps import apps
from django.conf import settings
from django.core.signals import setting_changed
from django.db import connections
from django.db.backends.signals import connection_created
from django.dispatch import receiver
from django.utils.functional import cached_property

from mcp_tools.database.internals import running_compiler

T = TypeVar("T")

ROW_VERBS = frozenset({"INSERT", "UPDATE", "DELETE", "REPLACE", "MERGE"})
OTHER_WRITES = frozenset({"ALTER", "COPY", "CREATE", "DROP", "GRANT", "LOAD", "RENAME", "TRUNCATE"})
PROCEDURES = frozenset({"CALL", "DO"})  # Only the database knows what these write.
_WRITES = ROW_VERBS | OTHER_WRITES | PROCEDURES

_VERB = re.compile(r"(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*+(\w*)", re.DOTALL)
_TARGET = re.compile(
    r"""\b(?:INTO | DELETE\s+FROM | TRUNCATE(?:\s+TABLE)?
    | (?<!FOR\ )(?<!KEY\ )UPDATE(?:\s+OR\s+\w+)?)
    (?:\s+ONLY)? \s+ (?:["`]?\w+["`]?\.)? ["`]?(\w+)""",
    re.IGNORECASE | re.VERBOSE,
)
_LITERAL = re.compile(r"'[^']*'|\$(\w*)\$.*?\$\1\$|--[^\n]*|/\*.*?\*/", re.DOTALL)
_COPY_OUT = re.compile(r"\bTO\s+STDOUT\b", re.IGNORECASE)
# A cursor's other ways to run SQL, which pass no execute wrapper, and what each amounts to.
_OTHER_METHODS = {
    "callproc": "CALL {}",
    "copy": "{}",
    "copy_expert": "{}",
    "copy_from": "COPY",
    "executescript": "COMMIT; {}",
}
_SAVEPOINT = re.compile(r"\s*(?:RELEASE|ROLLBACK TO)?\s*SAVEPOINT\s+(\S+)", re.IGNORECASE)


class Statement:
    """One piece of SQL that is about to run."""

    def __init__(self, sql: Any, params: Any, many: bool, context: dict[str, Any]) -> None:
        self.connection, self.cursor = context["connection"], context["cursor"]
        self.sql, self.params, self.many = _text(sql, self.connection), params, many
        self.verb, self.verbs = _verb_of(self.sql), set[str]()
        if ";" in self.sql and len(parts := _parts_of(self.sql)) > 1:
            self.verbs = set(map(_verb_of, parts))  # Of several statements in one.
            self.verb = min(self.verbs & _WRITES, default=self.verb)
        if self.verb == "COPY" and _COPY_OUT.search(self.sql):
            self.verb = "SELECT"

    @property
    def is_write(self) -> bool:
        return self.verb in _WRITES or (self.verb in ("WITH", "EXPLAIN") and bool(self.table))

    @property
    def commits(self) -> bool:
        return not {"COMMIT", "END"}.isdisjoint([self.verb, *self.verbs])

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
        match = None if self.verbs else _TARGET.search(_LITERAL.sub(" ", self.sql))
        return match[1] if match else ""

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
                    _detach(connection)


def refusing_queries() -> AbstractContextManager[None]:
    """For describing the site. One schema serves every caller, so none of it may come from rows."""

    def refuse(statement: Statement, run: Callable[[], Any]) -> Any:
        raise RuntimeError("No query is made to describe this.")

    return listening(refuse)


def without_queries(work: Callable[[], T]) -> T | None:
    """None if it needs the database, or fails for another reason, such as having no real user."""
    try:
        with refusing_queries():
            return work()
    except Exception:
        return None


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


def _verb_of(sql: str) -> str:
    return match[1].upper() if (match := _VERB.match(sql)) else ""


def _parts_of(sql: str) -> list[str]:
    return [part for part in _LITERAL.sub(" ", sql).split(";") if part.strip()]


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
    for name in ("make_cursor", "make_debug_cursor"):
        vars(connection).setdefault(name, partial(_make_cursor, connection, name))
    return True


def _detach(connection: Any) -> None:
    connection.execute_wrappers.remove(_dispatch)
    for name in ("make_cursor", "make_debug_cursor"):
        if getattr(vars(connection).get(name), "func", None) is _make_cursor:
            del vars(connection)[name]


def _make_cursor(connection: Any, name: str, raw: Any) -> Any:
    cursor = getattr(type(connection), name)(connection, raw)
    if _listeners.get():
        cursor.__class__ = _watched_cursor(type(cursor), type(raw))  # type: ignore[arg-type]
    return cursor


@cache
def _watched_cursor(wrapper: type, raw: type) -> type:
    def method(name: str) -> Callable[..., Any]:
        def call(cursor: Any, sql: Any, *args: Any, **kwargs: Any) -> Any:
            own = getattr(wrapper, name, None)
            real = partial(own, cursor) if own else getattr(cursor.cursor, name)
            text = _OTHER_METHODS[name].format(_text(sql, cursor.db))
            context = {"connection": cursor.db, "cursor": cursor}
            return _dispatch(lambda *_: real(sql, *args, **kwargs), text, None, False, context)

        return call

    methods = {name: method(name) for name in _OTHER_METHODS if hasattr(raw, name)}
    return type(wrapper.__name__, (wrapper,), methods)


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
