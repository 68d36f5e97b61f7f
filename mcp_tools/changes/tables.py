"""The tables that are recorded, and reading their rows."""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any

from django.core.signals import setting_changed
from django.db import models
from django.dispatch import receiver

from mcp_tools.changes.statements import Columns, Sql, fetch
from mcp_tools.changes.values import size_of
from mcp_tools.conf import get_settings
from mcp_tools.secrets.policy import setting_fields

Key = tuple[Any, ...]
Values = dict[str, Any]  # By the fields' attribute names.
Rows = dict[Key, Values]

NEVER_RECORDED = ("mcp_tools", "sessions")  # A login session is a secret from end to end.
FIRST_BATCH, MAX_BATCH, BATCH_CHARACTERS = 10, 400, 1_000_000

# A view or a foreign table has no versions of its rows to tell apart.
_IS_READABLE = """
SELECT count(*) FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
WHERE pg_class.oid = to_regclass(%s) AND relkind IN ('r', 'p') AND attname = ANY(%s::name[])
    AND has_table_privilege(pg_class.oid, 'SELECT')
"""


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
        self.readable_in: set[str] = set()  # The databases in which that has been checked.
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
    def setting(self) -> tuple[Any, Any] | None:
        """The fields of the key and the value, if it is a table of settings."""
        return setting_fields(self.model)

    @cached_property
    def database_cascades(self) -> list[Any]:
        """The foreign keys to it that the database follows by itself on a delete."""
        return [
            relation.field
            for relation in self.model._meta.get_fields(include_parents=False, include_hidden=True)
            if isinstance(relation, models.ManyToOneRel)
            and str(relation.on_delete) in ("DB_CASCADE", "DB_SET_DEFAULT", "DB_SET_NULL")
        ]

    def is_readable(self, connection: Any) -> bool:
        """PostgreSQL is asked first, since any error would end its transaction."""
        if connection.vendor == "postgresql" and connection.alias not in self.readable_in:
            name = connection.ops.quote_name(self.model._meta.db_table)
            # As PostgreSQL itself cuts a long name, so does the cast.
            columns = list({field.column.strip('"') for field in self.fields})
            if fetch(connection, _IS_READABLE, [name, columns])[0][0] < len(columns):
                return False
            self.readable_in.add(connection.alias)
        return True

    def matching(self, connection: Any, choices: Sequence[tuple[list[Any], Sequence[Key]]]) -> Sql:
        """What follows FROM, for the rows in which some choice's fields equal one of its keys."""
        quote, tests, params = connection.ops.quote_name, [], []
        for fields, keys in choices:
            if len(fields) > 1:
                tests += [" AND ".join(f"{quote(each.column)} = %s" for each in fields)] * len(keys)
            elif keys:
                tests.append(f"{quote(fields[0].column)} IN ({', '.join(['%s'] * len(keys))})")
            params += [
                field.get_db_prep_value(value, connection)
                for key in keys
                for field, value in zip(fields, key, strict=True)
            ]
        return f"{quote(self.model._meta.db_table)} WHERE {_any_of(tests or ['1 = 0'])}", params

    def by_keys(self, connection: Any, keys: Sequence[Key]) -> Sql:
        return self.matching(connection, [(self.pk_fields, keys)])

    def columns(self, connection: Any) -> Columns:
        if connection.alias not in self._columns:
            self._columns[connection.alias] = Columns(self.model, self.fields, connection)
        return self._columns[connection.alias]

    def read(self, connection: Any, source: Sql, limit: int | None = None) -> Rows:
        columns = self.columns(connection)
        sql = f"SELECT {columns.sql} FROM {source[0]} {connection.ops.limit_offset_sql(0, limit)}"
        return self.as_rows(fetch(connection, sql, columns.params + source[1]), connection)

    def keys(self, connection: Any, source: Sql, limit: int, fields: Any = None) -> list[Key]:
        """The rows' primary keys, or else their values of `fields`."""
        columns = Columns(self.model, fields or self.pk_fields, connection)
        sql = f"SELECT DISTINCT {columns.sql} FROM {source[0]} LIMIT {limit}"
        fetched = fetch(connection, sql, columns.params + source[1])
        return [tuple(columns.values(row, connection).values()) for row in fetched]

    def get(self, connection: Any, keys: Sequence[Key]) -> Rows:
        return self.read(connection, self.by_keys(connection, keys)) if keys else {}

    def walk(
        self, connection: Any, keys: Sequence[Key], size: int = FIRST_BATCH
    ) -> Iterator[tuple[Sequence[Key], Rows]]:
        """The keys in batches, each with the rows that have them."""
        while batch := keys[:size]:
            rows, keys = self.get(connection, batch), keys[size:]
            size = next_batch(size, rows)
            yield batch, rows

    def as_rows(self, fetched: list[Any], connection: Any) -> Rows:
        columns, rows = self.columns(connection), {}
        for row in fetched:
            values = columns.values(row, connection)
            rows[tuple([values[field.attname] for field in self.pk_fields])] = values
        return rows


def next_batch(size: int, *last: Rows) -> int:
    """How many rows to read at once, judging by how wide the last were."""
    width = sum(size_of(value) for rows in last for row in rows.values() for value in row.values())
    return max(1, min(size * 4, MAX_BATCH, size * BATCH_CHARACTERS // (width + 1)))


def _any_of(tests: list[str]) -> str:
    """In halves, since SQLite counts each OR in a row towards its limit on depth."""
    half = len(tests) // 2
    return f"({_any_of(tests[:half])} OR {_any_of(tests[half:])})" if half else f"({tests[0]})"


@cache
def table_of(model: Any) -> Table:
    concrete = model._meta.concrete_model
    return Table(model) if model is concrete else table_of(concrete)


@receiver(setting_changed)
def _forget(**kwargs: Any) -> None:
    table_of.cache_clear()
