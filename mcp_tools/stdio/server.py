"""Reads messages from the standard streams, a line each, and answers them side by side."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

from django.conf import settings

from mcp_tools import sessions
from mcp_tools.conf import get_settings
from mcp_tools.protocol.errors import InvalidRequest, MCPError
from mcp_tools.protocol.messages import Message, Request, Response, encode_error, is_id, parse
from mcp_tools.protocol.revisions import LATEST
from mcp_tools.server import responses, shutdown
from mcp_tools.server.dispatch import Handle, dispatch, listen_to_session
from mcp_tools.server.repeats import Delivery
from mcp_tools.server.request import MCPRequest
from mcp_tools.server.runners import PoolRunner, start_task
from mcp_tools.server.transports import Outbox
from mcp_tools.site.requests import make_request
from mcp_tools.stdio.transport import Connection, StdioTransport
from mcp_tools.threads.pool import on_pool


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
        with self._lock:
            if not self._output.closed:
                try:
                    self._output.write(message + b"\n")
                    self._output.flush()
                except BrokenPipeError:
                    with suppress(BrokenPipeError):  # Or Python would try again as it exits.
                        self._output.close()
            return not self._output.closed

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


RELISTEN_DELAY = 1


class StdioServer:
    def __init__(self, connection: Connection, path: str | None) -> None:
        """`path` is that of the registry's endpoint, for middleware and views to see."""
        self._connection, self._path, self._pipes = connection, path, Pipes()
        self._open: set[MCPRequest] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        lines, loop = asyncio.Queue[bytes | None](), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(lines.put_nowait, None))
        self._pipes.start_reading(lines.put_nowait, settings.DATA_UPLOAD_MAX_MEMORY_SIZE)
        while (line := await lines.get()) is not None:
            if line.strip():
                await self._receive(line)
        await self._close()
        # The command may yet wait for background calls, when this loop is closed.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)

    async def _receive(self, line: bytes) -> None:
        limit, revision = settings.DATA_UPLOAD_MAX_MEMORY_SIZE, self._connection.revision
        try:
            if limit is not None and len(line) > limit:
                raise InvalidRequest(
                    f"A message is at most {limit:,} bytes (DATA_UPLOAD_MAX_MEMORY_SIZE)."
                )
            message = parse(line, get_settings().MAX_VALUES)
            if isinstance(message, list):
                responses.check_takes_batches(revision or LATEST)
        except MCPError as error:
            null_id = revision is not None and revision.has_null_ids
            self._pipes.write(encode_error(None, error, null_id=null_id))
            return
        if isinstance(message, Request) and message.method == "initialize":
            await self._reply(message)  # Before the next line, which needs its session.
            self._listen()
        else:
            self._start(self._reply(message))
            await asyncio.sleep(0)  # So that a cancellation on the next line finds it.

    async def _reply(self, message: Message | list[Message | MCPError]) -> None:
        deliveries: list[Delivery] = []
        answer = partial(self._answer, deliveries)
        try:
            if isinstance(message, list):
                response = await responses.answer_batch(message, answer)
            else:
                response = await answer(message)
        except MCPError as error:
            assert not isinstance(message, list)
            response = encode_error(message.id, error)
        if response and not self._pipes.write(response):
            for delivery in deliveries:
                delivery.lose()
                await delivery.before_exit()

    async def _answer(self, deliveries: list[Delivery], message: Message) -> bytes | None:
        if isinstance(message, Response):
            if receive := self._connection.awaited.get(message.id):
                receive(message.result)
        elif message.id is not None:
            return await self._serve(message, dispatch, deliveries)
        elif message.method == "notifications/cancelled":
            self._cancel(message.params.get("requestId"))
        return None

    async def _serve(
        self, message: Request, handle: Handle, deliveries: list[Delivery]
    ) -> bytes | None:
        runner = PoolRunner(make_request(None, path=self._path))
        transport, outbox = StdioTransport(self._connection, message), PipeOutbox(self._pipes)
        self._open.add(request := MCPRequest(message, transport, runner, outbox, handle))
        deliveries.append(request.delivery)
        try:
            return await request.respond()
        finally:
            outbox.close()
            self._open.discard(request)

    def _cancel(self, request_id: object) -> None:
        for request in self._open:
            if is_id(request_id) and request.exchange.message.id == request_id:
                request.cancel()

    def _listen(self) -> None:
        """A session's notifications need no request. They just come down the same pipe."""

        async def listen() -> None:
            while True:  # A stream ends when it has sent its share, or at an outage.
                with suppress(MCPError):
                    await self._serve(Request("GET", {}), listen_to_session, [])
                await asyncio.sleep(RELISTEN_DELAY)

        if self._connection.session_id and self._listener is None:
            self._listener = start_task(listen())

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := start_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _close(self) -> None:
        if self._listener:
            self._listener.cancel()
        while self._tasks:  # A batch opens its requests one after another.
            for request in self._open:
                request.shut_down(shutdown.GRACE)
            await asyncio.wait(self._tasks, timeout=shutdown.POLL_INTERVAL)
        if session_id := self._connection.session_id:
            await on_pool(partial(sessions.end, session_id))
