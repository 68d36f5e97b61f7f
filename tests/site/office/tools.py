"""Tools whose calls staff approve, watch and cancel."""

import time

from mcp_tools import Context, Hint, ToolError, tool
from tests.site.desk.models import Note
from tests.site.desk.tools import is_open


@tool(approval=True, rehearse=True)
def rewrite_notes(text: str) -> str:
    return f"Rewrote {Note.objects.update(text=text)}."


@tool(approval=True)
def order_paper() -> None:
    raise ToolError("Out of stock.")


@tool(background=True, annotations=Hint.READ_ONLY)
def export_notes(ctx: Context, gate: str) -> str:
    ctx.progress(1, 3, "Exporting")
    while not is_open(gate):
        time.sleep(0.02)
    ctx.progress(2, 3, "Exporting")
    return _until_cancelled(ctx)


@tool(background=True)
def import_notes(ctx: Context, gate: str) -> str:
    Note.objects.create(text=gate)
    is_open(gate)
    return _until_cancelled(ctx)


@tool(background="required", annotations=Hint.READ_ONLY)
def count_as_task() -> str:
    return "Counted."


@tool(background=True, annotations=Hint.READ_ONLY)
def count_if_wanted(ctx: Context) -> str:
    return "Counted." if ctx.ask("Count them?").accepted else "Declined."


def _until_cancelled(ctx):
    while not ctx.cancelled:
        time.sleep(0.02)
    return "Stopped."
