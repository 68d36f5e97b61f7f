"""One SQL question over the caller's own lists: which it may read, and loading what it names."""

import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime, tzinfo
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from django.utils import timezone
from pydantic_core import from_json

from mcp_tools.calls import failures, handlers, limits, middleware
from mcp_tools.calls.access import Gate, recheck
from mcp_tools.calls.catalog import Catalog, Entry
from mcp_tools.calls.pipeline import RECHECK_AFTER
from mcp_tools.calls.secrets import CallMask
from mcp_tools.calls.state import CallState, Stopped
from mcp_tools.calls.unit import NO_EFFECT
from mcp_tools.conf import RUN_IN_SITE, get_settings
from mcp_tools.database import watcher
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.questions import form_question
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Tool
from mcp_tools.exceptions import ToolError
from mcp_tools.models.audit import Outcome
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import MCPError, quoted
from mcp_tools.schemas.errors import MAX_NAMES, nearest_names, refuse
from mcp_tools.schemas.results import json_text
from mcp_tools.sources.sql import NARROW, Database, Statement, Unknown
from mcp_tools.sources.tables import (
    Failed,
    Field,
    Layout,
    Listing,
    Source,
    copy_rows,
    is_too_exact,
    model_field,
    shown_rows,
)
from mcp_tools.text import visible

T = TypeVar("T")

MAX_LOADED = 5_000_000  # Rows, of all tables together.
MAX_VIEWED = 10_000  # Rows of one list whose own views are called.
MAX_COLUMNS = 1_000
MAX_LOADING = 60  # Seconds.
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


def offered_lists(catalog: Catalog, registry: Registry) -> Iterator[tuple[str, Entry]]:
    """Those that may be tables, by name, whoever may use them."""
    for entry in catalog.entries(registry):
        if entry.read_only and getattr(entry.tool.handler, "table", None):
            yield entry.tool.name.removeprefix("list_").lower(), entry


def needing_approval(catalog: Catalog, registry: Registry, sql: Any) -> dict[str, Entry]:
    """The lists that some SQL seems to read, of those for which each call must be approved."""
    guarded = {name: each for name, each in offered_lists(catalog, registry) if each.approval}
    try:
        tables = Statement(sql).likely_tables if guarded and isinstance(sql, str) else set()
    except ToolError:
        return {}
    return {
        name: entry
        for name, entry in guarded.items()
        if any(table == name or table.startswith(f"{name}__") for table in tables)
    }


def source_of(entry: Entry) -> Source:
    source: Source = entry.tool.handler.table  # type: ignore[attr-defined]
    return source


def is_free(entry: Entry) -> bool:
    """Whether calling it asks nobody, and uses nothing up."""
    return not (entry.confirm or entry.approval or entry.throttle)


class Lists:
    """The caller's lists, and their other reads, for the length of one call. It is a Reader."""

    def __init__(
        self, state: CallState, filters: dict[str, JSON], approved: Collection[str] = ()
    ) -> None:
        self.state, self.caller, self._gate = state, state.caller, Gate(state.caller)
        self.filters = {name.lower(): arguments for name, arguments in filters.items()}
        self.may_stream = set(get_settings().CALL_MIDDLEWARE) <= {RUN_IN_SITE}
        self._offered = dict(offered_lists(self.caller.catalog, self.caller.registry))
        self._approved = approved
        self._used: dict[Tool, Entry] = {}
        self._deadline = time.monotonic() + MAX_LOADING

    @cached_property
    def zone(self) -> tzinfo:
        """The one that the site gives this user."""
        return self.caller.in_site(timezone.get_current_timezone)

    @cached_property
    def now(self) -> datetime:
        return datetime.now(self.zone)

    @cached_property
    def usable(self) -> dict[str, Entry]:
        return {name: each for name, each in self._offered.items() if self._may_use(each)}

    def owner_of(self, table: str) -> str | None:
        """The list that is this table, or that it would be below."""
        name = table.lower()
        while name and not (name in self._offered and self._may_use(self._offered[name])):
            name = name.rpartition("__")[0]
        return name or None

    def unknown_table(self, name: str, others: list[str]) -> ToolError:
        """The same words for a hidden table as for a missing one."""
        names = list(dict.fromkeys([*self.usable, *others]))
        return ToolError(f"There is no table {quoted(name)}. {_choices(name, names)}")

    def open(self, name: str, purpose: str) -> Listing:
        """It counts as one call of the list."""
        entry, arguments = self._offered[name], self.filters.get(name, {})
        tool = entry.tool
        if entry.approval and name not in self._approved:
            raise ToolError(
                f"Each read of {name} needs approval. Name it after FROM, in query_data."
            )
        if entry.confirm:
            self._confirm(entry, purpose)
        if entry.throttle:
            self._throttle(entry)
        self._use(entry)
        try:
            return source_of(entry).open(self, tool, arguments)
        except Failed as error:
            hint = f" Its arguments go in filters[{name!r}]." if error.is_invalid else ""
            error.args = (f"The table {name} is {tool.name}.{hint} That gave:\n{error}",)
            raise

    @property
    def tools_used(self) -> list[str]:
        return [tool.name for tool in self._used]

    def check_filters(self, opened: Any) -> None:
        if unused := [name for name in self.filters if name not in opened]:
            valid = ", ".join(opened) or "none"
            raise refuse(
                [f"filters: {quoted(unused[0])} is no list read here. Those are: {valid}."]
            )

    def recheck(self) -> None:
        if timezone.now() - self.caller.checked_at > RECHECK_AFTER:
            for entry in self._used.values():
                recheck(self.caller, entry, NO_EFFECT)

    def keep_going(self) -> None:
        if self.state.cancelled:
            raise Stopped
        if time.monotonic() > self._deadline:
            raise ToolError(f"Reading the rows took over {MAX_LOADING} seconds. {NARROW}")

    def mask(self) -> CallMask:
        return CallMask(self.caller.request.user, self.caller.auth)

    def find(self, matches: Callable[[Any], bool]) -> Tool | None:
        for entry in self.caller.catalog.entries(self.caller.registry):
            is_read = matches(entry.tool.handler) and entry.read_only
            if is_read and is_free(entry) and self._may_use(entry):
                self._use(entry)
                return entry.tool
        return None

    def call(self, tool: Tool, arguments: JSON) -> Any:
        contract = tool.handler.contract

        def work(context: Context) -> JSON:
            bound = contract.bind(arguments, context)
            if get_settings().CALL_MIDDLEWARE:
                result = middleware.run(self.state, tool, context, bound)
            else:
                result = handlers.invoke(self.state, bound.run, contract.tool_result)
            return self._mask.result(result, contract.output_schema)

        result = self.run(tool, work)
        text = result["content"][0].get("text", "") if result["content"] else ""
        if result.get("isError"):
            raise Failed(text, is_refusal=True)
        try:
            return from_json(text)
        except ValueError:
            raise Failed("Its result is not data.", is_refusal=True) from None

    def view(self, tool: Tool, arguments: JSON) -> JSON | None:
        try:
            record = self.call(tool, arguments)
        except Failed as error:
            if error.is_refusal:
                return None
            raise
        return record if isinstance(record, dict) else None

    def masked(self, data: Any) -> Any:
        return self._mask.data(data)

    def run(self, tool: Tool, work: Callable[[Context], T]) -> T:
        self.keep_going()
        self._mask = mask = self.mask()

        def with_context() -> T:
            return work(self.caller.context(self.state))

        try:
            with mask:
                has_own = tool.handler.has_own_request
                return with_context() if has_own else self.caller.in_site(with_context)
        except (Failed, MCPError):
            raise
        except Exception as error:
            failure, status = failures.explain(error, tool.name), getattr(error, "status_code", 0)
            may_pass = isinstance(error, limits.Limited) or status == 429 or status >= 500
            raise Failed(
                mask.text(failure.message),
                is_refusal=not (may_pass or failure.reference),
                is_invalid=failure.outcome == Outcome.INVALID,
            ) from None

    def _may_use(self, entry: Entry) -> bool:
        return not self._gate.refusal(entry)

    def _use(self, entry: Entry) -> None:
        self._used[entry.tool] = entry

    def _confirm(self, entry: Entry, purpose: str) -> None:
        title = entry.overrides["title"] or entry.tool.title or entry.tool.name
        message = f"Run {title}?" if entry.confirm is True else str(entry.confirm)
        # As JSON, so that nothing in it can pose as another line of the question.
        detail = visible(json_text({"for": purpose, "filters": self.filters}))
        question = form_question(f"{message}\n\nAll of its rows would be read.\n{detail}", None)
        if not self.state.ask(question, None).accepted:
            raise failures.Declined("The user did not confirm, so nothing was read.")

    def _throttle(self, entry: Entry) -> None:
        def give_up() -> bool:
            return self.state.cancelled

        # A call that asks a question runs again from the top, and counts once.
        once, lifetime = f"{self.state.answers.id} {entry.label}", get_settings().ASK_TIMEOUT
        with watcher.only():
            if limits.is_first_use(once, lifetime, give_up):
                limits.throttle_tool(entry.throttle, self.caller.identity, entry.label, give_up)


class Table:
    """The columns of a list's rows, or of a list in each of them. It is a Sink."""

    def __init__(self, name: str, layout: Layout, lists: Lists, above: Field | None = None) -> None:
        self.name, self.layout, self.above, self._lists = name, layout, above, lists
        self.zone, self.mask = lists.zone, lists.mask
        self.columns: dict[str, Field] = {}  # The field that gives each.
        self.types: dict[str, str] = {}
        self.below: dict[str, Table] = {}  # By their key in its rows.
        self.database: Database | None = None  # Once the query has named it.
        self.wanted: list[str] | None = []  # None for every column that any row has.
        self.count = 0
        self.hidden: Counter[str] = Counter()  # Rows, by the key that they lack.
        self.rounded: set[str] = set()
        self._spellings: dict[str, str] = {}
        for each in list(layout.fields.values()):
            self._declare(each)

    @property
    def wanted_fields(self) -> dict[str, Field]:
        return self.columns if self.wanted is None else {n: self.columns[n] for n in self.wanted}

    def create_in(self, database: Database) -> None:
        self.database = database
        database.create(self.name, {name: _affinity(kind) for name, kind in self.types.items()})

    def learn(self, record: JSON) -> None:
        """Take up the columns of one more row."""
        for key, value in record.items():
            if (each := self.layout.fields.get(key)) is None:
                each = self.layout.fields[key] = self.layout.field_for(key, value)
                self._declare(each)
            if each.rows:
                for item in self.below[key].items_in(value, None):
                    self.below[key].learn(item)
            elif isinstance(value, dict):
                for name in each.cells(value, self.zone):
                    self._add(name, each, "")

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
        return statement.text(self._lists.now, types)

    def notes(self) -> JSON:
        hidden, notices = {}, list[str]()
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
        lines += [f"In {each.name}: {_choices(name, list(each.columns))}" for each in tables]
        lines += [
            f"{top.name} has no rows for you, so not all of its columns are known."
            for top, listing in self._opened.values()
            if listing.count == 0
        ]
        return ToolError("\n".join(lines))

    def _notices(self, table: Table) -> Iterator[str]:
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
        signs = {"*", "/", "+", "-", "<", ">", "between", "order", "min", "max", "cast", "round"}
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

    def search(self) -> None:
        def learn(records: list[JSON]) -> None:
            for record in records:
                self._top.learn(record)

        self._read(None, learn)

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


def _affinity(kind: str) -> str:
    return _AFFINITIES.get(kind, "TEXT")


def _choices(wrong: str, names: list[str]) -> str:
    if len(names) <= MAX_NAMES:
        return f"Valid ones: {', '.join(names) or 'none'}."
    return nearest_names(wrong, names) or f"describe_data gives the {len(names):,} valid ones."
