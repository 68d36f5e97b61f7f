"""One SQL question over the caller's own lists: finding what it names, and loading that."""

import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from mcp_tools.calls import limits
from mcp_tools.calls.state import CallState, Stopped
from mcp_tools.conf import get_settings
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import quoted
from mcp_tools.schemas.results import json_text
from mcp_tools.sources import mistakes
from mcp_tools.sources.lists import Lists, valid_names
from mcp_tools.sources.sql import Database, Statement, Unknown
from mcp_tools.sources.tables import (
    Field,
    GoesByPage,
    Layout,
    Listing,
    copy_rows,
    is_too_exact,
    model_field,
    shown_rows,
)

MAX_LOADED = 5_000_000  # Rows, of all tables together.
MAX_VIEWED = 10_000  # Rows of one list whose own views are called.
MAX_COLUMNS = 1_000
MAX_WAIT = 120  # Seconds, for a turn.
FEW = 200  # So many rows can all be looked at, in case one has a column that the first lacks.

# Loading keeps the GIL busy, and the site's own pages need it too.
_turns = threading.BoundedSemaphore(2)

_AFFINITIES = {"": "", "integer": "INTEGER", "boolean": "INTEGER"}
_AFFINITIES |= dict.fromkeys(["real", "decimal", "seconds"], "REAL")
_AMOUNT = re.compile(r"[^\w\s]{0,3}(?:[A-Z]{3})?\s?-?\d[\d.,\s]*(?:[^\w\s]|[A-Za-z]{1,3})?")


@dataclass
class Answer:
    columns: list[str]
    rows: list[list[Any]]
    notes: JSON  # What the reader must know beside the rows. It is often empty.


@contextmanager
def querying(
    state: CallState, sql: str, filters: dict[str, JSON] | None, approved: Collection[str] = ()
) -> Iterator["Query"]:
    """Gives the query with its tables loaded. Never call it inside a site pass.

    `approved` names the lists whose approval this call has had. Raises ToolError, or Pending if
    a list is to be confirmed.
    """
    statement = Statement(sql)
    with _turn(state), closing(Database()) as database:
        lists = Lists(state, filters or {}, approved)
        yield Query(statement, lists, database)
    lists.recheck()


@contextmanager
def _turn(state: CallState) -> Iterator[None]:
    deadline = time.monotonic() + MAX_WAIT
    while not _turns.acquire(timeout=0.1):
        if state.cancelled:
            raise Stopped
        if time.monotonic() > deadline:
            raise limits.Limited("The server is busy with other queries.", 10)
    try:
        yield
    finally:
        _turns.release()


class Table:
    """The columns of a list's rows, or of a list in each of them. It is a Sink."""

    def __init__(self, name: str, layout: Layout, lists: Lists, above: Field | None = None) -> None:
        self.name, self.layout, self.above, self._lists = name, layout, above, lists
        self.zone, self.mask = lists.zone, lists.mask
        self.columns: dict[str, Field] = {}  # The field that gives each.
        self.types: dict[str, str] = {}
        self.seen: dict[str, str] = {}  # For columns of no known type, that of their first value.
        self.below: dict[str, Table] = {}  # By their key in its rows.
        self.database: Database | None = None  # Once the query has named it.
        self.wanted: list[str] | None = []  # None for every column that any row has.
        self.count = 0
        self.hidden: Counter[str] = Counter()  # Rows, by the key that they lack.
        self.rounded: set[str] = set()
        self.numbers: set[str] = set()  # The columns that a sum need not check.
        self._spellings: dict[str, str] = {}
        for each in list(layout.fields.values()):
            self._declare(each)

    @property
    def wanted_fields(self) -> dict[str, Field]:
        return self.columns if self.wanted is None else {n: self.columns[n] for n in self.wanted}

    def create_in(self, database: Database) -> None:
        self.database = database
        columns = self.wanted or self.types
        database.create(self.name, {name: _affinity(self.types[name]) for name in columns})

    def clear(self) -> None:
        """Forget its rows."""
        self.count, self.hidden, self.rounded, self.numbers = 0, Counter(), set(), set()
        if self.database:
            self.create_in(self.database)

    def learn(self, record: JSON) -> None:
        """Take up the columns of one more row."""
        for key, value in record.items():
            if (each := self.layout.fields.get(key)) is None:
                each = self.layout.fields[key] = self.layout.field_for(key, value)
                self._declare(each)
            if each.rows:
                for item in self.below[key].items_in(value, None):
                    self.below[key].learn(item)
            elif isinstance(value, dict) or not each.type:
                for name, cell in each.cells(value, self.zone).items():
                    self._add(name, each, "")
                    if cell is not None:
                        self.seen.setdefault(name, _type_of(cell))

    def items_in(self, value: Any, parent: Any) -> list[JSON]:
        """Its rows, from the list that a parent has."""
        key, items = self.layout.item, value if isinstance(value, list) else []
        rows = [{key: item} for item in items] if key else items
        return [{**row, self.layout.parent: parent} for row in rows if isinstance(row, dict)]

    def add_records(self, records: list[JSON]) -> None:
        if self.wanted is None:
            for record in records:
                self.learn(record)
        wanted, values = self.wanted_fields, list[Any]()
        fields = {each.key: each for each in wanted.values()}
        for record in records:
            cells: JSON = {}
            for key, each in fields.items():
                if key not in record:
                    continue
                cells = each.cells(record[key], self.zone) | cells
                self.hidden[key] -= 1
                if each.type == "decimal" and is_too_exact(record[key]):
                    self.note_rounding(key)
            values += map(cells.get, wanted)
        self._insert(list(wanted), values)

    def add_values(self, columns: list[str], values: list[Any]) -> None:
        self._insert(columns, values)
        for key in {self.columns[name].key for name in columns}:
            self.hidden[key] -= len(values) // len(columns)

    def note_rounding(self, column: str) -> None:
        self.rounded.add(column)

    def note_numbers(self, column: str) -> None:
        self.numbers.add(column)

    def _insert(self, columns: list[str], values: list[Any]) -> None:
        assert self.database is not None
        self._lists.keep_going()
        self.count += len(values) // len(columns)
        if self.count > MAX_LOADED:
            raise ToolError(f"{self.name} has over {MAX_LOADED:,} rows. Narrow it with filters.")
        self.database.insert(self.name, columns, values)

    def _declare(self, each: Field) -> None:
        if each.rows:
            name = f"{self.name}__{each.key.lower().replace('-', '_')}"
            self.below[each.key] = Table(name, each.rows, self._lists, each)
        else:
            for name, kind in each.columns.items():
                self._add(name, each, kind)

    def _add(self, name: str, each: Field, kind: str) -> None:
        if name in self.columns:
            return
        if self._spellings.setdefault(name.lower(), name) != name or len(self.types) >= MAX_COLUMNS:
            raise ToolError(f"{self.name} is no table: SQLite cannot hold its column {name!r}.")
        self.columns[name], self.types[name] = each, kind
        if self.database:
            self.database.add_column(self.name, name, _affinity(kind))


def table_of(name: str, listing: Listing, lists: Lists) -> Table:
    table = Table(name, listing.layout, lists)
    for record in listing.samples:
        table.learn(record)
    if not table.columns:  # It has no rows, and nothing else says what they would have.
        table.learn({listing.key: None})
    return table


class Query:
    """Making one loads what its SQL names."""

    def __init__(self, statement: Statement, lists: Lists, database: Database) -> None:
        self._statement, self._lists, self._database = statement, lists, database
        self._opened: dict[str, tuple[Table, Listing]] = {}
        self._searched: set[str] = set()  # The lists of which every row has been looked at.
        self._text = self._load()
        self._doubts = mistakes.check(statement, list(self._loaded_columns()))

    @contextmanager
    def running(self) -> Iterator[tuple[list[str], Iterator[list[Any]]]]:
        """The names of the result's columns, and its rows, which must be read in here."""
        state = self._lists.state
        try:
            with self._database.running(
                self._statement, self._text, lambda: state.cancelled
            ) as run:
                yield run
        except Unknown as unknown:
            raise self.refusal(unknown) from None

    def answer(self, max_rows: int, advice: str = "Group them, or add a LIMIT.") -> Answer:
        found, room = [], get_settings().MAX_TEXT_LENGTH
        with self.running() as (columns, rows):
            for row in islice(rows, max_rows + 1):
                found.append(row)
                if (room := room - len(json_text(row))) < 0:
                    raise ToolError("The result is too large. Select fewer rows, or less text.")
        if len(found) > max_rows:
            raise ToolError(f"The result has over {max_rows:,} rows. {advice}")
        return Answer(columns, found, self.notes())

    def seen(
        self, model: Any, keys: Collection[str], ids: Collection[Any], by: str = ""
    ) -> dict[str, JSON]:
        """What was loaded of these keys of a model's rows, by the text of each row's id.

        `by` names a unique column that stands for the id.
        A relation gives its id. A cell that is NULL is left out if any in its column are hidden.
        """
        found: dict[str, JSON] = {}
        wanted_ids = set(map(str, ids))
        for table in self._named:
            own = getattr(table.layout.model, "_meta", None)
            if not own or own.concrete_model is not model._meta.concrete_model or table.layout.item:
                continue
            loaded = table.wanted_fields
            names = [by] if by else ["id", "pk", own.pk.name]
            key = next((name for name in names if name in loaded), None)
            columns = {
                name: each
                for name, each in loaded.items()
                if each.key in keys and name == (each.id_name if each.has_id else each.key)
            }
            for id_, *row in self._database.rows(table.name, [key, *columns]) if key else ():
                for (_, each), value in zip(columns.items(), row, strict=True):
                    is_known = value is not None or not table.count + table.hidden[each.key]
                    if str(id_) in wanted_ids and is_known:
                        found.setdefault(str(id_), {})[each.key] = each.as_shown(value, table.zone)
        return found

    @property
    def _tables(self) -> dict[str, Table]:
        tops = [table for table, _ in self._opened.values()]
        return {each.name: each for top in tops for each in (top, *top.below.values())}

    @property
    def _named(self) -> list[Table]:
        return [table for table in self._tables.values() if table.database]

    def _load(self) -> str:
        """Fill the database, and give the SQL to run."""
        statement, read = self._statement, self._resolve()
        self._lists.check_filters(self._opened)
        types = {"text"}
        for table in self._named:
            names = {column for name, column in read if name == table.name}
            # SQLite does not report the columns that these two join by.
            if "using" in statement.words:
                names |= {each for each in table.columns if each.lower() in statement.names}
            is_whole = statement.has_star and names >= table.columns.keys()
            wanted = [each for each in table.columns if each in names] or [*table.columns][:1]
            table.wanted = None if is_whole or "natural" in statement.words else wanted
            table.create_in(self._database)  # Again, as even an empty column slows each row.
            # A column of no known type may hold either.
            types |= {table.types[each] or "decimal" for each in names & table.types.keys()}
            types |= {"datetime" for each in names if table.types.get(each) == ""}
        for top, listing in self._opened.values():
            tables = [each for each in (top, *top.below.values()) if each.database]
            _Loader(top, listing, self._lists).load(tables)
        if statement.words.count("select") > 1:  # SQLite makes its own indexes only for joins.
            for table in self._named:
                for name in table.wanted_fields:
                    if name == "id" or name.endswith("_id"):
                        self._database.index(table.name, name)
        return statement.text(self._lists.now, types, self._numbers())

    def _numbers(self) -> dict[str, str]:
        """The names that stand for the same kind of number, whichever table they are taken from."""
        kinds: dict[str, set[str]] = defaultdict(set)
        for table in self._named:
            for name in table.columns:
                kinds[name.lower()].add(table.types[name] if name in table.numbers else "")
        return {name: min(each) for name, each in kinds.items() if len(each) == 1 and all(each)}

    def notes(self) -> JSON:
        hidden, notices = {}, list(self._doubts)
        for table in self._named:
            for name, each in table.wanted_fields.items():
                if count := table.count + table.hidden[each.key]:
                    hidden[f"{table.name}.{name}"] = count
            notices += self._notices(table)
        for top, _ in self._opened.values():
            for key, table in top.below.items():
                if top.hidden[key] > 0:
                    notices.append(
                        f"{table.name} lacks what is hidden from you on {top.hidden[key]:,} rows "
                        f"of {top.name}."
                    )
        if hidden:
            notices.append("hidden counts the cells that are NULL because you may not see them.")
        notes: JSON = {"hidden": hidden, "notice": " ".join(notices)}
        return {key: value for key, value in notes.items() if value}

    def refusal(self, unknown: Unknown) -> ToolError:
        if unknown.kind == "table":
            return self._lists.unknown_table(unknown.name, list(self._tables))
        name, tables = unknown.name.rpartition(".")[2], self._named
        lines = [f"There is no column {quoted(unknown.name)}.{self._statement.advice('')}"]
        if self._statement.has_in_double_quotes(name):
            lines[0] += " Text goes in single quotes."
        lines += [f"In {each.name}: {valid_names(name, list(each.columns))}" for each in tables]
        lines += [
            f"{top.name} has no rows for you, so not all of its columns are known."
            for top, listing in self._opened.values()
            if listing.count == 0
        ]
        return ToolError("\n".join(lines))

    def _loaded_columns(self) -> Iterator[mistakes.Column]:
        names = self._statement.names
        for table in self._named:
            for name, each in table.wanted_fields.items():
                if name.lower() in names:
                    is_main = name == (each.name or each.key)
                    yield mistakes.Column(
                        name,
                        table.types[name],
                        each.choices if is_main else {},
                        self._database.first(table.name, name, 50),
                        partial(self._database.find, table.name, name),
                        each.id_name if is_main and each.has_id and each.has_value else "",
                    )

    def _notices(self, table: Table) -> Iterator[str]:
        if not table.count:  # An empty answer, or "none has one", would look like a finding.
            yield f"{table.name} has no rows that you may see."
        for name, each in table.wanted_fields.items():
            is_shown = table.count and not table.count + table.hidden[each.key]
            is_named = name.lower() in self._statement.names
            if is_shown and is_named and not self._database.first(table.name, name, 1):
                yield f"{table.name}.{name} is empty on every row."
        for name in sorted(table.rounded):
            yield f"{table.name}.{name} is rounded to 15 digits."
        for name, each in table.wanted_fields.items():
            is_free_text = table.types[name] in ("", "text") and not each.related
            if is_free_text and name.lower() in self._statement.names and self._computes():
                values = self._database.first(table.name, name, 50)
                amounts = [v for v in values if isinstance(v, str) and _AMOUNT.fullmatch(v)]
                if len(amounts) > len(values) / 2:
                    yield (
                        f"{table.name}.{name} is text, such as {quoted(amounts[0])}. It sorts and "
                        "compares as text, and may count as 0, until replace() and CAST make it "
                        "a number."
                    )

    def _computes(self) -> bool:
        signs = {"*", "/", "+", "-", "<", ">", "<=", ">=", "between", "order", "min", "max"}
        signs |= {"cast", "round"}
        words = " ".join(self._statement.words).replace("( * )", "").split()
        return not signs.isdisjoint(words)

    def _resolve(self) -> set[tuple[str, str]]:
        """Only SQLite can tell which of the names in a query are tables, so it is asked."""
        while True:
            try:
                return self._database.reads(self._statement, self._lists.now)
            except Unknown as unknown:
                find = self._find_table if unknown.kind == "table" else self._find_column
                if not find(unknown.name):
                    raise self.refusal(unknown) from None

    def _find_table(self, name: str) -> bool:
        name = name.lower().removeprefix("main.")
        if (owner := self._lists.owner_of(name)) is None:
            return False
        if owner not in self._opened:
            listing = self._lists.open(owner, self._statement.sql)
            self._opened[owner] = table_of(owner, listing, self._lists), listing
        if name not in self._tables:
            self._search(owner, name.removeprefix(f"{owner}__"), [self._opened[owner][0]])
        table = self._tables.get(name)
        if table is None or table.database:
            return False
        table.create_in(self._database)
        self._lists.caller.tables_read[name] = self._lists.tools_used
        return True

    def _find_column(self, name: str) -> bool:
        key = name.rpartition(".")[2].partition("__")[0].lower().removesuffix("_id")
        for owner, (top, _) in self._opened.items():
            if self._search(owner, key, [t for t in (top, *top.below.values()) if t.database]):
                return True
        return False

    def _search(self, owner: str, key: str, tables: list[Table]) -> bool:
        """Look at every row, as the few that were seen may lack a key that others have."""
        top, listing = self._opened[owner]
        models = [each.layout.model for each in tables if not each.layout.is_complete]
        is_likely = any(
            model_field(each, key) or hasattr(each, key) for each in filter(None, models)
        )
        count = MAX_VIEWED if listing.count is None else listing.count
        if owner in self._searched or not models or count > (MAX_VIEWED if is_likely else FEW):
            return False
        self._searched.add(owner)
        _Loader(top, listing, self._lists).search()
        return True


class _Loader:
    """Fills some of the tables of one list, each in the quickest way that gives its columns."""

    def __init__(self, top: Table, listing: Listing, lists: Lists) -> None:
        self._top, self._listing, self._lists = top, listing, lists

    def load(self, tables: list[Table]) -> None:
        self._attempt(partial(self._load, tables))

    def search(self) -> None:
        def learn(records: list[JSON]) -> None:
            for record in records:
                self._top.learn(record)

        self._attempt(partial(self._read, None, learn))

    def _attempt(self, work: Callable[[], None]) -> None:
        """And again page by page, if the queryset turns out not to stand for the pages."""
        try:
            work()
        except GoesByPage:
            self._listing.stream = None
            for table in (self._top, *self._top.below.values()):
                table.clear()
            work()

    def _load(self, tables: list[Table]) -> None:
        stream = self._listing.stream
        direct = [each for each in tables if stream and self._is_direct(each)]

        def copy(rows: Any) -> None:
            for table in direct:
                own = table.layout.below(rows) if table.layout.below else rows
                copy_rows(own, table.layout, dict(table.wanted_fields), table)

        if stream and direct:
            stream(copy)
        if others := [each for each in tables if each not in direct]:
            self._load_records(others)

    def _is_direct(self, table: Table) -> bool:
        if table is not self._top and table.layout.below is None:
            return False
        is_known = table.wanted is not None or table.layout.is_complete
        return is_known and all(each.is_streamed for each in table.wanted_fields.values())

    def _load_records(self, tables: list[Table]) -> None:
        """By way of the list's own rows, which hold those of the tables below them."""
        top, parent = self._top, self._listing.key

        def add(records: list[JSON]) -> None:
            for table in tables:
                if table.above is None:
                    table.add_records(records)
                    continue
                key = table.above.key
                top.hidden[key] += sum(key not in record for record in records)
                rows = [table.items_in(each.get(key), each.get(parent)) for each in records]
                table.add_records([row for each in rows for row in each])

        fields = [each.above for each in tables if each.above]
        fields += top.wanted_fields.values() if top in tables else ()
        wants_all = top in tables and top.wanted is None and not top.layout.is_complete
        self._read(None if wants_all else fields, add)

    def _read(self, fields: list[Field] | None, add: Callable[[list[JSON]], None]) -> None:
        """Give `add` the list's rows, with at least these fields, or else with all."""
        listing, layout = self._listing, self._top.layout
        wanted = list(layout.fields.values()) if fields is None else fields
        missing = [each for each in wanted if not (listing.stream and each.is_streamed)]
        view = listing.view if fields is None or any(e.is_in_view for e in missing) else None
        if view and (listing.count or 0) > MAX_VIEWED:
            raise self._too_many_views(missing)
        waiting: list[JSON] = []  # A view is a request of its own, so it waits for the list's end.

        def take(records: list[JSON]) -> None:
            self._lists.keep_going()
            (waiting.extend if view else add)(records)
            if len(waiting) > MAX_VIEWED:
                raise self._too_many_views(missing)

        def copy(rows: Any) -> None:
            keys = {listing.key, *listing.view_keys, *(e.key for e in wanted if e.is_streamed)}
            for records in shown_rows(rows, layout, keys, self._top):
                take(records)

        if listing.stream and all(each.is_in_view for each in missing):
            listing.stream(copy)
        else:
            for records in listing.pages():
                take(records)
        for start in range(0, len(waiting), 100):
            assert view is not None
            add([{**(view(each) or {}), **each} for each in waiting[start : start + 100]])

    def _too_many_views(self, missing: list[Field]) -> ToolError:
        names = ", ".join(dict.fromkeys(each.key for each in missing if each.is_in_view))
        return ToolError(
            f"{names or '*'} of {self._top.name} is read a row at a time, which is limited to "
            f"{MAX_VIEWED:,} rows. Narrow the rows with filters, or name other columns."
        )


def _type_of(cell: Any) -> str:
    if isinstance(cell, str):
        return "json" if cell[:1] + cell[-1:] in ("{}", "[]") else "text"
    return {bool: "boolean", int: "integer"}.get(type(cell), "real")


def _affinity(kind: str) -> str:
    return _AFFINITIES.get(kind, "TEXT")
