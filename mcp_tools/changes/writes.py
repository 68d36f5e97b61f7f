"""Finding the rows that one statement affects, as they were before it and as they are after it.

The statement runs as the site wrote it, and nothing here takes a lock that it would not take next.
So most rows are read without one, and someone else may commit between that read and the write.
Each database has its own way to notice that. Such a row is left out, and the recorder counts it.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import count
from typing import Any, NamedTuple

from django.db import Error

from mcp_tools.changes.statements import Sql, Statement, fetch
from mcp_tools.changes.tables import FIRST_BATCH, Key, Rows, Table, Values, next_batch, table_of
from mcp_tools.changes.values import is_same, size_of
from mcp_tools.database.transactions import is_doomed

LONG_VALUE = 200

# Asked twice, such a condition gives different rows, or takes locks of its own.
_UNREPEATABLE = re.compile(r"\bRAND(OM)?\(|\bFOR (NO KEY )?UPDATE\b")
_cursor_numbers = count()


class Room(NamedTuple):
    rows: int
    characters: int


class Effect(NamedTuple):
    table: Table
    before: Rows
    after: Rows
    is_cascade: bool = False  # Then the statement's count of rows leaves these out.
    has_more: bool = False  # Whether the cascade may have reached rows that are not listed.


class Write:
    """Call prepare(), run the statement, go through effects(), and close().

    is_held(table, key) tells whether this transaction has written that row already.
    """

    def __init__(
        self, statement: Statement, room: Room, is_held: Callable[[Table, Key], bool]
    ) -> None:
        self.statement, self.connection = statement, statement.connection
        self.table, self.room, self.is_held = table_of(statement.model), room, is_held
        self.opened = ExitStack()

    def prepare(self) -> None:
        raise NotImplementedError

    def effects(self) -> Iterator[Effect]:
        raise NotImplementedError

    def close(self) -> None:
        self.opened.close()

    def old_rows(self, table: Table, source: Sql) -> "OldRows":
        return _OLD_ROWS[self.connection.vendor](self, table, source)

    def own_old_rows(self) -> "OldRows":
        if locking := self.statement.locking_source(self.table.unique_fields):
            locked = LockedRow(self, self.table, locking)
            if locked.rows:
                return locked
        return self.old_rows(self.table, self.statement.source())


class Update(Write):
    def prepare(self) -> None:
        self._old = self.own_old_rows()

    def effects(self) -> Iterator[Effect]:
        # A row whose primary key was changed cannot be found again.
        for before, after in self._old.pairs():
            yield Effect(self.table, {key: before[key] for key in after}, after)


class Delete(Write):
    def prepare(self) -> None:
        self._old = self.own_old_rows()
        self._cascades: list[tuple[OldRows, set[Key]]] = []
        self._follow(self.table, self.statement.source())

    def effects(self) -> Iterator[Effect]:
        listed: set[tuple[Table, Key]] = set()
        for before, after in self._old.pairs():
            gone = {key: values for key, values in before.items() if key not in after}
            listed.update((self.table, key) for key in gone)
            yield Effect(self.table, gone, {})
        for old, keys in self._cascades:
            for before, after in old.pairs():
                new = {key: before[key] for key in before if (old.table, key) not in listed}
                listed.update((old.table, key) for key in new)
                yield Effect(old.table, new, {k: after[k] for k in new if k in after}, True)
            is_short = any((old.table, key) not in listed for key in keys)
            yield Effect(old.table, {}, {}, True, is_short or len(keys) >= self.room.rows)

    def _follow(self, table: Table, source: Sql) -> None:
        """To the rows that the database will delete or change by itself."""
        waiting = [(table, source)]
        while waiting:
            table, source = waiting.pop()
            for field in table.database_cascades:
                other = table_of(field.model)
                targets = table.keys(self.connection, source, self.room.rows, [field.target_field])
                children = other.matching(self.connection, [([field], targets)])
                keys = set(other.keys(self.connection, children, self.room.rows))
                if keys and not any(o.table is other and keys == k for o, k in self._cascades):
                    self._cascades.append((self.old_rows(other, children), keys))
                    if str(field.remote_field.on_delete) == "DB_CASCADE":
                        waiting.append((other, children))


class Insert(Write):
    def prepare(self) -> None:
        self._existing = set(self._matches()) if self.statement.may_conflict else set()
        if self.statement.is_upsert:
            self._old = self.old_rows(self.table, self._source())

    def effects(self) -> Iterator[Effect]:
        statement, table = self.statement, self.table
        keys = [] if statement.may_conflict else statement.new_keys(self.room.rows)
        keys = keys or [key for key in self._matches() if key not in self._existing]
        if len(keys) > statement.count:  # Someone else has added some of them.
            return
        if statement.is_upsert:
            for before, after in self._old.pairs():
                yield Effect(table, {key: before[key] for key in after}, after)
        for _, rows in table.walk(self.connection, keys):
            yield Effect(table, {}, self._old.inserted(rows) if statement.is_upsert else rows)

    def _source(self) -> Sql:
        """The rows that the objects became, or conflict with."""
        groups = self.table.unique_fields
        values = [(each, self.statement.values_of(each, self.room.rows)) for each in groups]
        return self.table.matching(self.connection, values)

    def _matches(self) -> list[Key]:
        limit = self.room.rows * len(self.table.unique_fields)
        return self.table.keys(self.connection, self._source(), limit)


class OldRows:
    """Made before a write, for the rows that `source` selects."""

    def __init__(self, write: Write, table: Table, source: Sql) -> None:
        self.write, self.connection, self.table = write, write.connection, table
        self.begin(source)

    def begin(self, source: Sql) -> None:
        raise NotImplementedError

    def pairs(self) -> Iterator[tuple[Rows, Rows]]:
        """After the write: batches of rows as they were, and those of them that are still there."""
        raise NotImplementedError

    def inserted(self, rows: Rows) -> Rows:
        """Those of some new rows that the write inserted, and did not find there."""
        return rows


class LockedRow(OldRows):
    """One row, which is read under the very lock that the write takes first."""

    def begin(self, source: Sql) -> None:
        self.rows = self.table.read(self.connection, source)

    def pairs(self) -> Iterator[tuple[Rows, Rows]]:
        # Without a lock, MySQL may read an old snapshot of a row that the write left as it was.
        where, params = self.table.by_keys(self.connection, list(self.rows))
        lock = " FOR UPDATE" if self.connection.vendor == "mysql" else ""
        yield self.rows, self.table.read(self.connection, (where + lock, params))


class SQLiteRows(OldRows):
    """They are read beforehand. SQLite lets nobody else write until the transaction ends."""

    def begin(self, source: Sql) -> None:
        table, connection, room = self.table, self.connection, self.write.room
        self._rows: Rows = table.read(connection, source, FIRST_BATCH)
        if len(self._rows) < FIRST_BATCH and " JOIN " not in source[0]:  # Which may repeat a row.
            return
        self._rows, size = {}, 0
        for _, rows in table.walk(connection, table.keys(connection, source, room.rows)):
            for key, values in rows.items():
                self._rows[key] = values = self._slimmed(values)
                size += sum(map(size_of, values.values()))
            if size > room.characters:
                break
        self._keep_matching(source)

    def pairs(self) -> Iterator[tuple[Rows, Rows]]:
        for keys, after in self.table.walk(self.connection, list(self._rows)):
            before = {}
            for key in keys:
                if (values := _filled(self._rows.pop(key), after.get(key, {}))) is not None:
                    before[key] = values
            before = self._confirmed(before)
            yield before, {key: values for key, values in after.items() if key in before}

    def _slimmed(self, values: Values) -> Values:
        """Of a long value that the statement leaves alone, a hash tells whether a trigger did."""
        for name in self.write.statement.untouched:
            if size_of(values[name]) > LONG_VALUE:
                values[name] = _Hash(hash(repr(values[name])))
        return values

    def _keep_matching(self, source: Sql) -> None:
        pass

    def _confirmed(self, before: Rows) -> Rows:
        return before


class MySQLRows(SQLiteRows):
    """Until the write commits, a second connection sees each row as the write found it."""

    _other: Any = None

    def inserted(self, rows: Rows) -> Rows:
        committed = self._committed(list(rows))
        return {key: values for key, values in rows.items() if key not in committed}

    def _keep_matching(self, source: Sql) -> None:
        """A row that has stopped matching would be counted in place of one that has begun to."""
        matching = set(self.table.keys(self.connection, source, self.write.room.rows))
        self._rows = {key: values for key, values in self._rows.items() if key in matching}

    def _confirmed(self, before: Rows) -> Rows:
        exposed = {key for key in before if not self.write.is_held(self.table, key)}
        committed = self._committed(list(exposed))
        return {
            key: values
            for key, values in before.items()
            if key not in exposed
            or (key in committed and all(map(is_same, values.values(), committed[key].values())))
        }

    def _committed(self, keys: list[Key]) -> Rows:
        try:
            if keys and self._other is None:
                self._other = self.write.opened.enter_context(closing(self.connection.copy()))
                # An ALTER TABLE that waits for our transaction would make this one wait too.
                fetch(self._other, "SET SESSION lock_wait_timeout = 1", [])
            return self.table.get(self._other, keys)
        except Error as error:  # It must not be taken for an error in the tool's transaction.
            raise ConnectionError from error


class PostgreSQLRows(OldRows):
    """A cursor that is opened before the write, and read after it, gives each row's old version.

    Its xmax then names the transaction that replaced it, which has to be this one.
    """

    # Where others have locked the row, as a foreign key to it does, xmax names a group. Nothing
    # says which it is, and it is an error to ask for the members of a group that does not exist.
    _IS_OURS = """
    WITH own AS (
        SELECT transactionid FROM pg_locks
        WHERE pid = pg_backend_pid() AND locktype = 'transactionid'
    ), oldest AS (SELECT mxid_age(datminmxid) FROM pg_database WHERE datname = current_database())
    SELECT CASE
        WHEN xmax = pg_current_xact_id()::xid OR xmax IN (TABLE own) THEN true
        WHEN mxid_age(xmax) BETWEEN 1 AND (TABLE oldest) THEN EXISTS (
            SELECT FROM pg_get_multixact_members(xmax)
            WHERE mode IN ('upd', 'nokeyupd') AND xid IN (TABLE own)
        )
    END
    FROM (SELECT %s::text::xid AS xmax) AS version
    """

    def begin(self, source: Sql) -> None:
        self._cursor = f"mcp_tools_{next(_cursor_numbers)}"
        self._is_ours = {"0": False}
        columns = self.table.columns(self.connection)
        select = f"SELECT xmax::text, {columns.sql} FROM {source[0]}"
        declare = f"DECLARE {self._cursor} NO SCROLL CURSOR FOR {select}"
        fetch(self.connection, declare, columns.params + source[1])
        self.write.opened.callback(self._close)

    def pairs(self) -> Iterator[tuple[Rows, Rows]]:
        left, size = self.write.room.rows, FIRST_BATCH
        while size := min(size, left):
            fetched = fetch(self.connection, f"FETCH {size} FROM {self._cursor}", [])
            ours = [row[1:] for row in fetched if self._replaced_by_us(row[0])]
            before = self.table.as_rows(ours, self.connection)
            after: Rows = {}
            for keys, after in self.table.walk(self.connection, list(before), size):
                yield {key: before[key] for key in keys}, after
            left = left - size if len(fetched) == size else 0
            size = next_batch(size, before, after)

    def inserted(self, rows: Rows) -> Rows:
        """An upsert locks the rows that it finds, which leaves their xmax set."""
        where, params = self.table.by_keys(self.connection, list(rows))
        keys = self.table.keys(self.connection, (f"{where} AND xmax = '0'", params), len(rows))
        return {key: rows[key] for key in keys}

    def _replaced_by_us(self, xmax: str) -> bool:
        if xmax not in self._is_ours:
            self._is_ours[xmax] = bool(fetch(self.connection, self._IS_OURS, [xmax])[0][0])
        return self._is_ours[xmax]

    def _close(self) -> None:
        """After an error, the rollback closes it."""
        if not self.connection.connection.closed and not is_doomed(self.connection):
            fetch(self.connection, f"CLOSE {self._cursor}", [])


_WRITES: dict[str, type[Write]] = {"INSERT": Insert, "UPDATE": Update, "DELETE": Delete}
_OLD_ROWS: dict[str, type[OldRows]] = {
    "sqlite": SQLiteRows,
    "mysql": MySQLRows,
    "postgresql": PostgreSQLRows,
}


def plan(statement: Statement, room: Room, is_held: Callable[[Table, Key], bool]) -> Write | None:
    """None if its rows can only be counted."""
    connection = statement.connection
    if not room.rows or connection.vendor not in _OLD_ROWS:
        return None
    if statement.verb != "INSERT" and _UNREPEATABLE.search(statement.sql):
        return None
    if connection.vendor == "mysql" and connection.isolation_level == "serializable":
        return None  # Every read would lock.
    if not table_of(statement.model).is_readable(connection):
        return None
    return _WRITES[statement.verb](statement, room, is_held)


class _Hash(int):
    pass


def _filled(slimmed: Values, after: Values) -> Values | None:
    """With the long values back in. None if one of them has changed, and so is lost."""
    for name, value in slimmed.items():
        if isinstance(value, _Hash):
            if name not in after or value != hash(repr(after[name])):
                return None
            slimmed[name] = after[name]
    return slimmed
