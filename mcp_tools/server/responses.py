"""A method's result as the response that the caller's revision expects, alone or in a batch."""

from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any

from django.core.signals import setting_changed
from django.dispatch import receiver
from mcp_types import SERVER_INFO_META_KEY

from mcp_tools.calls.callers import Caller
from mcp_tools.declarations.registry import Registry
from mcp_tools.protocol import JSON, revisions
from mcp_tools.protocol.errors import InvalidRequest, MCPError
from mcp_tools.protocol.headers import TARGETS
from mcp_tools.protocol.messages import Listing, Message, Request, encode_error, encode_result
from mcp_tools.protocol.revisions import Revision

# Lists differ by user and change at the flip of a switch, so clients should not keep them.
_CACHE_HINTS = {"ttlMs": 0, "cacheScope": "private"}
_CACHEABLE = {
    "prompts/list",
    "resources/list",
    "resources/read",
    "resources/templates/list",
    "server/discover",
    "tools/list",
}


def encode(caller: Caller, message: Request, result: JSON | Listing) -> bytes:
    if caller.revision.has_sessions:
        if message.method in TARGETS and isinstance(result, dict):
            result = revisions.result(result, caller.revision)
        return encode_result(message.id, result, {})
    kind = "complete" if isinstance(result, Listing) else result.get("resultType", "complete")
    fields = {"resultType": kind, "_meta": {SERVER_INFO_META_KEY: server_info(caller.registry)}}
    if kind == "complete" and message.method in _CACHEABLE:
        fields.update(_CACHE_HINTS)
    return encode_result(message.id, result, fields)


def input_required(questions: dict[str, JSON], state: str) -> JSON:
    return {"resultType": "input_required", "inputRequests": questions, "requestState": state}


@lru_cache(maxsize=64)
def server_info(registry: Registry) -> JSON:
    return {"name": registry.name, "version": registry.version}


@receiver(setting_changed)
def _forget(**kwargs: Any) -> None:
    server_info.cache_clear()


def check(revision: Revision) -> None:
    if not revision.has_batches:
        raise InvalidRequest(f"Revision {revision.name} does not allow batches.")


async def answer(
    batch: list[Message | MCPError], answer_one: Callable[[Message], Awaitable[bytes | None]]
) -> bytes | None:
    responses: list[bytes | None] = []
    for message in batch:
        if isinstance(message, MCPError):
            responses.append(encode_error(None, message, null_id=True))
            continue
        try:
            if isinstance(message, Request) and message.method == "initialize":
                raise InvalidRequest("initialize cannot be part of a batch.")
            responses.append(await answer_one(message))
        except MCPError as error:
            if isinstance(message, Request) and message.id is not None:
                responses.append(encode_error(message.id, error))
    return b"[%s]" % b",".join(filter(None, responses)) if any(responses) else None
