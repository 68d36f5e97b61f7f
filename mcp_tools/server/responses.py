"""A method's result as the response that the caller's revision expects, alone or in a batch.

On the stateless revision, a call's answers travel to the client and back in a signed requestState.
"""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any

from django.core import signing
from django.core.signals import setting_changed
from django.dispatch import receiver
from mcp_types import SERVER_INFO_META_KEY

from mcp_tools import tenants
from mcp_tools.calls.answers import Answers
from mcp_tools.calls.callers import Caller
from mcp_tools.conf import get_settings
from mcp_tools.declarations.registry import Registry
from mcp_tools.protocol import JSON, revisions
from mcp_tools.protocol.errors import InvalidParams, InvalidRequest, MCPError
from mcp_tools.protocol.headers import TARGETS
from mcp_tools.protocol.messages import (
    Listing,
    Message,
    Request,
    encode_error,
    encode_result,
    optional,
)
from mcp_tools.protocol.numbers import with_digits
from mcp_tools.protocol.revisions import Revision

# Lists differ by user and change at the flip of a switch, so clients should not keep them.
_CACHE_HINTS = {"ttlMs": 0, "cacheScope": "private"}
_CACHEABLE = {
    "prompts/list",
    "resources/directory/read",
    "resources/list",
    "resources/read",
    "resources/templates/list",
    "server/discover",
    "skills/get",
    "skills/list",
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


def check_takes_batches(revision: Revision) -> None:
    if not revision.has_batches:
        raise InvalidRequest(f"Revision {revision.name} does not allow batches.")


async def answer_batch(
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


STATE_FIELDS = frozenset({"requestState", "inputResponses"})


def seal_state(answers: Answers, caller: Caller, message: Request) -> str:
    return signing.dumps(with_digits(answers.dump()), salt=_binding(caller, message))


def recognize_state(answers: Answers, caller: Caller, message: Request) -> None:
    """Note which call a request continues, for the audit log, even if it is then refused."""
    state = message.params["requestState"]
    if (
        message.method == "tools/call"
        and isinstance(state, str)
        and not caller.revision.has_sessions
    ):
        with suppress(signing.BadSignature):
            answers.id = signing.loads(state, salt=_binding(caller, message))[0]
            answers.is_continued = True


def take_up_state(answers: Answers, caller: Caller, message: Request, *, read_only: bool) -> None:
    """Load the state and the replies that a request brings. Raises InvalidParams."""
    state = optional(message.params, "requestState", str)
    replies = optional(message.params, "inputResponses", dict) or {}
    if not all(isinstance(reply, dict) for reply in replies.values()):
        raise InvalidParams('Each value of "inputResponses" must be an object.', status=400)
    if state is None:
        # Nothing shows that the user saw a question, nor stops a replay. That is harmless only
        # where nothing is written.
        answers.take_ahead(replies if read_only else {})
        return
    max_age = timedelta(seconds=get_settings().ASK_TIMEOUT)
    try:
        answers.load(signing.loads(state, salt=_binding(caller, message), max_age=max_age))
    except signing.SignatureExpired:
        raise InvalidParams(
            "The answer came too late: the requestState has expired. Start the call again."
        ) from None
    except signing.BadSignature:
        raise InvalidParams(
            "The requestState was altered, or belongs to another user or other arguments."
        ) from None
    answers.is_replayable = True
    answers.receive(replies)


def _binding(caller: Caller, message: Request) -> str:
    """What a state is signed for. Presented with anything else, its signature does not match."""
    params = message.params
    target = [caller.registry.key, message.method, params.get(TARGETS[message.method])]
    bound = [str(caller.request.user.pk), *target, params.get("arguments") or {}]
    return f"mcp_tools.requestState:{tenants.current()}{json.dumps(bound, sort_keys=True)}"
