"""confirm=: the question that the user answers before a tool runs."""

import json

from mcp_tools.calls.answers import CONFIRMATION_KEY
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.failures import Declined
from mcp_tools.calls.redaction import Redaction
from mcp_tools.calls.state import CallState
from mcp_tools.declarations.questions import form_question
from mcp_tools.protocol import JSON
from mcp_tools.protocol.numbers import with_digits


def confirm(state: CallState, entry: Entry, arguments: JSON) -> None:
    """Raises Pending until the user has answered, and Declined unless they agreed."""
    answer = state.ask(form_question(_message(entry, arguments), None), CONFIRMATION_KEY)
    if not answer.accepted:
        did = "declined" if answer.action == "decline" else "dismissed"
        raise Declined(f"The user {did} the confirmation, so nothing was done.")


def _message(entry: Entry, arguments: JSON) -> str:
    tool = entry.tool
    title = entry.overrides["title"] or tool.title or tool.name
    message = f"Run {title}?" if entry.confirm is True else str(entry.confirm)
    shown = Redaction(arguments, entry.secrets, by_name=False).arguments
    # As JSON, so that no argument can pose as another line of the question.
    listed = json.dumps(with_digits(shown), ensure_ascii=False, indent=2, sort_keys=True)
    return f"{message}\n\n{listed}" if shown else message
