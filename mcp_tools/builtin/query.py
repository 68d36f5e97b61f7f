"""describe_data and query_data: one SQL question over what the caller's own lists show."""

import csv
import io
import re
import unicodedata
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any, Literal, cast

from django.http import FileResponse

from mcp_tools.builtin import charts
from mcp_tools.calls.access import BuiltIn, Gate
from mcp_tools.calls.catalog import Catalog, Entry
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.calls.state import CallState
from mcp_tools.conf import get_settings
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.functions import FunctionWithOwnPass
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Hint
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON, wire_types
from mcp_tools.schemas.results import data_result, json_text
from mcp_tools.sources.lists import Lists, is_free, needing_approval, offered_lists, source_of
from mcp_tools.sources.mistakes import codes_of
from mcp_tools.sources.queries import Query, Table, querying, table_of
from mcp_tools.sources.tables import Failed

MAX_UNASKED = 8  # With no more lists than this, their columns are given at once.
MAX_DESCRIBED = 25
MAX_FILE_SIZE = 2**28

_FORMULA = re.compile(r"[\s\0]*[=+\-@]|[\t\r\n]")


def describe_data(
    ctx: Context, tables: list[str] | None = None, filters: dict[str, JSON] | None = None
) -> Any:
    """
    Args:
        tables: Give the columns of these.
        filters: As for the query, where a list requires an argument.
    """
    lists = Lists(cast(CallState, ctx._link), filters or {})
    described: JSON = {"user": str(ctx.user.get_username()) or None}
    described |= {"now": f"{lists.now:%Y-%m-%d %H:%M}", "time_zone": str(lists.now.tzinfo)}
    if tables:
        if len(tables) > MAX_DESCRIBED:
            raise ToolError(f"tables: Name at most {MAX_DESCRIBED}.")
        described["tables"] = _named(lists, tables)
    elif len(lists.usable) <= MAX_UNASKED:
        described["tables"] = _every(lists)
    else:
        lists.check_filters(())
        described["tables"] = list(lists.usable)
        described["notice"] = "Pass tables= for their columns, and for the tables below them."
    return _as_result(described)


def query_data(
    ctx: Context,
    sql: str,
    filters: dict[str, JSON] | None = None,
    format: Literal["rows", "csv"] = "rows",
    show: charts.Show | None = None,
) -> Any:
    """
    Args:
        sql: One SELECT, in SQLite's dialect.
        filters: By table, arguments of its list tool that narrow the rows first.
        format: csv gives a file, for many rows.
        show: Show the user up to 10,000 rows, of which you may get only a few. Do not retype them.
            For a chart, select a label and then numbers, or a label, a series and a number.
    """
    if show and format == "csv":
        raise ToolError("Pass show or format='csv', not both. What is shown can be downloaded.")
    state = cast(CallState, ctx._link)
    approved = needing_approval(state.caller.catalog, state.caller.registry, sql)
    with querying(state, sql, filters, approved) as query:
        if format == "rows":
            return wire_types.CallToolResult.model_validate(_rows_result(query, state, show))
        notes = query.notes()
        with query.running() as (columns, rows):
            file = _as_csv(columns, rows)
    return [file, json_text(notes)] if notes else file


def _rows_result(query: Query, state: CallState, show: charts.Show | None) -> JSON:
    limit = get_settings().MAX_ROWS
    if not state.shows_view_of(state.caller.registry.built_in_name("query_data")):
        answer, notice = query.answer(limit), "The user was shown no table or chart."
        notes = charts.with_notice(answer.notes, notice) if show else answer.notes
        return data_result({"columns": answer.columns, "rows": answer.rows, **notes})
    if show:
        answer = query.answer(max(limit, charts.MAX_SHOWN))
    else:
        answer = query.answer(limit, "Group them, add a LIMIT, or pass show='table'.")
    return charts.result_with_view(answer, show)


def _as_result(data: JSON) -> Any:
    return wire_types.CallToolResult.model_validate(data_result(data))


def _named(lists: Lists, names: list[str]) -> JSON:
    owners = {name.lower(): lists.owner_of(name) for name in names}
    opened = dict.fromkeys(filter(None, owners.values()))
    lists.check_filters(opened)
    described = {name: text for owner in opened for name, text in _described(lists, owner)}
    if unknown := [name for name in owners if name not in described]:
        raise lists.unknown_table(unknown[0], list(described))
    return described


def _every(lists: Lists) -> JSON:
    lists.check_filters(lists.usable)
    described: JSON = {}
    for name, entry in lists.usable.items():
        if not is_free(entry):
            described[name] = "Name it in tables= for its columns."
            continue
        try:
            described |= _described(lists, name)
        except Failed as error:  # One list must not hide the others.
            described[name] = str(error)
    return described


def _described(lists: Lists, name: str) -> Iterator[tuple[str, Any]]:
    top = table_of(name, lists.open(name, "its columns"), lists)
    for table in (top, *top.below.values()):
        yield table.name, {column: _column(lists, table, column) for column in table.columns}


def _column(lists: Lists, table: Table, name: str) -> str:
    each, kind = table.columns[name], table.types[name] or table.seen.get(name, "any")
    if each.related and name == each.id_name:
        model = each.related._meta.concrete_model
        targets = [
            other
            for other, entry in lists.usable.items()
            if getattr(getattr(source_of(entry).model, "_meta", None), "concrete_model", 0) is model
        ]
        return f"{kind}, joins {' or '.join(targets)}" if targets else kind
    if each.choices and name == (each.name or each.key):
        return f"{kind}: {codes_of(each.choices)}"
    return kind


def _as_csv(columns: list[str], rows: Iterable[list[Any]]) -> FileResponse:
    file = SpooledTemporaryFile(2**20)  # noqa: SIM115  # The response closes it.
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    try:
        # All text is quoted, or a spreadsheet that splits at semicolons would find new cells.
        writer, size = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC), 0
        for row in chain([columns], rows):
            if (size := size + writer.writerow(map(_as_text, row))) > MAX_FILE_SIZE:
                raise ToolError("The file is too large. Select fewer rows or columns.")
    except BaseException:
        text.close()
        raise
    # Excel needs the byte order mark to read UTF-8. Some programs trip on it, so ASCII has none.
    is_ascii = text.detach().tell() == len(BOM_UTF8) + size
    file.seek(len(BOM_UTF8) if is_ascii else 0)
    kind = "text/csv; charset=utf-8"
    return FileResponse(file, as_attachment=True, filename="query.csv", content_type=kind)


def _as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that begins as a formula does, even in quotes."""
    if isinstance(value, str) and _FORMULA.match(unicodedata.normalize("NFKC", value)):
        return f"'{value}"
    return value


def _entry_for(entry: Entry, catalog: Catalog, registry: Registry, arguments: JSON) -> Entry:
    """A query needs the approval of each list that it reads."""
    if not (lists := needing_approval(catalog, registry, arguments.get("sql"))):
        return entry

    def admit(run: ToolRun) -> None:
        """A list that is hidden from the caller must not show itself by waiting for approval."""
        gate = Gate(run.caller)
        if hidden := [name for name, each in lists.items() if gate.refusal(each)]:
            raise Lists(run.state, {}).unknown_table(hidden[0], [])

    parts = list(lists.values())
    return entry.adapted(parts, approvals=[each.approval for each in parts], admit=admit)


def _has_a_table(gate: Gate) -> bool:
    lists = offered_lists(gate.caller.catalog, gate.caller.registry)
    return any(not gate.refusal(entry) for _, entry in lists)


TOOLS = [
    BuiltIn(
        handler=FunctionWithOwnPass(describe_data),
        name="describe_data",
        description="Get the tables and columns that {query_data} reads, and today's date.",
        annotations=Hint.READ_ONLY | ~Hint.OPEN_WORLD,
        needs_site_tools=True,
        is_listed_for=_has_a_table,
    ),
    BuiltIn(
        handler=FunctionWithOwnPass(query_data),
        name="query_data",
        description="Count, add up, rank or join the site's data with SQL, instead of paging "
        "through lists. Each list tool is a table, named without list_, with all that you may see "
        "of its rows. Call {describe_data} first. Times are local, as "
        "'YYYY-MM-DD HH:MM:SS[.ffffff]'.",
        annotations=Hint.READ_ONLY | ~Hint.OPEN_WORLD,
        needs_site_tools=True,
        is_listed_for=_has_a_table,
        for_call=_entry_for,
        ui="mcp_tools/ui/query.html",
        ui_arguments=("show",),
        meta={"ui": {"prefersBorder": True}},
    ),
]
