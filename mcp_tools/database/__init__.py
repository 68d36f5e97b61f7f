"""Writing to the database, watching the statements that some code runs, and its transactions.

The app's own models take their turn to write by themselves. For anything more, say `with
writing(Model)`. These names work on every database, and keep `sqlite` to this package.
"""

from mcp_tools.database.sqlite import (
    BACKLOG_GRACE,
    PATIENCE,
    Locked,
    around_one_write,
    atomic,
    file_of,
    has_one_writer,
    has_rolled_back,
    in_turn,
    wait_for_backlog,
    write_later,
    write_without_waiting,
    writing,
)

__all__ = [
    "BACKLOG_GRACE",
    "PATIENCE",
    "Locked",
    "around_one_write",
    "atomic",
    "file_of",
    "has_one_writer",
    "has_rolled_back",
    "in_turn",
    "wait_for_backlog",
    "write_later",
    "write_without_waiting",
    "writing",
]
