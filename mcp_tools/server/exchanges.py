"""The life of one request on the event loop: its rounds, its waits and the ways it can stop.

After a question the next round starts afresh, so a token revoked or a tool disabled while the user
was thinking still counts.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from mcp_tools.calls import failures
from mcp_tools.conf import get_settings
from mcp_tools.declarations.questions import Pending
from mcp_tools.declarations.results import error_result
from mcp_tools.protocol import JSON, downgrades
from mcp_tools.protocol.errors import MCPError, Unavailable
from mcp_tools.protocol.headers import TARGETS
from mcp_tools.protocol.messages import Listing, Request, encode_result
from mcp_tools.server import relay, shutdown
from mcp_tools.server.calls import Call
from mcp_tools.server.dispatch import Step, common_fields, dispatch
from mcp_tools.server.hosts import Host
from mcp_tools.server.links import Link, Stop, Stopped
from mcp_tools.server.outbox import Outbox
from mcp_tools.server.rounds import Origin, Rounds
from mcp_tools.server.subscriptions import Stream

SHUTDOWN_GRACE = 3  # Seconds that a running handler gets to finish.

T = TypeVar("T")


class Exchange:
    def __init__(
        self,
        request: Request,
        origin: Origin,
        host: Host,
        outbox: Outbox,
        handle: Callable[[Link], Step] = dispatch,
    ) -> None:
        self._request, self._origin, self._host = request, origin, host
        self._link = Link(request, outbox)
        self._rounds = Rounds(self._link, origin, handle)
        self._task: asyncio.Task[object] | None = None
        self._clock: asyncio.Handle | None = None
        self._stream: Stream | None = None
        self._waiting = self._abandoned = False

    @property
    def is_identified(self) -> bool:
        return hasattr(self._link, "caller")

    async def run(self) -> bytes | None:
        """The response, or None if the request was cancelled. Raises MCPError."""
        self._task = asyncio.current_task()
        session_id, id = self._origin.session_id, self._request.id
        shutdown.register(self._shut_down)
        try:
            if not (session_id and id is not None and self._request.method in TARGETS):
                return await self._converse()
            with relay.watch_for_cancellation(session_id, id, partial(self.stop, Stop.CANCELLED)):
                return await self._converse()
        except (asyncio.CancelledError, Stopped):
            # From outside, if nothing here stopped it. A handler's thread must hear of it too.
            if self._link.stop(Stop.CANCELLED) or self._task is None or not self._link.stopped:
                raise asyncio.CancelledError from None
            self._task.uncancel()
            return self._after_stop(self._link.stopped)
        except MCPError:
            raise
        except Exception as error:
            raise failures.as_protocol_error(error, self._request.method) from None
        finally:
            self._task = None
            shutdown.unregister(self._shut_down)

    def stop(self, reason: Stop) -> None:
        if self._task is not None and self._link.stop(reason):
            self._task.cancel()

    def disconnected(self) -> None:
        """With sessions, a dropped connection is not a cancellation, so a handler runs on."""
        self._abandoned = True
        if self._waiting or not self._origin.session_id:
            self.stop(Stop.CANCELLED)

    async def _converse(self) -> bytes:
        link, host, rounds = self._link, self._host, self._rounds
        has_rested = False
        holds_up_a_stream = host.holds_response and rounds.streams_at_once
        if holds_up_a_stream and await host.run(partial(rounds.may_call, host.request)):
            link.outbox.open()
            await host.rest()
            has_rested = True
        while True:
            # A timer costs more than a quick call does, so it is set only once the round waits.
            self._clock = link.outbox.loop.call_soon(self._start_clock)
            try:
                step = await (host.again(rounds.run, slow=True) if has_rested else rounds.run(host))
                break
            except Pending as pending:
                requests = link.dialogue.pose(link.caller, pending)
            finally:
                self._clock.cancel()
            if (ask := self._origin.asker(link)) is None:
                state = link.dialogue.seal(link.caller, self._request)
                result = {"inputRequests": requests, "requestState": state}
                return self._encode(result, complete=False)
            try:
                link.dialogue.receive(await self._wait_for(ask, requests))
            except TimeoutError:
                limit = get_settings().ASK_TIMEOUT
                return self._failure(f"The user did not answer within {limit:g} seconds.")
            has_rested = True
        if isinstance(step, Stream):
            self._stream = step
            step = await self._wait_for(step.serve, self._recheck)
        assert not isinstance(step, Call)
        return self._encode(step)

    def _start_clock(self) -> None:
        if (limit := self._rounds.time_limit) is not None:
            self._clock = self._link.outbox.loop.call_later(limit, self.stop, Stop.TIMEOUT)

    async def _wait_for(self, wait: Callable[..., Awaitable[T]], argument: object) -> T:
        self._waiting, self._clock = True, None
        if self._abandoned:
            self.stop(Stop.CANCELLED)
        try:
            await self._host.rest()
            return await wait(argument)
        finally:
            self._waiting = False

    async def _recheck(self) -> None:
        def refresh(host: Host) -> None:
            assert self._stream is not None
            self._stream.refresh(self._origin.identify(host.request))

        await self._host.again(lambda host: host.run(partial(refresh, host)))

    def _shut_down(self) -> None:
        shutdown.unregister(self._shut_down)
        delay = 0 if self._waiting else SHUTDOWN_GRACE
        self._link.outbox.loop.call_later(delay, self.stop, Stop.SHUTDOWN)

    def _after_stop(self, reason: Stop) -> bytes | None:
        if reason is Stop.CANCELLED:
            return None
        if self._stream is not None:
            return self._encode(self._stream.farewell)
        if not self.is_identified:
            raise Unavailable("The server could not start on the request. Retry in a second.")
        tool, effect = self._rounds.tool, "It changed nothing."
        if tool and not (tool.is_atomic or tool.read_only):
            effect = "It may have made changes, so check before calling it again."
        if reason is Stop.SHUTDOWN:
            raise Unavailable(f"{reason.value} The call was stopped. {effect}")
        limit = self._rounds.time_limit
        return self._failure(f"The call timed out after {limit:g} seconds. {effect}")

    def _failure(self, message: str) -> bytes:
        if self._request.method != "tools/call":
            raise MCPError(message)
        return self._encode(error_result(message))

    def _encode(self, result: JSON | Listing, *, complete: bool = True) -> bytes:
        caller, method = self._link.caller, self._request.method
        self._link.flush()
        if method in TARGETS and isinstance(result, dict):
            result = downgrades.result(result, caller.revision)
        common = common_fields(caller, method, complete=complete)
        return encode_result(self._request.id, result, common)
