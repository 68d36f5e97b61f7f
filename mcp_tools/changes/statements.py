"""What recording needs of the private names of Django's compilers and queries."""

from typing import Any

from django.core.exceptions import FullResultSet
from django.db.models import Field
from django.db.models.constants import OnConflict
from django.db.models.expressions import Col
from django.db.models.lookups import Exact
from django.db.models.sql import AND, Query

Sql = tuple[str, list[Any]]


class Statement:
    """An INSERT, UPDATE or DELETE that the ORM is about to run."""

    def __init__(self, source: Any, verb: str, sql: str, params: Any, cursor: Any) -> None:
        self._compiler, self._query = source, source.query
        self.verb, self.sql, self.params = verb, sql, list(params)
        self.model = self._query.model._meta.concrete_model
        self.connection, self.cursor = source.connection, cursor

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

    @property
    def is_for_one_row(self) -> bool:
        """Whether an UPDATE asks for one value of a unique field, as that of save() does."""
        where = self._query.where
        if where.negated or where.connector != AND:
            return False
        for test in where.children:
            is_plain = isinstance(test, Exact) and isinstance(test.lhs, Col)
            if is_plain and test.lhs.target.unique and test.rhs_is_direct_value():
                return True
        return False

    @property
    def objects(self) -> list[Any]:
        """Those of an INSERT."""
        return list(self._query.objs)

    @property
    def may_conflict(self) -> bool:
        return self._query.on_conflict is not None

    @property
    def is_upsert(self) -> bool:
        return bool(self._query.on_conflict == OnConflict.UPDATE)

    def returned(self, rows: list[Any]) -> list[dict[str, Any]]:
        """The rows of an INSERT's RETURNING clause, by attribute name."""
        columns = Columns(self.model, self._compiler.returning_fields, self.connection)
        return [columns.values(row, self.connection) for row in rows]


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

    def values(self, row: Any, connection: Any) -> dict[str, Any]:
        values = list(row)
        for index, (converters, column) in self._converters.items():
            for convert in converters:
                values[index] = convert(values[index], column, connection)
        return dict(zip(self._names, values, strict=True))


def peek(cursor: Any) -> list[Any]:
    """The rows that a statement returned, which are left for the ORM to fetch as well."""
    rows: list[Any] = cursor.fetchall()
    unread = iter(rows)
    cursor.fetchall, cursor.fetchone = lambda: list(unread), lambda: next(unread, None)
    return rows
