"""The life of one request on the event loop: its rounds, its waits and its time limit.

A round is one trip through identify, dispatch and the handler. For a sync handler that is a single
hop to a thread. After a question the next round starts afresh, so a token revoked or a tool
disabled while the user was thinking still counts.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from typing import Protocol, TypeVar

from django.http import HttpRequest

from mcp_tools.conf import get_settings
from mcp_tools.declarations.questions import Pending
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.results import error_result
from mcp_tools.declarations.tools import Declaration, Tool
from mcp_tools.protocol import JSON, downgrades
from mcp_tools.protocol.errors import MCPError, Unavailable
from mcp_tools.protocol.headers import TARGETS
from mcp_tools.protocol.messages import Listing, Request, encode_result
from mcp_tools.server import failures, relay, shutdown
from mcp_tools.server.access import Gate
from mcp_tools.server.callers import Caller
from mcp_tools.server.calls import Call
from mcp_tools.server.dispatch import Step, common_fields, dispatch
from mcp_tools.server.hosts import Host
from mcp_tools.server.links import Link, Stop, Stopped
from mcp_tools.server.outbox import Outbox
from mcp_tools.server.subscriptions import Stream
from mcp_tools.signals import tool_finished

SHUTDOWN_GRACE = 3  # Seconds that a running handler gets to finish.

T = TypeVar("T")
Asker = Callable[[dict[str, JSON]], Awaitable[dict[str, JSON | None]]]

_MAY_HAVE_WRITTEN = "It may have made changes, so check before calling it again."


class Origin(Protocol):
    """The way in that a request took."""

    registry: Registry
    session_id: str | None
    can_stream: bool

    def identify(self, request: HttpRequest) -> Caller:
        """On a thread. Raises MCPError."""

    def identify_at_once(self, request: HttpRequest) -> Caller | None:
        """The caller, if that takes no query and none of the project's code."""

    def asker(self, link: Link) -> Asker | None:
        """What puts questions to the client, or None to hand them back as input_required."""


class Exchange:
    def __init__(
        self,
        request: Request,
        origin: Origin,
        host: Host,
        outbox: Outbox,
        handle: Callable[[Link], Step] = dispatch,
    ) -> None:
        self.link = Link(request, outbox)
        self._request, self._origin, self._host, self._handle = request, origin, host, handle
        self._target = _target(origin.registry, request)
        self._task: asyncio.Task[object] | None = None
        self._stream: Stream | None = None
        self._waiting = self._abandoned = False

    @property
    def is_identified(self) -> bool:
        return hasattr(self.link, "caller")

    async def run(self) -> bytes | None:
        """The response, or None if the request was cancelled. Raises MCPError."""
        self._task = asyncio.current_task()
        session_id, id = self._origin.session_id, self._request.id
        watch = nullcontext()
        if session_id and id is not None and self._request.method in TARGETS:
            watch = relay.watch_for_cancellation(session_id, id, partial(self.stop, Stop.CANCELLED))
        shutdown.register(self._shut_down)
        try:
            with watch:
                return await self._converse()
        except (asyncio.CancelledError, Stopped):
            # From outside, if nothing here stopped it. A handler's thread must hear of it too.
            if self.link.stop(Stop.CANCELLED) or self._task is None or not self.link.stopped:
                raise asyncio.CancelledError from None
            self._task.uncancel()
            return self._after_stop(self.link.stopped)
        except MCPError:
            raise
        except Exception as error:
            raise as_protocol_error(error, self._request.method) from None
        finally:
            self._task = None
            shutdown.unregister(self._shut_down)

    def stop(self, reason: Stop) -> None:
        if self._task is not None and self.link.stop(reason):
            self._task.cancel()

    def disconnected(self) -> None:
        """With sessions, a dropped connection is not a cancellation, so a handler runs on."""
        self._abandoned = True
        if self._waiting or not self._origin.session_id:
            self.stop(Stop.CANCELLED)

    async def _converse(self) -> bytes:
        link, host = self.link, self._host
        run_round: Callable[[], Awaitable[Step]] = partial(self._round, host)
        next_round = partial(host.again, self._round, slow=True)
        if host.holds_response and self._streams_at_once and await host.run(self._may_call):
            link.outbox.open()
            await host.rest()
            run_round = next_round
        while True:
            try:
                step = await self._timed(run_round)
                break
            except Pending as pending:
                requests = link.dialogue.pose(link.caller, pending)
            if (ask := self._origin.asker(link)) is None:
                state = link.dialogue.seal(link.caller, self._request)
                result = {"inputRequests": requests, "requestState": state}
                return self._encode(result, complete=False)
            try:
                link.dialogue.receive(await self._wait_for(partial(ask, requests)))
            except TimeoutError:
                limit = get_settings().ASK_TIMEOUT
                return self._failure(f"The user did not answer within {limit:g} seconds.")
            run_round = next_round
        if isinstance(step, Stream):
            self._stream = step
            step = await self._wait_for(partial(step.serve, self._recheck))
        assert not isinstance(step, Call)
        return self._encode(step)

    async def _timed(self, run_round: Callable[[], Awaitable[Step]]) -> Step:
        limit = self._target.time_limit if self._target else get_settings().TIMEOUT
        if limit is None:
            return await run_round()
        timer = asyncio.get_running_loop().call_later(limit, self.stop, Stop.TIMEOUT)
        try:
            return await run_round()
        finally:
            timer.cancel()

    async def _round(self, host: Host) -> Step:
        target = self._target
        if self._needs_no_thread() and (caller := self._origin.identify_at_once(host.request)):
            step = self._dispatch_at_once(caller)
        else:
            step = None
        if step is None:
            slow = (
                not target.handler.is_async
                if target
                else self._request.method == "completion/complete"
            )
            step = await host.run(partial(self._dispatch, host.request), slow=slow)
        return await step.run_async(host) if isinstance(step, Call) else step

    def _dispatch(self, request: HttpRequest) -> Step:
        self.link.caller = self._origin.identify(request)
        step = self._admitted(self._handle(self.link))
        if isinstance(step, Call) and not step.declaration.handler.is_async:
            return step.run()
        return step

    def _needs_no_thread(self) -> bool:
        """Whether admitting the call is sure to touch neither database nor cache."""
        target, settings = self._target, get_settings()
        return (
            isinstance(target, Tool)
            and target.handler.is_async
            and target.permission is None
            and (settings.AUDIT, settings.THROTTLE) == ("off", None)
            and not tool_finished.receivers
        )

    def _dispatch_at_once(self, caller: Caller) -> Step | None:
        assert isinstance(self._target, Tool)
        if caller.catalog.entry(caller.registry, self._target).throttle:
            return None
        self.link.caller = caller
        return self._admitted(self._handle(self.link))

    def _admitted(self, step: Step) -> Step:
        if isinstance(step, Call) and self._streams_at_once:
            self.link.outbox.open()
        return step

    @property
    def _streams_at_once(self) -> bool:
        return isinstance(self._target, Tool) and self._target.streaming and self._origin.can_stream

    def _may_call(self) -> bool:
        """Whether the stream can open ahead of the call without hiding an HTTP status."""
        assert isinstance(self._target, Tool)
        self.link.caller = caller = self._origin.identify(self._host.request)
        entry = caller.catalog.entry(caller.registry, self._target)
        return not Gate(caller).refusal(entry) and caller.has_scope(write=not entry.read_only)

    async def _wait_for(self, wait: Callable[[], Awaitable[T]]) -> T:
        self._waiting = True
        if self._abandoned:
            self.stop(Stop.CANCELLED)
        try:
            await self._host.rest()
            return await wait()
        finally:
            self._waiting = False

    async def _recheck(self) -> None:
        def refresh(request: HttpRequest) -> None:
            assert self._stream is not None
            self._stream.refresh(self._origin.identify(request))

        await self._host.again(lambda host: host.run(partial(refresh, host.request)))

    def _shut_down(self) -> None:
        shutdown.unregister(self._shut_down)
        delay = 0 if self._waiting else SHUTDOWN_GRACE
        asyncio.get_running_loop().call_later(delay, self.stop, Stop.SHUTDOWN)

    def _after_stop(self, reason: Stop) -> bytes | None:
        if reason is Stop.CANCELLED:
            return None
        if self._stream is not None:
            return self._encode(self._stream.farewell)
        if not self.is_identified:
            raise Unavailable("The server could not start on the request. Retry in a second.")
        rolls_back = isinstance(self._target, Tool) and self._target.is_atomic
        effect = "It changed nothing." if rolls_back or self._read_only else _MAY_HAVE_WRITTEN
        if reason is Stop.SHUTDOWN:
            raise Unavailable(f"{reason.value} The call was stopped. {effect}")
        limit = self._target.time_limit if self._target else get_settings().TIMEOUT
        return self._failure(f"The call timed out after {limit:g} seconds. {effect}")

    @property
    def _read_only(self) -> bool:
        return self._target is None or self._target.read_only

    def _failure(self, message: str) -> bytes:
        if self._request.method != "tools/call":
            raise MCPError(message)
        return self._encode(error_result(message))

    def _encode(self, result: JSON | Listing, *, complete: bool = True) -> bytes:
        caller, method = self.link.caller, self._request.method
        self.link.flush()
        if method in TARGETS and isinstance(result, dict):
            result = downgrades.result(result, caller.revision)
        return encode_result(
            self._request.id, result, common_fields(caller, method, complete=complete)
        )


def as_protocol_error(error: Exception, subject: str) -> MCPError:
    message = failures.crash(error, subject).message
    return Unavailable(message) if failures.is_outage(error) else MCPError(message, status=500)


def _target(registry: Registry, request: Request) -> Declaration | None:
    """What the request would run if allowed. This picks its thread and time limit, no more."""
    name = request.params.get(TARGETS.get(request.method, ""))
    if not isinstance(name, str) or request.id is None:
        return None
    if request.method == "resources/read":
        found = registry.find_resource(name)
        return found[0] if found else None
    if request.method == "prompts/get":
        return registry.prompts.get(name)
    return registry.tools.get(name) if request.method == "tools/call" else None
