"""confirm=: the question that the user answers before a tool runs."""

import json
from dataclasses import replace

from mcp_tools.calls.answers import CONFIRMATION_KEY
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.disclosure import Disclosure
from mcp_tools.calls.failures import Declined
from mcp_tools.calls.rehearsal import Rehearsal
from mcp_tools.calls.state import CallState
from mcp_tools.changes.data import as_lines
from mcp_tools.changes.visibility import Seen, Viewer, describe_hidden, masked
from mcp_tools.declarations.questions import form_question
from mcp_tools.protocol import JSON
from mcp_tools.text import json_lines, storable, visible

MAX_LINES = 40
MAX_SUBJECTS = 5


def confirm(
    state: CallState, entry: Entry, arguments: JSON, shown: Rehearsal | None, files: list[str]
) -> None:
    """Raises Pending until the user has answered, and Declined unless they agreed."""
    disclosure = Disclosure.of(entry, arguments)
    message = "\n".join([_message(entry, disclosure.arguments), *files])
    if shown is None:
        question = form_question(message, None)
    else:
        question = form_question(f"{message}\n\n{_preview(state.caller, shown, disclosure)}", None)
        question = replace(question, gist=message + shown.gist)
    answer = state.ask(question, CONFIRMATION_KEY)
    if not answer.accepted:
        did = "declined" if answer.action == "decline" else "dismissed"
        raise Declined(f"The user {did} the confirmation, so nothing was done.")


def describe_mail(shown: Rehearsal, seen: Seen, disclosure: Disclosure) -> list[str]:
    """For the caller, to whom it may not be addressed. A subject may name a row that is hidden."""
    if not (count := len(shown.mail)):
        return []
    named = [] if seen.hidden else shown.mail[:MAX_SUBJECTS]
    subjects = (storable(disclosure.scrub(each["subject"]), 200) for each in named)
    return [
        f"It would send {count:,} {'email' if count == 1 else 'emails'}.",
        *(f"  {visible(json.dumps(each, ensure_ascii=False))}" for each in subjects),
    ]


def _message(entry: Entry, shown: JSON) -> str:
    tool = entry.tool
    title = entry.overrides["title"] or tool.title or tool.name
    message = f"Run {title}?" if entry.confirm is True else str(entry.confirm)
    # As JSON, so that no argument can pose as another line of the question.
    listed = "\n".join(json_lines(shown, sort_keys=True))
    return f"{message}\n\n{listed}" if shown else message


def _preview(caller: Caller, shown: Rehearsal, disclosure: Disclosure) -> str:
    every = shown.changes["rows"]

    def see() -> list[Seen]:
        return Viewer(caller.site_request).see(every, window=slice(MAX_LINES), rehearsed=True)

    (seen,) = caller.in_site(see, always=True)
    rows = masked(seen.rows, every, scrub=disclosure.scrub, declared_only=True)
    lines = as_lines({**shown.changes, "rows": rows, "unlisted": []})
    if len(lines) > MAX_LINES or seen.total > len(rows):
        lines[MAX_LINES:] = [f"…and more, of {seen.total:,} rows in all."]
    if any(seen.partial):
        lines.append("Some fields that would change are hidden from you.")
    if seen.hidden:
        lines.append(describe_hidden(seen))
    lines += as_lines({**shown.changes, "rows": []})
    heading = "It would make these changes:" if lines else "It would change no rows."
    return "\n".join([heading, *lines, *describe_mail(shown, seen, disclosure)])
