"""A read keeps nothing: whatever it writes is rolled back, unless that is only bookkeeping.

The transaction begins at the first write, so that an honest read has none.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import Any

from django.apps import apps
from django.db import transaction
from django.db.models import DateTimeField, F, IntegerField
from django.db.transaction import TransactionManagementError

from mcp_tools.changes.data import FieldChange, RowChange, find_model
from mcp_tools.changes.recorder import Recorder
from mcp_tools.conf import get_settings
from mcp_tools.database import watcher
from mcp_tools.database.transactions import Transaction, configured
from mcp_tools.database.watcher import Statement
from mcp_tools.exceptions import ToolError
from mcp_tools.models import AccessToken, ToolSetting
from mcp_tools.models.audit import Action

NOTHING_KEPT = "Nothing was kept."  # How the log's account of a read that wrote begins.
ADVICE = (  # For staff, who read the log.
    "If that is only bookkeeping, list it in MCP_TOOLS['BOOKKEEPING']. Otherwise, make it a tool "
    "that writes, by setting Read-only to No on its page."
)
RAW_SQL = "rows by raw SQL"

_BOOKKEEPING_APPS = {"contenttypes", "mcp_tools", "sessions"}
_BOOKKEEPING_BASES = {
    "django.contrib.sessions.base_session.AbstractBaseSession",
    "wagtail.images.models.AbstractRendition",  # Rolling one back would leave its file behind.
}
_COUNTS_VIEWS = re.compile(r"views|(?:view|hit)s?_count|num_(?:\w+_)?(?:views|hits)")
_OVERWRITES = re.compile(r"\b(?:DO UPDATE|KEY UPDATE|OR REPLACE)\b", re.IGNORECASE)
_TEMPORARY = re.compile(r'\s*CREATE\s+TEMP\w*\s+\w+\s+(?:IF NOT EXISTS\s+)?["`]?(\w+)', re.I)
_LOCKS = re.compile(r"\bFOR (?:NO KEY |KEY )?(?:UPDATE|SHARE)\b", re.IGNORECASE)
_CALLS = re.compile(r"\w\(|\bINTO\b", re.IGNORECASE)

_scope: ContextVar["_Scope | None"] = ContextVar("read_only_scope", default=None)


class ReadWrote(ToolError):
    """A read changed rows that were there, so its result would be false."""


class _Findings:
    """What one read tried to keep, in all its scopes.

    They do not refer to the guard itself, or all that a call holds would wait for the collector.
    """

    def __init__(self, give_up: Callable[[], bool]) -> None:
        self.give_up = give_up
        self.created: set[str] = set()  # The labels of models.
        self.created_keys: set[str] = set()  # The primary keys of their rows.
        self.changed: set[str] = set()  # Those of models, or of their fields.
        self.temporary: set[str] = set()  # The tables that it has made for its own use.

    def refusal(self) -> ToolError:
        what = _listed(self.changed | self.created)
        return ReadWrote(f"{NOTHING_KEPT} This may only read, but it changed {what}.")


class Guard:
    """Stands over one read, and notes what it tried to keep."""

    def __init__(self, give_up: Callable[[], bool], *, is_async: bool) -> None:
        self._findings, self._is_async = _Findings(give_up), is_async
        self._outermost = _Scope(self._findings)
        self.transaction = self._outermost.transaction

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _within(self._outermost), watcher.listening(self._listen, is_async=self._is_async):
            yield

    def end(self, *, has_failed: bool = False) -> None:
        self._outermost.end(has_failed)

    def verdict(self) -> str:
        """What to tell the caller beside the result. Raises ToolError if that would be false."""
        if self._findings.changed:
            raise self._findings.refusal()
        if created := self._findings.created:
            return f"{NOTHING_KEPT} This read added {_listed(created)}, which was undone."
        return ""

    def _listen(self, statement: Statement, run: Callable[[], Any]) -> Any:
        scope = _scope.get()
        return scope.listen(statement, run) if scope and scope.findings is self._findings else run()


@contextmanager
def paused() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """For the site's middleware, whose writes are its own affair. It yields the way to resume."""
    if (outer := _scope.get()) is None:
        yield nullcontext
        return

    @contextmanager
    def resumed() -> Iterator[None]:
        scope, has_failed = _Scope(outer.findings), True
        with _within(scope):
            try:
                yield
                has_failed = False
            finally:
                scope.end(has_failed)

    with _within(None):
        yield resumed


def undone_keys() -> set[str]:
    """The primary keys of the rows that the running read's site passes added, and then lost."""
    return scope.findings.created_keys if (scope := _scope.get()) else set()


def is_bookkeeping(model: Any, field: Any = None) -> bool:
    """Whether a read may write to this model, or else to this field of it."""
    meta, names = model._meta, []
    if field is not None:
        if isinstance(field, DateTimeField) and field.name.startswith("last_"):
            return True
        names.append(f"{meta.label_lower}.{field.name.lower()}")
    names += [meta.app_label.lower(), meta.label_lower]
    patterns = map(str.lower, get_settings().BOOKKEEPING)
    if any(fnmatchcase(name, pattern) for pattern in patterns for name in names):
        return True
    if meta.app_label in _BOOKKEEPING_APPS:
        return not issubclass(model, AccessToken | ToolSetting)  # These give rights.
    return any(f"{base.__module__}.{base.__name__}" in _BOOKKEEPING_BASES for base in model.__mro__)


def counts_views(field: Any) -> bool:
    """Whether a read may add one to this field. It may be a quota, so nothing else is allowed."""
    return isinstance(field, IntegerField) and bool(_COUNTS_VIEWS.fullmatch(field.name))


class _Scope:
    """A stretch of a read with no middleware in it, whose writes stand or fall together."""

    def __init__(self, findings: _Findings) -> None:
        self.findings = findings
        self.transaction = Transaction(configured(), findings.give_up)
        self._recorder: Recorder | None = None
        self._overwritten: set[str] = set()  # Labels, for the writes that cannot be listed.
        self._viewed: list[tuple[RowChange, str]] = []  # With the field that counted the view.
        self._has_bookkeeping = self._is_in_doubt = self._has_ended = False

    def listen(self, statement: Statement, run: Callable[[], Any]) -> Any:
        if statement.commits and (statement.is_write or self.transaction.has_begun):
            raise self._refusal()
        if statement.verb in watcher.PROCEDURES and not self._has_ended:
            return self._call_function(statement, run)
        if statement.is_write:
            return self._write(statement, run)
        if statement.savepoint:
            self.transaction.include(statement)
            return self._recorder.listen(statement, run) if self._recorder else run()
        if _may_call_a_function(statement) and not self._has_ended:
            return self._call_function(statement, run)
        return run()

    def end(self, has_failed: bool) -> None:
        self._has_ended = True
        self.transaction.close(will_commit=False)
        try:
            if self.transaction.has_begun and self._may_commit() and not has_failed:
                self.transaction.commit()
                return
        finally:
            self.transaction.roll_back()
        if self._viewed and not (has_failed or self.findings.changed):
            self._count_again()

    def _count_again(self) -> None:
        """The result is still given, so a view that was undone with a new row would be free."""
        with watcher.only():
            for row, name in self._viewed:
                rows = apps.get_model(row["model"])._base_manager.using(row["database"])
                rows.filter(pk=row["pk"]).update(**{name: F(name) + 1})

    def _write(self, statement: Statement, run: Callable[[], Any]) -> Any:
        model, findings = statement.model, self.findings
        if statement.is_for_a_cache or (model and is_bookkeeping(model)):
            self._has_bookkeeping = True
            return run()
        if made := _TEMPORARY.match(statement.sql):
            findings.temporary.add(made[1].lower())
        if not model and findings.temporary & set(re.findall(r"\w+", statement.sql.lower())[:8]):
            return run()
        if statement.verb in watcher.OTHER_WRITES:  # MySQL would commit it at once.
            raise self._refusal()
        if self._has_ended:
            raise TransactionManagementError("The read has ended, and keeps no writes.")
        self.transaction.include(statement)
        if statement.verb != "INSERT" or statement.verbs or _OVERWRITES.search(statement.sql):
            self._overwritten.add(model._meta.label if model else "")
        self._recorder = self._recorder or Recorder(records=lambda model: True)
        return self._recorder.listen(statement, run)

    def _call_function(self, statement: Statement, run: Callable[[], Any]) -> Any:
        """Only the database knows whether a procedure, or a function in a raw SELECT, writes."""
        connection = statement.connection
        self.transaction.include(statement)
        if connection.vendor != "postgresql" or _LOCKS.search(statement.sql):
            self._is_in_doubt = True
            return run()
        # It has none yet if this is a thread that the read's transaction cannot follow.
        with nullcontext() if connection.in_atomic_block else transaction.atomic(connection.alias):
            had_written, result = _has_written(connection), run()
            if not had_written and _has_written(connection):
                raise self._refusal()
        return result

    def _refusal(self) -> ToolError:
        self.findings.changed.add(RAW_SQL)
        return self.findings.refusal()

    def _may_commit(self) -> bool:
        """Note what was written. Rows that another scope added were undone with that scope."""
        findings, is_clean = self.findings, not self._is_in_doubt or self._has_bookkeeping
        if self._recorder:
            changes = self._recorder.changes()
            for row in changes["rows"]:
                is_clean &= self._note(row)
            for label in (each["model"] for each in changes["unlisted"]):
                kind = findings.changed if label in self._overwritten else findings.created
                kind.add(label or RAW_SQL)
                is_clean = False
        return is_clean and not findings.changed

    def _note(self, row: RowChange) -> bool:
        """False for a row that was saved as it was, which changes only its auto_now fields."""
        label, model = row["model"], find_model(row["model"])
        if row["action"] == Action.CREATED:
            self.findings.created.add(label)
            self.findings.created_keys.add(str(row["pk"]))
            return False
        if row["action"] != Action.UPDATED or model is None:
            self.findings.changed.add(label)
            return False
        fields = [model._meta.get_field(each["name"]) for each in row["fields"]]
        counters = [each["name"] for each in row["fields"] if _is_one_more_view(model, each)]
        self._viewed += [(row, name) for name in counters]
        others = [f for f in fields if not (f.name in counters or is_bookkeeping(model, f))]
        self.findings.changed |= {
            f"{label}.{field.name}" for field in others if not getattr(field, "auto_now", False)
        }
        return len(others) < len(fields)


def _is_one_more_view(model: Any, change: FieldChange) -> bool:
    if model._meta.is_composite_pk or not counts_views(model._meta.get_field(change["name"])):
        return False
    return isinstance(old := change.get("old"), int) and change.get("new") == old + 1


@contextmanager
def _within(scope: _Scope | None) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def _may_call_a_function(statement: Statement) -> bool:
    """SQLite has no stored functions."""
    if statement.connection.vendor == "sqlite" or statement.verb not in ("SELECT", "WITH"):
        return False
    return statement.compiler is None and bool(_CALLS.search(statement.sql))


def _has_written(connection: Any) -> bool:
    with connection.wrap_database_errors, connection.connection.cursor() as cursor:
        cursor.execute("SELECT pg_current_xact_id_if_assigned() IS NOT NULL")
        return bool(cursor.fetchone()[0])


def _listed(labels: set[str]) -> str:
    return ", ".join(sorted(labels))
