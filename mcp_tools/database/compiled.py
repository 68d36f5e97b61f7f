"""The queries that every call makes, with their SQL built once for each database.

The ORM takes several times as long to build such a query as the database takes to answer it.
It uses Django's SQL compiler, which is not a documented interface.
"""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

from django.core.signals import setting_changed
from django.db import connections, models, router, transaction
from django.db.models.signals import post_save, pre_save
from django.dispatch import receiver


class Lookup:
    """Finds rows by a unique text field."""

    def __init__(self, model: Any, field: str, related: str | None, alias: str) -> None:
        """`related` names a foreign key that cannot be null, to follow as select_related() does."""
        self._model, self._alias = model, alias
        self._relation = model._meta.get_field(related) if related else None
        self._names = _attribute_names(model)
        self._related_names = []
        if self._relation:
            self._related_names = _attribute_names(self._relation.related_model)
        self._key_index = self._names.index(field)
        paths = [*self._names, *(f"{related}__{name}" for name in self._related_names)]
        rows = model._base_manager.filter(**{f"{field}__in": ["?"]}).order_by().values_list(*paths)
        compiler = rows.query.get_compiler(alias)
        self._sql, _ = compiler.as_sql()
        self._converters = compiler.get_converters([column for column, *_ in compiler.select])

    def find_all(self, values: list[str]) -> list[Any]:
        """An instance of its own, or None, for each value."""
        return [self.instance(row) for row in self.fetch_all(values)]

    def fetch_all(self, values: list[str]) -> list[Sequence[Any] | None]:
        distinct = list(set(values))
        with connections[self._alias].cursor() as cursor:
            cursor.execute(self._sql.replace("(%s)", _marks(len(distinct))), distinct)
            rows = {row[self._key_index]: row for row in cursor.fetchall()}
        return [rows.get(each) for each in values]

    def instance(self, row: Sequence[Any] | None) -> Any:
        """This runs the project's fields and receivers, which may fail for one user alone."""
        if row is None:
            return None
        connection = connections[self._alias]
        values = [copy.deepcopy(each) if isinstance(each, dict | list) else each for each in row]
        for index, (converters, column) in self._converters.items():
            for convert in converters:
                values[index] = convert(values[index], column, connection)
        own = len(self._names)
        instance = self._model.from_db(self._alias, self._names, values[:own])
        if relation := self._relation:
            other = relation.related_model.from_db(self._alias, self._related_names, values[own:])
            relation.set_cached_value(instance, other)
        return instance


lookup = cache(Lookup)


def exists(model: Any, field: str, value: str) -> bool:
    """As filter().exists(), for a text field, on the database that takes writes."""
    alias = router.db_for_write(model)
    with connections[alias].cursor() as cursor:
        cursor.execute(_exists_sql(model, field, alias), [value])
        return cursor.fetchone() is not None


@cache
def _exists_sql(model: Any, field: str, alias: str) -> str:
    rows = model._base_manager.filter(**{field: "?"}).order_by().values_list("pk")[:1]
    return str(rows.query.get_compiler(alias).as_sql()[0])


def insert(row: models.Model) -> None:
    """As save(), signals included, for a new row of plain values that gets an automatic key."""
    model = type(row)
    alias = router.db_for_write(model, instance=row)
    details = {"instance": row, "raw": False, "using": alias, "update_fields": None}
    pre_save.send(model, **details)
    mark_saved(row, insert_all([row], alias)[0], alias)
    post_save.send(model, created=True, **details)


def insert_all(rows: Sequence[models.Model], alias: str) -> list[Any]:
    """The keys of the new rows. More than one row needs can_return_rows_from_bulk_insert."""
    connection, meta = connections[alias], rows[0]._meta
    fields, start, end = _insert_sql(meta.model, alias)
    sql = start + ", ".join([_marks(len(fields))] * len(rows)) + end
    values = [
        field.get_db_prep_save(field.pre_save(row, add=True), connection)
        for row in rows
        for field in fields
    ]
    with transaction.mark_for_rollback_on_error(alias), connection.cursor() as cursor:
        cursor.execute(sql, values)
        if connection.features.can_return_rows_from_bulk_insert:
            return [key for (key,) in cursor.fetchall()]
        return [connection.ops.last_insert_id(cursor, meta.db_table, str(meta.pk.column))]


def mark_saved(row: models.Model, key: Any, alias: str) -> None:
    row.pk, row._state.adding, row._state.db = key, False, alias


@cache
def _insert_sql(model: Any, alias: str) -> tuple[list[Any], str, str]:
    """The fields to write, and the SQL that comes before and after their values."""
    connection, meta = connections[alias], model._meta
    quote = connection.ops.quote_name
    fields = [field for field in meta.concrete_fields if not field.primary_key]
    columns = ", ".join(quote(field.column) for field in fields)
    start = f"INSERT INTO {quote(meta.db_table)} ({columns}) VALUES "
    if connection.features.can_return_rows_from_bulk_insert:
        return fields, start, f" RETURNING {quote(meta.pk.column)}"
    return fields, start, ""


def _attribute_names(model: type[models.Model]) -> list[str]:
    return [field.attname for field in model._meta.concrete_fields]


@cache
def _marks(count: int) -> str:
    return f"({', '.join(['%s'] * count)})"


@receiver(setting_changed)
def _forget(**kwargs: Any) -> None:
    lookup.cache_clear()  # Converters depend on the time zone settings.
