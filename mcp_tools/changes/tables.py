"""The tables that are recorded, and reading their rows."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

from django.core.signals import setting_changed
from django.db import models
from django.dispatch import receiver

from mcp_tools.changes.containment import contained
from mcp_tools.changes.statements import Columns, Sql
from mcp_tools.conf import get_settings

Key = tuple[Any, ...]
Values = dict[str, Any]  # By the fields' attribute names.
Rows = dict[Key, Values]

NEVER_RECORDED = ("mcp_tools", "sessions")  # A login session is a secret from end to end.


class Table:
    """One model's own columns. Those that it inherits are in its parent's table."""

    def __init__(self, model: Any) -> None:
        meta = model._meta
        self.model, self.label = model, meta.label
        self.fields: list[Any] = list(meta.local_concrete_fields)
        self.pk_fields: list[Any] = list(meta.pk_fields)
        is_child = meta.pk.remote_field and meta.pk.remote_field.parent_link
        # Nearest first.
        self.ancestors: list[Table] = table_of(meta.pk.related_model).lineage if is_child else []
        self.lineage: list[Table] = [self, *self.ancestors]
        # The many-to-many field whose links it holds, if Django made it for one.
        owner = meta.auto_created  # Some projects set it to True on a through model of their own.
        candidates = owner._meta.local_many_to_many if hasattr(owner, "_meta") else ()
        self.link: Any = next((f for f in candidates if f.remote_field.through is model), None)
        self.can_return: dict[str, bool] = {}  # By database, once `returning` has found out.
        self._columns: dict[str, Columns] = {}

    @cached_property
    def is_recorded(self) -> bool:
        meta = (self.link.model if self.link else self.model)._meta
        left_out = {*NEVER_RECORDED, *map(str.lower, get_settings().CHANGES_EXCLUDE)}
        return not {meta.app_label.lower(), meta.label_lower} & left_out

    @cached_property
    def unique_fields(self) -> list[list[Any]]:
        """Each set of fields that tells its rows apart."""
        meta = self.model._meta
        together = [*meta.unique_together, *(each.fields for each in meta.total_unique_constraints)]
        alone = [[field] for field in self.fields if field.unique and not field.primary_key]
        groups = [[meta.get_field(name) for name in names] for names in together]
        return [self.pk_fields, *alone, *groups]

    @cached_property
    def database_cascades(self) -> list[Any]:
        """The foreign keys to it that the database follows by itself on a delete."""
        return [
            relation.field
            for relation in self.model._meta.get_fields(include_parents=False, include_hidden=True)
            if isinstance(relation, models.ManyToOneRel)
            and str(relation.on_delete) in ("DB_CASCADE", "DB_SET_DEFAULT", "DB_SET_NULL")
        ]

    def matching(self, connection: Any, fields: list[Any], keys: Sequence[Key]) -> Sql:
        """What follows FROM in a query for the rows in which `fields` equal one of `keys`."""
        quote = connection.ops.quote_name
        if len(fields) == 1:
            where = f"{quote(fields[0].column)} IN ({', '.join(['%s'] * len(keys))})"
        else:
            one = " AND ".join(f"{quote(field.column)} = %s" for field in fields)
            where = " OR ".join([f"({one})"] * len(keys))
        params = [
            field.get_db_prep_value(value, connection)
            for key in keys
            for field, value in zip(fields, key, strict=True)
        ]
        return f"{quote(self.model._meta.db_table)} WHERE {where}", params

    def get(self, connection: Any, keys: Sequence[Key], *, lock: bool = False) -> Rows:
        if not keys:
            return {}
        source = self.matching(connection, self.pk_fields, keys)
        return self.read(connection, source, len(keys), lock=lock)

    def columns(self, connection: Any) -> Columns:
        if connection.alias not in self._columns:
            self._columns[connection.alias] = Columns(self.model, self.fields, connection)
        return self._columns[connection.alias]

    def read(self, connection: Any, source: Sql, limit: int, *, lock: bool = False) -> Rows:
        """With `lock`, in a transaction, no one can change the rows before the write does."""
        columns, features = self.columns(connection), connection.features
        sql = f"SELECT {columns.sql} FROM {source[0]}"
        end = connection.ops.limit_offset_sql(0, limit)
        if lock and features.has_select_for_update:
            end += " " + connection.ops.for_update_sql(no_key=features.has_select_for_no_key_update)
        with contained(connection, locks=lock), connection.cursor() as cursor:
            cursor.execute(f"{sql} {end}", columns.params + source[1])
            return self.as_rows(cursor.fetchall(), connection)

    def as_rows(self, fetched: list[Any], connection: Any) -> Rows:
        columns, rows = self.columns(connection), {}
        for row in fetched:
            values = columns.values(row, connection)
            rows[tuple([values[field.attname] for field in self.pk_fields])] = values
        return rows


@cache
def table_of(model: Any) -> Table:
    concrete = model._meta.concrete_model
    return Table(model) if model is concrete else table_of(concrete)


@receiver(setting_changed)
def _forget(**kwargs: Any) -> None:
    table_of.cache_clear()
