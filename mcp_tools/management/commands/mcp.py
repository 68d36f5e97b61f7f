import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from django.core.management.base import BaseCommand, CommandParser, OutputWrapper

from mcp_tools import tenants
from mcp_tools.management.calls import CallActions, StoredCallActions
from mcp_tools.management.scan import ScanActions
from mcp_tools.management.serving import ServerActions
from mcp_tools.management.tokens import TokenActions
from mcp_tools.management.tools import ToolActions
from mcp_tools.management.undo import UndoActions
from mcp_tools.stored import queue

GROUPS = [
    ScanActions,
    ToolActions,
    StoredCallActions,
    CallActions,
    UndoActions,
    TokenActions,
    ServerActions,
]


class Pipe:
    """An output whose reader may leave, as `head` does. The action is then finished in silence."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._unless_closed():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._unless_closed():
            self._stream.flush()

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # The second is Windows's.
                raise
            with open(os.devnull, "w") as nowhere:  # Python flushes once more as it exits.
                os.dup2(nowhere.fileno(), self._stream.fileno())


class Command(BaseCommand):
    help = "Inspect, call and switch MCP tools, issue tokens, serve over stdio and clean up."
    requires_system_checks = []  # A tool must be easy to switch off, whatever else is wrong.

    def run_from_argv(self, argv: list[str]) -> None:
        stdout: Any = Pipe(sys.stdout)
        stderr: Any = Pipe(sys.stderr)
        self.stdout, self.stderr = OutputWrapper(stdout), OutputWrapper(stderr)
        with redirect_stdout(stdout), redirect_stderr(stderr):
            try:
                super().run_from_argv(argv)
            finally:
                stdout.flush()

    def add_arguments(self, parser: CommandParser) -> None:
        parsers = parser.add_subparsers(dest="action", required=True)
        for group in GROUPS:
            group(self).add_parsers(parsers)

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        name = f"handle_{action}"
        group = next(group for group in GROUPS if hasattr(group, name))
        with tenants.for_command():
            getattr(group(self), name)(**options)
            queue.drain()
