"""A query's rows for a person to look at, as a table or a chart, while the model gets a few.

What only the person gets goes in the result's _meta, which a client passes to the view and not to
the model. templates/mcp_tools/ui/query.html draws it.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal

from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import quoted
from mcp_tools.schemas.results import data_result
from mcp_tools.sources.queries import Answer

Show = Literal["table", "bar", "line"]

KEY = "django-mcp-tools/shown"
MAX_SHOWN = 10_000
MAX_WHOLE, SAMPLE = 25, 5  # The model gets a result of up to 25 rows whole, or else the first 5.
MAX_BARS, MAX_SERIES = 400, 8
MAX_VALUE = 1e300  # An axis that reached further would overflow a float.

_SHAPES = (
    "Select a label and then a column of numbers for each series, or else a label, the name of "
    "the series, and a number. If that name is a number, such as a year, CAST it AS TEXT."
)


def result_with_view(answer: Answer, show: Show | None) -> JSON:
    rows, count, notes = answer.rows, len(answer.rows), answer.notes
    drawn = [row for row in rows if row[0] is not None] if show == "line" else rows
    chart = _chart(answer.columns, drawn, show) if show in ("bar", "line") and rows else None
    if left_out := count - len(drawn):
        label = quoted(answer.columns[0])
        notes = with_notice(notes, f"Rows with no {label} are not on the line: {left_out:,}.")
    data: JSON = {"columns": answer.columns, "rows": rows, **notes}
    if show:
        notice = _what_is_shown(chart) if rows else "The user is shown only that there are no rows."
        if count > MAX_WHOLE:
            # Under another key, so that neither a model nor a program takes them for the rows.
            data = {"columns": answer.columns, "row_count": count, "first_rows": rows[:SAMPLE]}
            notice += (
                f" They have all {count:,} rows, and you have only the first {SAMPLE}. Conclude "
                "nothing about the rest: query for any total, extreme or trend."
            )
        data |= with_notice(notes, notice)
    exact = list(map(_for_javascript, rows))
    shown = {
        "rows": exact if exact != data.get("rows") else None,  # Or the view reads the model's.
        "chart": chart,
        "notice": notes.get("notice"),
    }
    return {**data_result(data), "_meta": {KEY: {k: v for k, v in shown.items() if v}}}


def _what_is_shown(chart: JSON | None) -> str:
    """The model cannot see a chart, so it learns here if its columns were not read as it meant."""
    if not chart:
        return "The user is shown this as a table."
    names = [chart["measure"]] if chart["measure"] else [each["name"] for each in chart["series"]]
    values = " and ".join(map(quoted, names))
    return (
        f"The user is shown this as a {chart['kind']} chart of {values} by {quoted(chart['by'])}."
    )


def with_notice(notes: JSON, notice: str) -> JSON:
    return {**notes, "notice": f"{notice} {notes.get('notice', '')}".strip()}


def _for_javascript(cells: list[Any]) -> list[Any]:
    """Its numbers would lose the last digits of a long id, so the view makes a BigInt of these."""
    return [{"digits": str(n)} if type(n) is int and abs(n) >= 2**53 else n for n in cells]


def _chart(columns: list[str], rows: list[list[Any]], kind: str) -> JSON:
    if len(columns) < 2:
        raise ToolError(f"A chart needs at least two columns. {_SHAPES}")
    is_long = len(columns) == 3 and any(isinstance(row[1], str) for row in rows)
    for index in range(1 + is_long, len(columns)):
        if texts := [row[index] for row in rows if isinstance(row[index], str)]:
            raise ToolError(
                f"{quoted(columns[index])} cannot be drawn, as {quoted(texts[0])} is not a number. "
                f"{_SHAPES}"
            )
    sizes = [abs(value) for row in rows for value in row[1 + is_long :] if value is not None]
    if not sizes:
        raise ToolError("There is nothing to draw, as every row's label or values are NULL.")
    if max(sizes) > MAX_VALUE:
        raise ToolError(f"A value of {max(sizes)} is too large to draw. Show a table.")
    count = len({row[1] for row in rows}) if is_long else len(columns) - 1
    if count > MAX_SERIES:
        raise ToolError(f"A chart has at most {MAX_SERIES} series, not {count:,}. {_SHAPES}")
    if is_long or kind == "line":
        _refuse_repeats(rows, 1 + is_long)
    labels, series = _from_long(rows) if is_long else _from_wide(columns, rows)
    if kind == "bar" and (bars := len(labels) * len(series)) > MAX_BARS:
        raise ToolError(
            f"A chart has at most {MAX_BARS} bars, and this has {bars:,}. Group the rows, or show "
            "a line or a table."
        )
    return {
        "kind": kind,
        "by": columns[0],
        "measure": columns[2] if is_long else None,  # Which all of its series then share.
        "labels": _for_javascript(labels),
        "series": [{"name": name, "values": _for_javascript(values)} for name, values in series],
    }


Series = list[tuple[Any, list[Any]]]


def _from_wide(columns: list[str], rows: list[list[Any]]) -> tuple[list[Any], Series]:
    labels, *values = map(list, zip(*rows, strict=True))
    return labels, list(zip(columns[1:], values, strict=True))


def _from_long(rows: list[list[Any]]) -> tuple[list[Any], Series]:
    """A pair with no row has no value. Zero would be a guess."""
    points: dict[Any, dict[Any, Any]] = {}
    for label, name, value in rows:
        points.setdefault(name, {})[label] = value
    is_by_series = len(list(groupby(name for _, name, _ in rows))) == len(points)
    labels = _merged(points.values()) if is_by_series else list({row[0]: 0 for row in rows})
    return labels, [(name, list(map(values.get, labels))) for name, values in points.items()]


def _merged(orders: Iterable[Iterable[Any]]) -> list[Any]:
    """January belongs before February, even if the first series has no January."""
    labels: list[Any] = []
    for order in orders:
        before: dict[Any, list[Any]] = {label: [] for label in labels}
        new: list[Any] = []
        for label in order:
            if label in before:
                before[label], new = new, []
            else:
                new.append(label)
        labels = [each for label in labels for each in (*before[label], label)] + new
    return labels


def _refuse_repeats(rows: list[list[Any]], width: int) -> None:
    seen = set()
    for row in rows:
        if (place := tuple(row[:width])) in seen:
            names = " and ".join(quoted(str(each)) for each in place)
            raise ToolError(f"The chart has two values for {names}. Group the rows. {_SHAPES}")
        seen.add(place)
