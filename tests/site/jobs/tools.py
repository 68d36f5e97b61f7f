"""Tools whose calls are stored, for the sites that install this app."""

import os
import time

from mcp_tools import Context, Hint, tool
from tests.site.desk.models import Note
from tests.site.desk.tools import is_open


def hold(ctx, gate):
    while not (is_open(gate) or ctx.cancelled):
        time.sleep(0.02)


def write_and_hold(gate: str, ctx: Context) -> str:
    """Write a note, wait at a gate, and say which process did."""
    Note.objects.create(text=gate)
    hold(ctx, gate)
    return f"process {os.getpid()}"


tool(write_and_hold, name="job", background=True)
tool(write_and_hold, name="loose_job", background=True, atomic=False)
tool(write_and_hold, name="hasty_job", background=True, timeout=0.5)
tool(write_and_hold, name="guarded_job", approval=True)


@tool(background=True, annotations=Hint.READ_ONLY)
def report(gate: str, ctx: Context) -> str:
    """Report progress, wait at a gate, and ask."""
    ctx.progress(3, 10, "Counting")
    hold(ctx, gate)
    return "sent" if ctx.ask("Send it?") else "kept"
