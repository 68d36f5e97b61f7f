"""Invoking a handler and encoding its value, from blocking code or from a coroutine."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from asgiref.sync import sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from pydantic import BaseModel

from mcp_tools.calls.state import CallState, Interruptible, Stopped
from mcp_tools.protocol import JSON
from mcp_tools.threads.coroutines import wait_for

Encode = Callable[[Any], JSON]

in_handler = ContextVar("in_handler", default=False)  # For what only a person may do.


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
    with Interruptible(state):
        return await value


def _is_inert(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_inert, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float | BaseModel)
