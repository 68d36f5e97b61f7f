"""Turns one HTTP request to an endpoint into its reply.

On an event loop the work runs in a task of its own. That lets the reply wait until it knows whether
to be JSON or a stream, and lets a handler outlive a dropped connection where the revision says so.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from django.http import HttpRequest

from mcp_tools import sessions
from mcp_tools.calls.failures import as_protocol_error
from mcp_tools.conf import get_settings
from mcp_tools.declarations.registry import Registry
from mcp_tools.http.authentication import authenticate, challenge, record_dead_token
from mcp_tools.http.rules import (
    JSON_TYPE,
    SSE_TYPE,
    accepted_types,
    check_host_and_origin,
    preflight_headers,
    read_body,
)
from mcp_tools.http.transport import HTTPTransport
from mcp_tools.models import Session
from mcp_tools.protocol.errors import (
    InsufficientScope,
    InvalidRequest,
    MCPError,
    Unauthenticated,
    Unavailable,
)
from mcp_tools.protocol.messages import (
    Message,
    Request,
    RequestId,
    Response,
    encode_error,
    parse,
)
from mcp_tools.protocol.revisions import OLDEST, REVISIONS
from mcp_tools.server import responses, shutdown
from mcp_tools.server.dispatch import dispatch, listen_to_session
from mcp_tools.server.repeats import Delivery
from mcp_tools.server.request import MCPRequest
from mcp_tools.server.runners import Runner, start_task
from mcp_tools.server.transports import Outbox

SILENCE = 15  # Seconds without a byte, after which proxies and clients start to give up.
SMALL_BODY = 8_192  # Bytes that cost less to parse than a hop to a thread does.
REQUEST_CANCELLED = -32800
KEEP_ALIVE = b": keep-alive\n\n"


@dataclass(slots=True)
class Reply:
    """In a form that either entry point can send."""

    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    stream: AsyncGenerator[bytes] | None = None


def event_reply(body: bytes = b"", stream: AsyncGenerator[bytes] | None = None) -> Reply:
    headers = {
        "Content-Type": SSE_TYPE,
        "Cache-Control": "no-store, no-transform",
        "X-Accel-Buffering": "no",  # Tells nginx not to buffer.
        "Content-Encoding": "identity",  # GZipMiddleware leaves an encoded response alone.
    }
    return Reply(200, headers, body, stream)


def error_reply(request: HttpRequest, id: RequestId | None, error: MCPError) -> Reply:
    body = encode_error(id, error, null_id=has_null_ids(request))
    reply = Reply(error.status, {"Content-Type": JSON_TYPE}, body)
    if isinstance(error, Unauthenticated | InsufficientScope):
        reply.headers["WWW-Authenticate"] = challenge(request, error)
    elif isinstance(error, Unavailable):
        reply.headers["Retry-After"] = str(error.retry_after)
    elif error.status == 405:
        reply.headers["Allow"] = "POST, DELETE, OPTIONS"
    return reply


def has_null_ids(request: HttpRequest) -> bool:
    # Only the oldest revision sends a session's id with no version.
    in_session = OLDEST.name if "HTTP_MCP_SESSION_ID" in request.META else ""
    revision = REVISIONS.get(request.META.get("HTTP_MCP_PROTOCOL_VERSION", in_session).strip())
    return revision is not None and revision.has_null_ids


def events(messages: Iterable[bytes]) -> bytes:
    return b"".join(b"event: message\ndata: %s\n\n" % message for message in messages)


class Responder:
    def __init__(self, registry: Registry, runner: Runner) -> None:
        self._registry, self._runner, self._request = registry, runner, runner.request
        self._takes_json, takes_stream = accepted_types(self._request.META.get("HTTP_ACCEPT"))
        self._can_stream = takes_stream and runner.loop is not None
        self._outbox = Outbox()
        self._headers: dict[str, str] = {}
        self._id: RequestId | None = None
        self._current: MCPRequest | None = None
        self._authenticated: HttpRequest | None = None
        self._is_disconnected = False
        self._grace: float | None = None  # Set once the worker is about to exit.
        self.unsent: list[Delivery] = []  # Until sending().
        self.task: asyncio.Task[bytes | None] | None = None

    async def respond(self, refusal: MCPError | None = None) -> Reply:
        try:
            self._headers = check_host_and_origin(self._request)
            if refusal:
                raise refusal
            reply = await self._respond()
        except MCPError as error:
            reply = error_reply(self._request, self._id, error)
        reply.headers.update(self._headers)
        return reply

    def sending(self) -> None:
        """For whoever sends the reply, just beforehand."""
        while self.unsent:
            self.unsent.pop().sent()

    def disconnected(self) -> None:
        self._is_disconnected = True
        for delivery in self.unsent:
            delivery.lose()
        if self._current:
            self._current.disconnected()

    def _shut_down(self, grace: float) -> None:
        self._grace = grace
        if self._current:
            self._current.shut_down(grace)

    async def _respond(self) -> Reply:
        method, loop = self._request.method, self._runner.loop
        if method == "OPTIONS":
            return Reply(204, preflight_headers(self._request) if self._headers else {})
        if method not in ("POST", "DELETE") and not (method == "GET" and loop):
            raise InvalidRequest(f"This MCP endpoint does not take {method}.", status=405)
        if loop is None:
            return self._whole_reply(await self._answer())
        shutdown.watch(loop)
        shutdown.register(self._shut_down)
        self.task = task = start_task(self._answer(), self._runner.context)
        outbox = self._outbox
        while not (outbox.is_open or outbox.is_closed):
            await outbox.wait(SILENCE, until_open=True)
            # Until the caller is known, the reply may yet have to be a 401.
            is_identified = self._current is not None and self._current.exchange.is_identified
            if self._can_stream and self._id is not None and is_identified:
                break
        if outbox.is_open or not outbox.is_closed:
            return event_reply(stream=self._stream(task))
        return self._whole_reply(task.result())

    def _whole_reply(self, body: bytes | None) -> Reply:
        if self._request.method == "DELETE":
            return Reply(204)
        if body is None and self._id is not None:  # Cancelled, so there is to be no response.
            if self._can_stream:
                return event_reply()
            raise MCPError("The request was cancelled.", code=REQUEST_CANCELLED)
        if body is None:
            return Reply(202)
        if self._can_stream and not self._takes_json:
            return event_reply(events([body]))
        return Reply(200, {"Content-Type": JSON_TYPE}, body)

    async def _stream(self, task: asyncio.Task[bytes | None]) -> AsyncGenerator[bytes]:
        outbox = self._outbox
        while not outbox.is_closed:
            yield events(outbox.take()) or KEEP_ALIVE
            await outbox.wait(SILENCE)
        try:
            last = await task
        except MCPError as error:
            last = encode_error(self._id, error, null_id=has_null_ids(self._request))
        self.sending()
        # A session's own stream answers no request, so it ends without a response.
        yield events(outbox.take() + ([last] if last and self._request.method == "POST" else []))

    async def _answer(self) -> bytes | None:
        try:
            if self._request.method == "POST":
                message = await self._read()
                if isinstance(message, list):
                    return await self._batch(message)
                self._id = message.id if isinstance(message, Request) else None
                return await self._serve(message)
            if self._request.method == "GET":
                return await self._get()
            await self._in_session(Session.delete)
            return None
        except Unauthenticated:
            if not (self._current and self._current.exchange.is_identified):
                refused = self._current.exchange.message if self._current else None
                await self._runner.run(partial(record_dead_token, self._registry, refused))
            raise
        except MCPError:
            raise
        except Exception as error:
            raise as_protocol_error(error, self._request.path) from None
        finally:
            self._outbox.close()
            shutdown.unregister(self._shut_down)

    async def _get(self) -> bytes | None:
        if not self._can_stream:
            await self._runner.run(authenticate)
            raise InvalidRequest(f"GET needs 'Accept: {SSE_TYPE}'.", status=406)
        return await self._serve(None)

    async def _read(self) -> Message | list[Message | MCPError]:
        """A body of any size is parsed only for a known caller, and off the event loop."""
        limit = get_settings().MAX_VALUES

        def authenticate_then_parse(request: HttpRequest) -> Message | list[Message | MCPError]:
            authenticate(request)
            self._authenticated = request
            return parse(body, limit)

        try:
            if len(body := read_body(self._request)) <= SMALL_BODY:
                return parse(body, limit)
        except MCPError as error:
            if error.status != 413:  # Clients send an empty POST to learn how to sign in.
                await self._runner.run(authenticate)
            raise
        return await self._runner.run(authenticate_then_parse)

    async def _batch(self, batch: list[Message | MCPError]) -> bytes | None:
        await self._in_session(
            lambda session: responses.check_takes_batches(REVISIONS[session.revision])
        )
        return await responses.answer_batch(batch, self._serve)

    async def _serve(self, message: Message | None) -> bytes | None:
        """With no message, this serves the session's own stream."""
        if isinstance(message, Response):
            await self._in_session(partial(sessions.receive_reply, response=message))
            return None
        transport = self._transport(message)
        asked, handle = (message, dispatch) if message else (Request("GET", {}), listen_to_session)
        self._current = request = MCPRequest(asked, transport, self._runner, self._outbox, handle)
        self.unsent.append(request.delivery)
        if self._is_disconnected:
            self.disconnected()
        if self._grace is not None:
            request.shut_down(self._grace)
        body = await request.respond()
        if transport.new_session_id:
            self._headers["Mcp-Session-Id"] = transport.new_session_id
        return None if message and message.id is None else body

    async def _in_session(self, action: Callable[[Session], object]) -> None:
        transport = self._transport(None)

        def act(request: HttpRequest) -> None:
            session = transport.identify(request).session
            assert session is not None  # With no message, nothing else identifies a caller.
            action(session)

        await self._runner.run(act)

    def _transport(self, message: Request | None) -> HTTPTransport:
        transport = HTTPTransport(self._registry, self._request, message, self._can_stream)
        transport.authenticated, self._authenticated = self._authenticated, None
        return transport
