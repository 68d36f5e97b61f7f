"""A batch's `sql`: from a query's answer to the arguments of each call."""

import math
import re
from collections import Counter

from mcp_tools.calls.batches import PartState
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.calls.unit import Unit
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import quoted
from mcp_tools.schemas.errors import refuse
from mcp_tools.schemas.results import json_text
from mcp_tools.secrets.masking import MASK
from mcp_tools.sources.expect import EXPECT, takes_expect
from mcp_tools.sources.queries import Answer, Query, querying

_NAME = re.compile(r"[^\W\d][^'(]*")


def rows_from(run: ToolRun, given: JSON, entry: Entry, limit: int) -> list[JSON]:
    """It is a read of its own, ahead of the batch, and under the rules of query_data."""
    caller, filters = run.caller, given.get("filters", {})
    name = caller.registry.built_in_name("query_data")
    query_data = caller.catalog.find(caller.registry, name)
    if query_data is None or run.gate.refusal(query_data):
        raise refuse([f"sql: It needs {name}, which you cannot use here. Send rows instead."])
    if query_data.approval or query_data.confirm:
        raise refuse([f"sql: Each query is put to a person here. Call {name}, and send its rows."])
    if not all(isinstance(each, dict) for each in filters.values()):
        raise refuse(["filters: Give each table an object of its list's arguments."])
    run.count_against(query_data)
    with Unit.within(PartState(run.state), query_data) as unit:
        with querying(run.state, given["sql"], filters) as query:
            rows = _as_arguments(query.answer(limit, "Split the batch up with WHERE."))
            if rows and takes_expect(entry.tool.handler.contract):
                _add_expectations(rows, query, entry)
        unit.end_reading()
        unit.commit({})
    return rows


def _as_arguments(answer: Answer) -> list[JSON]:
    if answer.notes:  # A hidden cell, or a rounded one, must not be written back.
        doubt = json_text(answer.notes)
        raise ToolError(f"Nothing has run, as the query's values may not be exact: {doubt}")
    if any(isinstance(cell, str) and MASK in cell for row in answer.rows for cell in row):
        raise refuse([f"sql: It gives {MASK}, which stands for a secret. Leave that column out."])
    for number, name in enumerate(answer.columns, 1):
        if not _NAME.fullmatch(name):  # SQLite calls it by its SQL, which may spell out a secret.
            raise refuse([f"sql: Column {number} has no name. Give it an argument's, with AS."])
    if twice := [name for name, count in Counter(answer.columns).items() if count > 1]:
        raise refuse([f"sql: Two columns are called {quoted(twice[0])}. Name each with AS."])
    if any(type(cell) is float and not math.isfinite(cell) for row in answer.rows for cell in row):
        raise refuse(["sql: It gives a number that is infinite."])
    return [dict(zip(answer.columns, row, strict=True)) for row in answer.rows]


def _add_expectations(rows: list[JSON], query: Query, entry: Entry) -> None:
    """Each change expects what the query saw in the fields that it sets."""
    if (model := getattr(entry.tool.handler, "model", None)) is None or EXPECT in rows[0]:
        return
    required = entry.tool.handler.contract.input_schema.get("required", ())
    unique = ["id", "pk", *(each.name for each in model._meta.fields if each.unique)]
    if key := next((name for name in unique if name in required and name in rows[0]), None):
        ids = [row[key] for row in rows]
        seen = query.seen(model, rows[0].keys() - {key}, ids, "" if key in unique[:2] else key)
        for row in rows:
            if values := seen.get(str(row[key])):
                row[EXPECT] = values
