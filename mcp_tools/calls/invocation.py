"""Invoking a handler and encoding its value, inside CALL_MIDDLEWARE if the project has any."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from asgiref.sync import sync_to_async
from django.core.exceptions import MiddlewareNotUsed, SynchronousOnlyOperation
from django.utils.module_loading import import_string
from mcp_types import CallToolResult
from pydantic import BaseModel

from mcp_tools.calls.state import CallState, Interruptible, Stopped, in_handler
from mcp_tools.conf import get_settings
from mcp_tools.database.transactions import check_intact
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound
from mcp_tools.declarations.tools import Tool
from mcp_tools.protocol import JSON
from mcp_tools.schemas.json_schema import raw_validator
from mcp_tools.schemas.results import ready_result
from mcp_tools.threads.coroutines import wait_for

Encode = Callable[[Any], JSON]


def run(state: CallState, tool: Tool, context: Context, bound: Bound) -> JSON:
    if not (paths := get_settings().CALL_MIDDLEWARE):
        return invoke(state, bound.run, tool.handler.contract.tool_result)
    core = _Core(state, tool, bound)
    return core.as_json(_sync_chain(paths)(core.call(context)))


async def run_async(state: CallState, tool: Tool, context: Context, bound: Bound) -> JSON:
    if not (paths := get_settings().CALL_MIDDLEWARE):
        return await invoke_async(bound.run, tool.handler.contract.tool_result)
    core, chain = _Core(state, tool, bound), _async_chain(paths)
    assert chain is not None
    return core.as_json(await chain(core.call(context)))


def invoke(state: CallState, handler: Callable[[], Any], encode: Encode) -> JSON:
    if state.cancelled:
        raise Stopped
    token = in_handler.set(True)
    try:
        value = handler()
        if inspect.isawaitable(value):
            value = wait_for(_interruptibly(state, value))
    finally:
        in_handler.reset(token)
    return encode(value)


async def invoke_async(handler: Callable[[], Any], encode: Encode) -> JSON:
    token = in_handler.set(True)
    try:
        value = await handler()
    finally:
        in_handler.reset(token)
    # Only what can be read twice is tried on the loop: a generator that failed half-way cannot.
    if _is_inert(value):
        with suppress(SynchronousOnlyOperation):  # A validator or serializer of it may query.
            return encode(value)
    return await sync_to_async(encode)(value)


async def _interruptibly(state: CallState, value: Awaitable[Any]) -> Any:
    try:
        with Interruptible(state):
            return await value
    finally:
        _close_if_unstarted(value)


def _close_if_unstarted(value: Any) -> None:
    """With the coroutines that it was given, or each would warn that it was never awaited."""
    if inspect.iscoroutine(value) and inspect.getcoroutinestate(value) == inspect.CORO_CREATED:
        for argument in inspect.getcoroutinelocals(value).values():
            _close_if_unstarted(argument)
        value.close()


def _is_inert(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_inert, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float | BaseModel)


# CALL_MIDDLEWARE: the project's own code around each run of a tool, in the shape of Django's.


Layer = Callable[["Call"], Any]


@dataclass(frozen=True)
class Call:
    """One run of a tool, as middleware sees it."""

    id: str  # The same in each run of a call that asks questions.
    tool: str
    arguments: dict[str, Any] = field(repr=False)
    context: Context
    _core: "_Core" = field(repr=False)

    @property
    def has_own_request(self) -> bool:
        """Whether the tool passes through the site's middleware by itself."""
        return self._core.handler.has_own_request


def can_await() -> bool:
    """Whether an async tool can stay on the event loop. Sync middleware needs it on a thread."""
    return _async_chain(get_settings().CALL_MIDDLEWARE) is not None


class _Core:
    """What the innermost call_next() runs."""

    def __init__(self, state: CallState, tool: Tool, bound: Bound) -> None:
        self._state, self._name, self._bound = state, tool.name, bound
        self.handler, self._contract = tool.handler, tool.handler.contract
        self._original: JSON = {}  # The handler's result, as it was before any middleware saw it.

    def call(self, context: Context) -> Call:
        return Call(self._state.answers.id, self._name, {**self._bound.arguments}, context, self)

    def invoke(self, call: Call) -> CallToolResult:
        handler = self._handler(call)
        result = invoke(self._state, handler, self._contract.tool_result)
        if not result.get("isError"):  # Now, or a middleware's savepoint would hide its rollback.
            check_intact()
        return self._as_model(result)

    async def invoke_async(self, call: Call) -> CallToolResult:
        return self._as_model(await invoke_async(self._handler(call), self._contract.tool_result))

    def as_json(self, result: Any) -> JSON:
        if not isinstance(result, CallToolResult):
            raise TypeError(
                f"CALL_MIDDLEWARE returned a {type(result).__name__}. Each one must return a "
                "CallToolResult, such as the one that call_next(call) gives."
            )
        encoded, schema = ready_result(result), self._contract.output_schema
        structured = encoded.get("structuredContent")
        is_new = not self._original or structured != self._original.get("structuredContent")
        if schema:
            is_checked = is_new and not result.is_error
            if is_checked and (problems := raw_validator(schema)(structured)):
                raise TypeError(f"CALL_MIDDLEWARE broke the tool's output schema: {problems[0]}")
            return encoded
        repeats_text = isinstance(structured, dict) and structured.keys() == {"result"}
        if repeats_text and not is_new and encoded["content"] != self._original["content"]:
            # It must not give away what the middleware has cut from the text.
            return ready_result(result.model_copy(update={"structured_content": None}))
        return encoded

    def _handler(self, call: Call) -> Callable[[], Any]:
        if call.arguments != self._bound.arguments:  # The user confirmed, and the log has, these.
            raise TypeError("CALL_MIDDLEWARE cannot change the arguments. Raise ToolError instead.")
        return self._bound.run

    def _as_model(self, result: JSON) -> CallToolResult:
        model = CallToolResult.model_validate(result)
        self._original = ready_result(model)
        return model


@cache
def _sync_chain(paths: tuple[str, ...]) -> Layer:
    def innermost(call: Call) -> CallToolResult:
        return call._core.invoke(call)

    chain: Layer = innermost
    for factory in map(import_string, reversed(paths)):
        if getattr(factory, "sync_capable", True):
            chain = _wrap(factory, chain) or chain
        elif layer := _wrap(factory, sync_to_async(chain)):
            chain = _as_sync(layer)
    return chain


@cache
def _async_chain(paths: tuple[str, ...]) -> Layer | None:
    async def innermost(call: Call) -> CallToolResult:
        return await call._core.invoke_async(call)

    factories = [import_string(path) for path in reversed(paths)]
    if not all(getattr(factory, "async_capable", False) for factory in factories):
        return None
    chain: Layer = innermost
    for factory in factories:
        chain = _wrap(factory, chain) or chain
    return chain


def _wrap(factory: Callable[[Layer], Layer], call_next: Layer) -> Layer | None:
    try:
        return factory(call_next)
    except MiddlewareNotUsed:
        return None


def _as_sync(layer: Layer) -> Layer:
    return lambda call: wait_for(layer(call))
