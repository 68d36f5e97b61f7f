"""confirm=: the question that the user answers before a tool runs."""

import json
from dataclasses import replace

from mcp_tools.calls.answers import CONFIRMATION_KEY
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.disclosure import Disclosure
from mcp_tools.calls.failures import Declined
from mcp_tools.calls.rehearsal import Rehearsal
from mcp_tools.calls.state import CallState
from mcp_tools.changes.data import Changes, as_lines, printable
from mcp_tools.declarations.questions import form_question
from mcp_tools.protocol import JSON

MAX_LINES = 40


def confirm(state: CallState, entry: Entry, arguments: JSON, shown: Rehearsal | None) -> None:
    """Raises Pending until the user has answered, and Declined unless they agreed."""
    message = _message(entry, arguments)
    if shown is None:
        question = form_question(message, None)
    else:
        question = form_question(f"{message}\n\n{_preview(shown.changes)}", None)
        question = replace(question, gist=message + shown.gist)
    answer = state.ask(question, CONFIRMATION_KEY)
    if not answer.accepted:
        did = "declined" if answer.action == "decline" else "dismissed"
        raise Declined(f"The user {did} the confirmation, so nothing was done.")


def _message(entry: Entry, arguments: JSON) -> str:
    tool = entry.tool
    title = entry.overrides["title"] or tool.title or tool.name
    message = f"Run {title}?" if entry.confirm is True else str(entry.confirm)
    shown = Disclosure.of(entry, arguments).arguments
    # As JSON, so that no argument can pose as another line of the question.
    lines = json.dumps(shown, ensure_ascii=False, indent=2, sort_keys=True).split("\n")
    listed = "\n".join(map(printable, lines))
    return f"{message}\n\n{listed}" if shown else message


def _preview(changes: Changes) -> str:
    if not (lines := as_lines(changes)):
        return "It would change no rows."
    if len(lines) > MAX_LINES:
        count = len(changes["rows"])
        lines[MAX_LINES:] = [
            f"…and {len(lines) - MAX_LINES:,} more lines, of {count:,} rows in all."
        ]
    return "\n".join(["It would make these changes:", *lines])
