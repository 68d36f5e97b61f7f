"""What recording and restoring need of the private names of Django's compilers and queries."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from django.core.exceptions import FullResultSet
from django.db.models import Field, JSONField, Value
from django.db.models.constants import OnConflict
from django.db.models.expressions import Col
from django.db.models.lookups import Exact, In
from django.db.models.sql import AND, Query

from mcp_tools.database import watcher

Sql = tuple[str, list[Any]]

# Django reads JSON's null and the database's both as None. Where a column may hold either, this
# text stands for JSON's. A real text that begins in the same way gets one more "'" at its end.
JSON_NULL = "(JSON null)"


class Statement:
    """An INSERT, UPDATE or DELETE that the ORM is about to run."""

    count = 0  # Of the rows that it wrote, once it has run.

    def __init__(self, seen: watcher.Statement) -> None:
        self._compiler, self._query, self._cursor = seen.compiler, seen.compiler.query, seen.cursor
        self.verb, self.sql, self.params = seen.verb, seen.sql, list(seen.params)
        self.model, self.connection = seen.model, seen.connection

    def run(self, execute: Callable[[], Any]) -> Any:
        result = execute()
        self._returned = _peek(self._cursor) if self._cursor.description else []
        self.count = len(self._returned) or self._cursor.rowcount
        if self.is_upsert:  # MySQL counts a row that it updated twice.
            self.count = len(self._query.objs)
        return result

    def source(self) -> Sql:
        """What follows FROM in a query for the rows that an UPDATE or DELETE will affect."""
        if self.verb == "DELETE":  # On MySQL it may have joins.
            return self.sql.partition(" FROM ")[2], self.params
        table = self.connection.ops.quote_name(self.model._meta.db_table)
        try:
            where, params = self._compiler.compile(self._query.where)
        except FullResultSet:
            return table, []
        return f"{table} WHERE {where}", list(params)

    def locking_source(self, unique: list[list[Any]]) -> Sql | None:
        """As source(), with the statement's own lock, if that is on one row and on nothing else.

        `unique` has each set of fields that tells the table's rows apart.
        """
        if self.connection.vendor == "sqlite" or not self._is_for_one_row:
            return None
        source, params = self.source()
        if self.connection.vendor == "mysql":
            return f"{source} FOR UPDATE", params
        if self.verb == "DELETE":  # To lock the row would take the privilege to update it.
            return None
        # PostgreSQL takes a stronger lock to change a unique column, and two steps could deadlock.
        for field, _, value in self._query.values:
            if any(field in fields for fields in unique):
                if hasattr(value, "resolve_expression") or hasattr(value, "prepare_database_save"):
                    return None
                source += f" AND {self.connection.ops.quote_name(field.column)}"
                source += " IS NOT DISTINCT FROM %s"
                params.append(field.get_db_prep_save(value, self.connection))
        return f"{source} FOR NO KEY UPDATE", params

    @property
    def _is_for_one_row(self) -> bool:
        """Whether it asks for one value of a unique field, as save() and delete() do."""
        where = self._query.where
        if where.negated or where.connector != AND or "SELECT" in self.sql or " JOIN " in self.sql:
            return False
        for test in where.children:
            is_plain = isinstance(test, Exact | In) and isinstance(test.lhs, Col)
            if is_plain and test.lhs.target.unique and test.rhs_is_direct_value():
                return isinstance(test, Exact) or len(test.rhs) == 1
        return False

    @cached_property
    def untouched(self) -> list[str]:
        """The attribute names of the fields that an UPDATE does not set."""
        if self.verb != "UPDATE":
            return []
        fields = set(self.model._meta.local_concrete_fields) - {f for f, *_ in self._query.values}
        return [field.attname for field in fields if not field.generated]

    @property
    def may_conflict(self) -> bool:
        return self._query.on_conflict is not None

    @property
    def is_upsert(self) -> bool:
        return self.verb == "INSERT" and self._query.on_conflict == OnConflict.UPDATE

    def values_of(self, fields: list[Any], limit: int) -> list[tuple[Any, ...]]:
        """Those of an INSERT's objects that have a value for each of the fields."""
        objects = self._query.objs[:limit]
        values = (tuple(getattr(obj, field.attname) for field in fields) for obj in objects)
        return list(filter(_is_known, values))

    def new_keys(self, limit: int) -> list[tuple[Any, ...]]:
        """Those of an INSERT that has run. There are none unless each is known."""
        objects, fields = self._query.objs[:limit], self.model._meta.pk_fields
        given: list[dict[str, Any]] = [{}] * len(objects)
        if self._returned:
            columns = Columns(self.model, self._compiler.returning_fields, self.connection)
            given = [columns.values(row, self.connection) for row in self._returned[:limit]]
        keys = [
            tuple(values.get(field.attname, getattr(obj, field.attname)) for field in fields)
            for obj, values in zip(objects, given, strict=True)
        ]
        if keys == [(None,)] and self.count == 1 and getattr(self._cursor, "lastrowid", None):
            return [(self._cursor.lastrowid,)]
        return keys if all(map(_is_known, keys)) else []


class Columns:
    """How to select some of a table's fields, and to convert what comes back."""

    def __init__(self, model: Any, fields: "list[Field[Any, Any]]", connection: Any) -> None:
        writer: Any = Query(model).get_compiler(connection=connection)
        columns = [field.get_col(model._meta.db_table) for field in fields]
        selected = [each.select_format(writer, *writer.compile(each)) for each in columns]
        self.sql = ", ".join(sql for sql, _ in selected)
        self.params = [param for _, params in selected for param in params]
        self._names = [field.attname for field in fields]
        self._converters = writer.get_converters(columns)
        self._with_two_nulls = [n for n, field in enumerate(fields) if has_two_nulls(field)]

    def values(self, row: Any, connection: Any) -> dict[str, Any]:
        values = list(row)
        for index, (converters, column) in self._converters.items():
            for convert in converters:
                values[index] = convert(values[index], column, connection)
        for index in self._with_two_nulls:
            if values[index] is None and row[index] is not None:
                values[index] = JSON_NULL
            elif isinstance(values[index], str) and values[index].startswith(JSON_NULL):
                values[index] += "'"
        return dict(zip(self._names, values, strict=True))


def has_two_nulls(field: Any) -> bool:
    return isinstance(field, JSONField) and field.null


def to_save(field: Any, value: Any) -> Any:
    """What the ORM has to be given, to store a value that Columns has read."""
    if has_two_nulls(field) and isinstance(value, str) and value.startswith(JSON_NULL):
        return Value(None, JSONField()) if value == JSON_NULL else value[:-1]
    if isinstance(field, JSONField) and value is None and not field.null:
        return Value(None, JSONField())
    return value


def insert_raw(rows: Any, values: Any, fields: list[Any]) -> None:
    """One row of one table, as loaddata adds it: no field's pre_save() has a say."""
    rows._insert([values], fields, raw=True, using=rows.db)


def delete_raw(rows: Any) -> None:
    """From one table, with no cascade and no signal."""
    rows._raw_delete(rows.db)


def fetch(connection: Any, sql: str, params: list[Any]) -> list[Any]:
    """Run one of recording's own queries, which no listener takes for the tool's."""
    with watcher.only(), connection.cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall()) if cursor.description else []


def _is_known(key: tuple[Any, ...]) -> bool:
    return not any(part is None or hasattr(part, "resolve_expression") for part in key)


def _peek(cursor: Any) -> list[Any]:
    """The rows that a statement returned, which are left for the ORM to fetch as well."""
    rows: list[Any] = cursor.fetchall()
    unread = iter(rows)
    cursor.fetchall, cursor.fetchone = lambda: list(unread), lambda: next(unread, None)
    return rows
