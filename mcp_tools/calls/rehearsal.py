"""rehearse=True: running a tool only to see what it would change, and holding it to that."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mcp_tools.calls import transactions
from mcp_tools.calls.audit import Record
from mcp_tools.calls.changes.data import Changes, FieldChange, RowChange
from mcp_tools.calls.changes.recorder import Recorder
from mcp_tools.calls.disclosure import DisclosingRecorder, Disclosure
from mcp_tools.exceptions import ToolError
from mcp_tools.models.audit import Outcome
from mcp_tools.models.changes import Action
from mcp_tools.protocol import JSON

if TYPE_CHECKING:
    from mcp_tools.calls.pipeline import ToolRun


class Diverged(ToolError):
    """The real run came to other rows than its rehearsal did."""

    def __init__(self, changes: Changes) -> None:
        super().__init__(
            "The call would now change other rows than were shown, so it changed nothing. "
            "Call it again."
        )
        self.changes = changes


def preview(run: "ToolRun") -> Changes:
    """For whoever is to confirm or approve the call. It has an audit row of its own."""
    record = Record(run.state, run.name, run.entry, run.arguments)
    result, changes = rehearse(run)
    record.is_admitted = True
    record.finish(Outcome.REHEARSED, result)
    return changes


def rehearse(run: "ToolRun") -> tuple[JSON, Changes]:
    """Raises whatever the real run would. Every database rolls back, and no commit hook runs."""
    state, recorder = run.state, _recorder(run)
    state.answers.begin_run()
    state.is_rehearsing = True
    try:
        with recorder, transactions.rolled_back(transactions.configured(), state, run.name):
            result = run.invoke(run.tool.handler.contract.bind(run.arguments, run.context))
            changes = recorder.changes()
    finally:
        state.is_rehearsing = False
        run.has_run = False  # A rehearsal comes before any real run, and leaves nothing behind.
    return result, changes


@contextmanager
def holding_to(shown: Changes, run: "ToolRun") -> Iterator[None]:
    """Goes inside the real run's transaction. Raises Diverged."""
    with _recorder(run) as recorder:
        yield
    if rows_of(changes := recorder.changes()) != rows_of(shown):
        raise Diverged(changes)


def rows_of(changes: Changes) -> str:
    """Which rows change, without their values: a time or a new key differs in each run."""
    rows = [
        [
            row["database"],
            row["model"],
            row["action"],
            "" if row["action"] == Action.CREATED else row["pk"],
            [(len(each.get("added", ())), each.get("removed")) for each in _links(row)],
        ]
        for row in changes["rows"]
    ]
    return json.dumps(sorted(map(json.dumps, [*rows, *changes["unlisted"]])))


def _links(row: RowChange) -> list[FieldChange]:
    return [field for field in row["fields"] if "added" in field or "removed" in field]


def _recorder(run: "ToolRun") -> Recorder:
    return DisclosingRecorder(Disclosure.of(run.entry, run.arguments))
