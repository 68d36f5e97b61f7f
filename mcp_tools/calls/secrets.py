"""Noting the secrets that a call loads and stores, so that its result can be masked by value."""

import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from copy import copy
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

from django.apps import apps
from django.contrib.auth.base_user import AbstractBaseUser
from django.core.cache import caches
from django.core.exceptions import ValidationError
from django.db import connections, transaction
from django.db.models import CharField, JSONField, Model, TextField, UUIDField, Value
from django.db.models.signals import post_init
from django.db.models.sql import Query

from mcp_tools.changes.read_only import is_bookkeeping
from mcp_tools.database import watcher
from mcp_tools.secrets import policy
from mcp_tools.secrets.results import ResultMask, current_mask

MAX_LOOKED_UP = 5_000
BATCH = 500

_WORD = re.compile(r"[\w-]{16,}", re.ASCII)
_GENERATED = re.compile(  # Long and random, unlike a slug or a UUID.
    r"(?<![\w-])(?=[\w-]*[A-Z][\w-]*[a-z][\w-]*[A-Z]|[a-z]*\d[a-z\d]{20})[\w-]{24,200}", re.ASCII
)


class _Fields(NamedTuple):
    secret: list[Any]
    plain_keys: list[str]  # The names of those that only sound secret.
    json: list[Any]  # Those that may have secret keys.
    setting: tuple[Any, Any] | None  # A key, and the value of which it says whether it is secret.


def note_input(name: str, value: Any, *, is_password: bool = False) -> None:
    """An argument goes into a form that only the call has found. Until now, its log masked it."""
    if isinstance(mask := current_mask(), CallMask):
        if is_password and value not in (None, ""):
            mask.note(name, value)
        for tell in mask.logs:
            tell(name, value, is_password)


class CallMask(ResultMask):
    """A context manager around a call's validation and handler. It may be entered again.

    `loaded` are the rows that were read before the call began, such as its user.
    """

    def __init__(self, *loaded: Any) -> None:
        super().__init__()
        self._earlier, self._stack = loaded, ExitStack()
        self.cached: list[Any] = []  # What it has read from the site's caches.
        self.logs: list[Callable[[str, Any, bool], None]] = []  # Each is told of note_input().
        self.has_issued = False  # A credential, of which the site may store only a hash.

    def __enter__(self) -> None:
        with watcher.only():
            self.fields = _watched(policy.version())
        for row in self._earlier:
            if isinstance(row, Model):
                # A copy of request.user is the row itself, and no lazy object.
                for each in (copy(row), *row._state.fields_cache.values()):
                    self.note_row(each)
        for alias in caches:
            with suppress(Exception):  # One that cannot be set up gives nothing either.
                _tap_cache(caches[alias])
        self._stack.enter_context(self.active())
        self._stack.enter_context(watcher.listening(self._listen))

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def tell_logs_of(self, arguments: Any) -> None:
        """An argument with an ordinary name may have gone into a secret field, or matched one."""
        for secret in set(self.among(arguments)):
            for tell in self.logs:
                tell("", secret, True)

    def note_row(self, row: Any) -> None:
        if fields := self.fields.get(type(row)):
            self.plain_keys.update(fields.plain_keys)
            for field in fields.secret:
                self._note_value(field, row.__dict__.get(field.attname))
            for field in fields.json:
                self.note_json(row.__dict__.get(field.attname))
            if fields.setting:
                key, value = (row.__dict__.get(field.attname) for field in fields.setting)
                if policy.names_a_secret_setting(key):
                    self._note_setting("value", value)

    def look_up(self, text: str) -> None:
        """What came from a cache was loaded by another request, so the database is asked."""
        for word in _GENERATED.findall(text) if self.has_issued else ():
            self.note("", word)
        words = _WORD.findall(text) if self.cached else []
        if not (generated := {word for word in words if any(map(str.isdigit, word))}):
            return
        cached = b"".join(map(_pickled, self.cached))
        found = [word for word in islice(generated, MAX_LOOKED_UP) if word.encode() in cached]
        fields = {field for each in self.fields.values() for field in each.secret}
        with watcher.only():
            for start in range(0, len(found), BATCH):
                for field in fields:
                    for value in _stored_among(field, found[start : start + BATCH]):
                        self.note(field.name, value)

    def _note_value(self, field: Any, value: Any) -> None:
        if hasattr(value, "flatten"):  # An expression, as bulk_update() makes.
            for part in _parts(value):
                if isinstance(part, Value):
                    self.note(field.name, part.value)
        else:
            self.note(field.name, value)

    def _note_setting(self, name: str, value: Any) -> None:
        if not policy.is_a_switch(value):
            self.note(name, value)

    def _listen(self, statement: watcher.Statement, run: Callable[[], Any]) -> Any:
        """Instances are seen by post_init. This is for values(), update() and raw SQL."""
        result = run()
        if statement.verb == "INSERT" and policy.is_secret_model(model := statement.model):
            self.has_issued |= not is_bookkeeping(model)
        tables = [model for model in self.fields if model._meta.db_table in statement.sql]
        if values := [each[1] for model in tables if (each := self.fields[model].setting)]:
            self._tap_setting(statement, values)
        secret = [field for model in tables for field in self._secret_fields(model)]
        if not any(field.column in statement.sql or "*" in statement.sql for field in secret):
            return result
        query = statement.compiler and statement.compiler.query
        if query and statement.verb == "INSERT":
            for row in query.objs:
                self.note_row(row)
        elif query and statement.verb == "UPDATE":
            for field, _, value in query.values:
                if field in secret:
                    self._note_value(field, value)
        elif columns := dict(_secret_columns(statement, secret)):
            self._tap(statement, columns, self.note)
        return result

    def _tap_setting(self, statement: watcher.Statement, values: list[Any]) -> None:
        """A setting that is asked for by its key may be loaded without it."""
        if statement.verb == "SELECT" and statement.compiler:
            keys = [each for each in statement.params or () if isinstance(each, str)]
            if keys and all(map(policy.names_a_secret_setting, keys)):
                fields = (getattr(each, "target", None) for each, *_ in statement.compiler.select)
                columns = {index: field for index, field in enumerate(fields) if field in values}
                self._tap(statement, columns, self._note_setting)

    def _secret_fields(self, model: Any) -> list[Any]:
        self.plain_keys.update(self.fields[model].plain_keys)
        return self.fields[model].secret

    def _tap(
        self, statement: watcher.Statement, columns: dict[int, Any], note: Callable[..., None]
    ) -> None:
        """Look at the rows as the caller fetches them from this one cursor."""
        cursor, connection = statement.cursor, statement.connection

        def tapped(name: str) -> Callable[..., Any]:
            def fetch(*size: int) -> Any:
                found = getattr(cursor.cursor, name)(*size)
                for row in filter(None, [found] if name == "fetchone" else found):
                    for index, field in columns.items():
                        if index < len(row):
                            note(field.name, _converted(field, row[index], connection))
                return found

            return connection.wrap_database_errors(fetch)  # type: ignore[no-any-return]

        for name in ("fetchone", "fetchmany", "fetchall"):
            setattr(cursor, name, tapped(name))


def _secret_columns(statement: watcher.Statement, secret: list[Any]) -> Iterator[tuple[int, Any]]:
    """The place of each one in a row, and its field."""
    if (compiler := statement.compiler) is None:
        names = {field.column: field for field in secret}
        for index, (name, *_) in enumerate(statement.cursor.description or () if names else ()):
            if name in names:
                yield index, names[name]
    elif statement.verb == "SELECT":
        for index, (expression, _, alias) in enumerate(compiler.select or ()):
            # What is worked out from a secret is secret too if it is text, unlike a count.
            if alias or not compiler.query.default_cols:
                fields = (getattr(part, "target", None) for part in _parts(expression))
                field = next((each for each in fields if each in secret), None)
                if field and (hasattr(expression, "target") or _is_a_copy(expression)):
                    yield index, field


def _parts(expression: Any) -> Iterator[Any]:
    """With the columns that its subqueries select."""
    for part in expression.flatten() if hasattr(expression, "flatten") else [expression]:
        yield part
        if isinstance(part, Query):
            yield from part.select


def _is_a_copy(expression: Any) -> bool:
    """Unlike Case(When(password="", then=Value("unset"))), which only asks about a secret."""
    asks = any(getattr(part, "conditional", False) for part in _parts(expression))
    return not asks and policy.holds_text(expression.output_field)


def _converted(field: Any, value: Any, connection: Any) -> Any:
    with suppress(ValidationError, ValueError, TypeError):
        if hasattr(field, "from_db_value"):
            return field.from_db_value(value, None, connection)
        return field.to_python(value)
    return value


def _tap_cache(cache: Any) -> None:
    """On this thread's instance alone, as Django sends no signal for a hit."""
    if not vars(cache).get("is_tapped_by_mcp_tools"):
        cache.is_tapped_by_mcp_tools = True
        for name in ("get", "get_many"):
            # A monitoring library may have wrapped it on the instance already.
            setattr(cache, name, partial(_read_cache, cache, name, vars(cache).get(name)))


def _read_cache(cache: Any, name: str, wrapped: Any, /, *args: Any, **kwargs: Any) -> Any:
    value = (wrapped or partial(getattr(type(cache), name), cache))(*args, **kwargs)
    if value is not None and isinstance(mask := current_mask(), CallMask):
        mask.cached.append(value)
    return value


def _pickled(value: Any) -> bytes:
    with suppress(Exception):  # The default that get() was given may be anything.
        return pickle.dumps(value)
    return b""


def _stored_among(field: Any, words: list[str]) -> list[Any]:
    is_a_hash = field.name == "password" and issubclass(field.model, AbstractBaseUser)
    if is_a_hash or not isinstance(field, CharField | TextField | UUIDField):
        return []
    values = []
    for word in words:
        with suppress(ValidationError):
            values.append(field.to_python(word))
    rows = field.model._base_manager.values_list(field.name, flat=True)
    # An encrypted field may allow no lookup, and a table may be missing from this database.
    with suppress(Exception), ExitStack() as savepoint:
        if connections[rows.db].in_atomic_block:
            savepoint.enter_context(transaction.atomic(rows.db))
        return list(rows.filter(**{f"{field.name}__in": values}))
    return []


@lru_cache(1)
def _watched(version: tuple[Any, ...]) -> dict[Any, _Fields]:
    """Only these models get the receiver, so no other instance costs anything."""
    watched = {}
    for model in apps.get_models():
        secret = policy.secret_fields(model)
        plain_keys = [
            field.name
            for field in model._meta.concrete_fields
            if field not in secret and policy.holds_text(field) and policy.is_secret_key(field.name)
        ]
        json = [each for each in model._meta.concrete_fields if isinstance(each, JSONField)]
        fields = _Fields(secret, plain_keys, json, policy.setting_fields(model))
        if any(fields) and model._meta.app_label != "mcp_tools":
            watched[model] = fields
            post_init.connect(_note_instance, model)
    return watched


def is_watched_by_others(model: Any) -> bool:
    """Whether a post_init receiver that is not ours might change what an instance holds."""
    keys = (key for key, *_ in post_init.receivers)
    return any(by != id(_note_instance) and of in (id(model), id(None)) for by, of in keys)


def _note_instance(instance: Model, **kwargs: Any) -> None:
    if isinstance(mask := current_mask(), CallMask):
        mask.note_row(instance)
