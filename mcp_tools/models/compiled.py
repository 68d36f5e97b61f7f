"""The queries that every call makes, with their SQL built once for each database.

The ORM takes several times as long to build such a query as the database takes to answer it.
This is the only module that uses Django's SQL compiler, which is not a documented interface.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from django.core.signals import setting_changed
from django.db import connections, models, router, transaction
from django.db.models.expressions import DatabaseDefault
from django.db.models.signals import post_save, pre_save
from django.dispatch import receiver

M = TypeVar("M", bound=models.Model)


class _Select(NamedTuple):
    sql: str
    converters: list[tuple[int, Callable[..., Any], Any]]  # With a column's index and expression.
    names: list[str]  # Of the model's own columns, which come first.
    relation: Any
    related_names: list[str]


def find(model: type[M], field: str, value: str, related: str | None = None) -> M | None:
    """The row whose unique text field has a value, from the database that takes writes.

    `related` names a foreign key that cannot be null, to follow as select_related() does.
    """
    alias = router.db_for_write(model)
    connection, select = connections[alias], _select(model, field, related, alias)
    with connection.cursor() as cursor:
        cursor.execute(select.sql, [value])
        found = cursor.fetchone()
    if found is None:
        return None
    values, own = list(found), len(select.names)
    for index, convert, column in select.converters:
        values[index] = convert(values[index], column, connection)
    row = model.from_db(alias, select.names, values[:own])
    if relation := select.relation:
        other = relation.related_model.from_db(alias, select.related_names, values[own:])
        relation.set_cached_value(row, other)
    return row


def insert(row: models.Model, using: str | None = None) -> None:
    """As save(), signals included, for a new row of plain values that gets an automatic key."""
    model = type(row)
    alias = using or router.db_for_write(model, instance=row)
    connection, key = connections[alias], model._meta.pk
    details = {"instance": row, "raw": False, "using": alias, "update_fields": None}
    pre_save.send(model, **details)
    columns, values = [], []
    for field in model._meta.concrete_fields:
        if field is key:
            continue
        if isinstance(value := field.pre_save(row, add=True), DatabaseDefault):
            delattr(row, field.attname)  # So that it is loaded if anyone reads it.
        else:
            columns.append(field.column)
            values.append(field.get_db_prep_save(value, connection))
    with transaction.mark_for_rollback_on_error(alias), connection.cursor() as cursor:
        cursor.execute(_insert_sql(model, tuple(columns), alias), values)
        if connection.vendor == "postgresql":
            (row.pk,) = cursor.fetchone()
        else:
            row.pk = connection.ops.last_insert_id(cursor, model._meta.db_table, str(key.column))
    row._state.adding, row._state.db = False, alias
    post_save.send(model, created=True, **details)


@cache
def _select(model: Any, field: str, related: str | None, alias: str) -> _Select:
    relation = model._meta.get_field(related) if related else None
    names = _column_names(model)
    related_names = _column_names(relation.related_model) if relation else []
    paths = [*names, *(f"{related}__{name}" for name in related_names)]
    rows = model._base_manager.filter(**{field: "?"}).order_by().values_list(*paths)
    compiler = rows.query.get_compiler(alias)
    sql, _ = compiler.as_sql()
    found = compiler.get_converters([column for column, *_ in compiler.select])
    converters = [
        (index, each, column) for index, (chain, column) in found.items() for each in chain
    ]
    return _Select(sql, converters, names, relation, related_names)


def _column_names(model: type[models.Model]) -> list[str]:
    return [field.attname for field in model._meta.concrete_fields]


@cache
def _insert_sql(model: Any, columns: tuple[str, ...], alias: str) -> str:
    connection = connections[alias]
    quote = connection.ops.quote_name
    names, marks = ", ".join(map(quote, columns)), ", ".join("%s" for _ in columns)
    sql = f"INSERT INTO {quote(model._meta.db_table)} ({names}) VALUES ({marks})"
    if connection.vendor == "postgresql":  # Its driver has no last row id.
        sql += f" RETURNING {quote(model._meta.pk.column)}"
    return sql


@receiver(setting_changed)
def _forget(**kwargs: Any) -> None:
    _select.cache_clear()  # Converters depend on the time zone settings.
