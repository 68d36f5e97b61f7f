"""One run of one handler: admitted, validated, invoked and encoded."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from asgiref.sync import async_to_sync, sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from pydantic import BaseModel

from mcp_tools.calls import failures, limits
from mcp_tools.declarations.questions import Pending
from mcp_tools.declarations.tools import Declaration
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidParams, MCPError
from mcp_tools.server.hosts import Host
from mcp_tools.server.links import Link, Stopped

T = TypeVar("T")


class Call:
    """Runs a prompt or a resource, whose failures are JSON-RPC errors."""

    def __init__(
        self,
        link: Link,
        declaration: Declaration,
        arguments: JSON,
        encode: Callable[[Any], JSON],
        not_found: MCPError | None = None,
    ) -> None:
        self.link, self.caller, self.declaration = link, link.caller, declaration
        self.arguments, self.encode, self.not_found = arguments, encode, not_found

    def admit(self) -> "Call | JSON":
        """The call, if it may go ahead, or else its result."""
        try:
            self.check()
        except Exception as error:
            return self.fail(error)
        return self

    def run(self) -> JSON:
        """On a thread. Raises Pending if the handler has questions."""
        try:
            with limits.call_slot(self.caller.identity):
                self.start()
                result = self.invoke()
        except BaseException as error:
            return self.fail(error)
        return self.succeed(result)

    async def run_async(self, host: Host) -> JSON:
        """On the event loop, with a thread only for the steps that block."""
        try:
            with limits.call_slot(self.caller.identity):
                if self.start_blocks:
                    await host.run(self.start)
                with host.lend_thread():
                    value = await (await _anywhere(self.bind))()
                    # A generator that fails half-way on the loop could not be read again.
                    finish = (
                        partial(_anywhere, self.finish)
                        if _is_inert(value)
                        else sync_to_async(self.finish)
                    )
                    result = await finish(value)
        except GeneratorExit:
            raise
        except BaseException as error:
            return await self._conclude(host, self.fail, _unless_stray(error))
        return await self._conclude(host, self.succeed, result)

    @property
    def start_blocks(self) -> bool:
        return False

    @property
    def end_blocks(self) -> bool:
        return False

    def check(self) -> None:
        dialogue = self.link.dialogue
        dialogue.begin_run(self.caller, self.link.request, read_only=self.read_only)
        limits.throttle_user(self.caller.identity)

    @property
    def read_only(self) -> bool:
        return True

    def start(self) -> None:
        pass

    def bind(self) -> Callable[[], Any]:
        context = self.caller.context(self.link)
        return self.declaration.handler.contract.bind(self.arguments, context).run

    def invoke(self) -> JSON:
        if self.link.stopped:
            raise Stopped
        value = self.bind()()
        if inspect.isawaitable(value):  # An async function under a plain decorator.
            value = async_to_sync(_awaited)(value)
        return self.finish(value)

    def finish(self, value: Any) -> JSON:
        result = self.encode(value)
        self.link.settle()
        return result

    def succeed(self, result: JSON) -> JSON:
        return result

    def fail(self, error: BaseException) -> JSON:
        error = failures.sole_cause(error)
        if isinstance(error, Pending | MCPError | Stopped | asyncio.CancelledError):
            raise error
        failure = failures.explain(error, self.declaration.name)
        if failure.not_found and self.not_found:
            raise self.not_found
        raise (MCPError if failure.reference else InvalidParams)(failure.message)

    async def _conclude(self, host: Host, step: Callable[[T], JSON], outcome: T) -> JSON:
        if not self.end_blocks:
            return step(outcome)

        # Returned, not raised: a future cannot carry every kind of BaseException.
        def attempt() -> JSON | BaseException:
            try:
                return step(outcome)
            except BaseException as error:
                return error

        ending = await asyncio.shield(host.run(attempt))
        if isinstance(ending, BaseException):
            raise ending
        return ending


async def _anywhere(step: Callable[..., T], *args: Any) -> T:
    """Run a step here, unless it turns out to query: a validator may, and so may a queryset."""
    try:
        return step(*args)
    except SynchronousOnlyOperation:
        return await sync_to_async(step)(*args)


def _is_inert(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_inert, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float | BaseModel)


def _unless_stray(error: BaseException) -> BaseException:
    """A CancelledError that nobody aimed at this task is the handler's own, and a crash."""
    task = asyncio.current_task()
    if isinstance(error, asyncio.CancelledError) and task and not task.cancelling():
        stray = RuntimeError("Something that the handler awaited was cancelled.")
        stray.__cause__ = error
        return stray
    return error


async def _awaited(value: Awaitable[T]) -> T:
    return await value
