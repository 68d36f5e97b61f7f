"""One HTTP request to an endpoint, from its headers to the end of its reply.

The work runs in a task of its own. That lets the reply wait until it knows whether to be JSON or a
stream, and lets a handler outlive a dropped connection where the revision says it should.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from functools import partial

from mcp_tools.calls.failures import as_protocol_error
from mcp_tools.declarations.registry import Registry
from mcp_tools.http import rules
from mcp_tools.http.authentication import authenticate
from mcp_tools.http.origins import HTTPOrigin
from mcp_tools.http.replies import (
    KEEP_ALIVE,
    Reply,
    error_reply,
    event_reply,
    events,
    json_reply,
)
from mcp_tools.models import Session
from mcp_tools.protocol.errors import InvalidRequest, MCPError
from mcp_tools.protocol.messages import Message, Request, RequestId, Response, encode_error, parse
from mcp_tools.protocol.revisions import REVISIONS
from mcp_tools.server import relay
from mcp_tools.server.dispatch import Step, dispatch
from mcp_tools.server.exchanges import Exchange
from mcp_tools.server.hosts import Host
from mcp_tools.server.links import Link
from mcp_tools.server.outbox import Outbox
from mcp_tools.server.subscriptions import Stream
from mcp_tools.sessions import store as sessions

SILENCE = 15  # Seconds without a byte, after which proxies and clients start to give up.
REQUEST_CANCELLED = -32800

# The event loop holds tasks only weakly.
_running: set[asyncio.Task[bytes | None]] = set()


class Conversation:
    def __init__(self, registry: Registry, host: Host, *, is_asgi: bool) -> None:
        self._registry, self._host, self._request = registry, host, host.request
        self._takes_json, takes_stream = rules.accepted_types(host.request)
        self._is_asgi, self._can_stream = is_asgi, is_asgi and takes_stream
        self._outbox = Outbox()
        self._headers: dict[str, str] = {}
        self._id: RequestId | None = None
        self._exchange: Exchange | None = None
        self._gone = False
        self.task: asyncio.Task[bytes | None] | None = None

    async def respond(
        self, refusal: MCPError | None = None, on_wait: Callable[[], None] | None = None
    ) -> Reply:
        """`on_wait` is called if the reply turns out not to be ready at once."""
        try:
            self._headers = rules.check_host_and_origin(self._request)
            if refusal:
                raise refusal
            reply = await self._respond(on_wait)
        except MCPError as error:
            reply = error_reply(self._request, self._id, error)
        reply.headers.update(self._headers)
        return reply

    def disconnected(self) -> None:
        self._gone = True
        if self._exchange:
            self._exchange.disconnected()

    async def _respond(self, on_wait: Callable[[], None] | None) -> Reply:
        method, outbox = self._request.method, self._outbox
        if method == "OPTIONS":
            return Reply(204, rules.preflight_headers(self._request) if self._headers else {})
        if method not in ("POST", "DELETE") and not (method == "GET" and self._is_asgi):
            raise InvalidRequest(f"This MCP endpoint does not take {method}.", status=405)
        self.task = task = asyncio.create_task(self._answer())
        _running.add(task)
        await asyncio.sleep(0)  # Many calls finish in one turn of the loop, and need no timer.
        while not (task.done() or outbox.is_open or outbox.is_closed):
            if on_wait:
                on_wait()
            await outbox.wait(SILENCE, until_open=True)
            # Until the caller is known, the reply may yet have to be a 401.
            if self._can_stream and self._id is not None and self._is_identified:
                break
        if not outbox.is_closed or (outbox.is_open and not (task.exception() and outbox.is_empty)):
            return event_reply(stream=self._stream(task))
        body = task.result()
        if method == "DELETE":
            return Reply(204)
        if body is None and self._id is not None:  # Cancelled, so there is to be no response.
            if self._can_stream:
                return event_reply()
            raise MCPError("The request was cancelled.", code=REQUEST_CANCELLED)
        if body is None:
            return Reply(202)
        return (
            json_reply(body)
            if self._takes_json or not self._is_asgi
            else event_reply(events([body]))
        )

    @property
    def _is_identified(self) -> bool:
        return self._exchange is not None and self._exchange.is_identified

    async def _stream(self, task: asyncio.Task[bytes | None]) -> AsyncGenerator[bytes]:
        outbox = self._outbox
        while not outbox.is_closed:
            yield events(outbox.take()) or KEEP_ALIVE
            await outbox.wait(SILENCE)
        try:
            last = await task
        except MCPError as error:
            last = encode_error(self._id, error)
        # A session's own stream answers no request, so it ends without a response.
        yield events(outbox.take() + ([last] if last and self._request.method == "POST" else []))

    async def _answer(self) -> bytes | None:
        try:
            if self._request.method == "POST":
                return await self._post()
            if self._request.method == "GET":
                return await self._get()
            await self._in_session(sessions.end)
            return None
        except MCPError:
            raise
        except Exception as error:
            raise as_protocol_error(error, self._request.path) from None
        finally:
            self._outbox.close()
            _running.discard(self.task)

    async def _get(self) -> bytes | None:
        if not self._can_stream:
            await self._host.run(partial(authenticate, self._request))
            raise InvalidRequest(f"GET needs 'Accept: {rules.SSE_TYPE}'.", status=406)
        return await self._run(Request("GET", {}), self._origin(None), Stream.of_session)

    async def _post(self) -> bytes | None:
        try:
            message = parse(rules.read_body(self._request))
        except MCPError as error:
            if error.status != 413:  # Clients send an empty POST to learn how to sign in.
                await self._host.run(partial(authenticate, self._request))
            raise
        if isinstance(message, list):
            return await self._batch(message)
        if isinstance(message, Request):
            self._id = message.id
        return await self._single(message)

    async def _single(self, message: Message) -> bytes | None:
        if isinstance(message, Response):
            await self._in_session(partial(relay.receive_reply, response=message))
            return None
        origin = self._origin(message)
        body = await self._run(
            message, origin, self._initialize if origin.is_handshake else dispatch
        )
        return None if message.id is None else body

    async def _batch(self, batch: list[Message | MCPError]) -> bytes | None:
        def check(session: Session) -> None:
            if not REVISIONS[session.revision].has_batches:
                raise InvalidRequest(f"Revision {session.revision} does not allow batches.")

        await self._in_session(check)
        responses = []
        for message in batch:
            try:
                if isinstance(message, MCPError):
                    raise message
                if isinstance(message, Request) and message.method == "initialize":
                    raise InvalidRequest("initialize cannot be part of a batch.")
                responses.append(await self._single(message))
            except MCPError as error:
                if isinstance(message, MCPError):
                    responses.append(encode_error(None, error))
                elif isinstance(message, Request) and message.id is not None:
                    responses.append(encode_error(message.id, error))
        return b"[%s]" % b",".join(filter(None, responses)) if any(responses) else None

    async def _run(
        self, message: Request, origin: HTTPOrigin, handle: Callable[[Link], Step]
    ) -> bytes | None:
        self._exchange = Exchange(message, origin, self._host, self._outbox, handle)
        if self._gone:
            self._exchange.disconnected()
        return await self._exchange.run()

    async def _in_session(self, action: Callable[[Session], None]) -> None:
        def act() -> None:
            session = self._origin(None).identify(self._request).session
            assert session is not None  # With no message, nothing else identifies a caller.
            action(session)

        await self._host.run(act)

    def _initialize(self, link: Link) -> Step:
        greeting = dispatch(link)
        if link.request.id is not None:
            self._headers["Mcp-Session-Id"] = sessions.create(link.caller)
        return greeting

    def _origin(self, message: Request | None) -> HTTPOrigin:
        return HTTPOrigin.of(self._request, self._registry, message, self._can_stream)
