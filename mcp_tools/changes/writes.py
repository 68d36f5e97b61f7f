"""Finding the rows that one statement affects, as they are before it and after it."""

import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from mcp_tools.changes.containment import harmless
from mcp_tools.changes.statements import Statement, peek
from mcp_tools.changes.tables import Key, Rows, Table, table_of
from mcp_tools.models import sqlite

# Asked twice, such a condition gives different rows.
_VOLATILE = re.compile(r"\bRAND(OM)?\(|\bSKIP LOCKED\b")


@dataclass
class Effect:
    table: Table
    before: Rows
    after: Rows
    unlisted: int | None = 0  # How many more rows were written, if that is known.


class Write:
    """Runs a statement between its reads. This one reads nothing, and only counts."""

    count = 0  # Of the rows that it wrote, once it has run.
    locks = False  # Whether read_before() locks the rows, which takes a transaction.

    def __init__(self, statement: Statement, limit: int) -> None:
        self.statement, self.connection, self.limit = statement, statement.connection, limit
        self.table = table_of(statement.model)

    def perform(self, execute: Callable[[], Any]) -> tuple[Any, list[Effect]]:
        """The statement's result and its effects. Rows that cannot be read are counted."""
        subject, has_read, effects = f"the rows of {self.table.label}", False, None
        is_alone = self.locks and self.connection.get_autocommit()
        with sqlite.around_one_write(self.connection) if is_alone else nullcontext():
            with harmless(subject):
                self.before, has_read = self.read_before(), True
            result = self.run(execute)
            if has_read and self.count:
                with harmless(subject):
                    effects = list(self.effects())
        return result, effects or [Effect(self.table, {}, {}, self.count)]

    def run(self, execute: Callable[[], Any]) -> Any:
        result, cursor = execute(), self.statement.cursor
        self.returned = peek(cursor) if cursor.description else []
        self.count = len(self.returned) or cursor.rowcount
        return result

    def read_before(self) -> Rows:
        return {}

    def effects(self) -> Iterator[Effect]:
        return iter(())


class Update(Write):
    locks = True

    def read_before(self) -> Rows:
        return self.table.read(self.connection, self.statement.source(), self.limit, lock=True)

    def effects(self) -> Iterator[Effect]:
        after = self.table.get(self.connection, list(self.before), lock=True)
        before = {key: self.before[key] for key in after}
        # A row whose primary key was changed cannot be found again, and so is counted.
        yield Effect(self.table, before, after, max(0, self.count - len(after)))


class Delete(Write):
    locks = True

    def read_before(self) -> Rows:
        rows = self.table.read(self.connection, self.statement.source(), self.limit, lock=True)
        self.dependents: list[Effect] = []
        self._follow(self.table, rows, is_whole=len(rows) < self.limit)
        return rows

    def effects(self) -> Iterator[Effect]:
        yield Effect(self.table, self.before, {}, max(0, self.count - len(self.before)))
        for effect in self.dependents:
            effect.after = effect.table.get(self.connection, list(effect.before))
            yield effect

    def _follow(self, table: Table, rows: Rows, *, is_whole: bool) -> None:
        for field in table.database_cascades if rows else ():
            other = table_of(field.model)
            room = self.limit - sum(len(effect.before) for effect in self.dependents)
            keys = [(values[field.target_field.attname],) for values in rows.values()]
            source = other.matching(self.connection, [field], keys)
            found = other.read(self.connection, source, room, lock=True) if room else {}
            has_all = is_whole and len(found) < room
            seen = {key for each in self.dependents if each.table is other for key in each.before}
            new = {key: values for key, values in found.items() if key not in seen}
            self.dependents.append(Effect(other, new, {}, 0 if has_all else None))
            if str(field.remote_field.on_delete) == "DB_CASCADE":
                self._follow(other, new, is_whole=has_all)


class Insert(Write):
    def read_before(self) -> Rows:
        return self._read_by_unique_values() if self.statement.may_conflict else {}

    def effects(self) -> Iterator[Effect]:
        statement, table = self.statement, self.table
        if not statement.may_conflict and (keys := self._new_keys()):
            after = table.get(self.connection, keys)
        else:
            after = self._read_by_unique_values()
        if statement.is_upsert:  # MySQL counts a row that it updated twice.
            before = {key: values for key, values in self.before.items() if key in after}
            yield Effect(table, before, after, max(0, len(statement.objects) - len(after)))
        else:
            created = {key: values for key, values in after.items() if key not in self.before}
            yield Effect(table, {}, created, max(0, self.count - len(created)))

    def _new_keys(self) -> list[Key]:
        table, objects = self.table, self.statement.objects[: self.limit]
        returned = self.returned[: self.limit]
        last_id = getattr(self.statement.cursor, "lastrowid", None)
        given = self.statement.returned(returned) if returned else [{}] * len(objects)
        keys = [
            tuple(
                values.get(field.attname, getattr(obj, field.attname)) for field in table.pk_fields
            )
            for obj, values in zip(objects, given, strict=True)
        ]
        if keys == [(None,)] and len(self.statement.objects) == 1 and last_id:
            return [(last_id,)]
        return keys if all(map(_is_known, keys)) else []

    def _read_by_unique_values(self) -> Rows:
        """The rows that the objects became, or conflict with."""
        rows: Rows = {}
        objects = self.statement.objects[: self.limit]
        for fields in self.table.unique_fields:
            values = (tuple(getattr(obj, field.attname) for field in fields) for obj in objects)
            if keys := list(filter(_is_known, values)):
                source = self.table.matching(self.connection, fields, keys)
                rows |= self.table.read(self.connection, source, len(keys))
        return rows


def plan(statement: Statement, limit: int) -> Write:
    """At most `limit` rows are read, apart from those that the database cascades to."""
    if not limit:
        return Write(statement, limit)
    if statement.verb == "INSERT":
        return Insert(statement, limit)
    if _VOLATILE.search(statement.sql):
        return Write(statement, limit)
    if statement.verb == "DELETE":
        return Delete(statement, limit)
    return Update(statement, limit)


def _is_known(key: Key) -> bool:
    return not any(part is None or hasattr(part, "resolve_expression") for part in key)
