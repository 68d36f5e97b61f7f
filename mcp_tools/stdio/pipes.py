"""The process's standard streams, kept for the protocol alone."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from mcp_tools.server.outbox import Outbox


class Pipes:
    def __init__(self) -> None:
        """From here on, what other code prints goes to standard error, and it reads nothing.

        That is done by file descriptor, so it holds for C libraries and child processes too.
        """
        self._input: BinaryIO = os.fdopen(os.dup(0), "rb")
        self._output: BinaryIO = os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        sys.stdout.flush()
        sys.stdout = sys.stderr

    def write(self, message: bytes) -> bool:
        """Says whether the client is still there. If not, the input will end."""
        with self._lock, suppress(BrokenPipeError):
            self._output.write(message + b"\n")
            self._output.flush()
            return True
        return False

    def start_reading(self, on_line: Callable[[bytes | None], None], limit: int | None) -> None:
        """Gives each line to `on_line`, on this loop, and then None. A long one is cut short."""
        loop = asyncio.get_running_loop()
        size = -1 if limit is None else limit + 1

        def read() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                while line := self._input.readline(size):
                    part = line
                    while part and not part.endswith(b"\n"):
                        part = self._input.readline(size)
                    loop.call_soon_threadsafe(on_line, line.removesuffix(b"\n"))
                loop.call_soon_threadsafe(on_line, None)

        threading.Thread(target=read, name="mcp-stdin", daemon=True).start()


class PipeOutbox(Outbox):
    """All requests share the one output, so nothing is held back."""

    def __init__(self, pipes: Pipes) -> None:
        super().__init__()
        self._pipes = pipes

    def open(self) -> None:
        for message in self.take():
            self._pipes.write(message)
