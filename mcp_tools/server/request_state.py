"""How a call's answers travel, on the stateless revision, in a signed requestState."""

import json
from contextlib import suppress
from datetime import timedelta

from django.core import signing

from mcp_tools import tenants
from mcp_tools.calls.answers import Answers
from mcp_tools.calls.callers import Caller
from mcp_tools.conf import get_settings
from mcp_tools.protocol.errors import InvalidParams
from mcp_tools.protocol.headers import TARGETS
from mcp_tools.protocol.messages import Request, optional
from mcp_tools.protocol.numbers import with_digits

FIELDS = frozenset({"requestState", "inputResponses"})


def seal(answers: Answers, caller: Caller, message: Request) -> str:
    return signing.dumps(with_digits(answers.dump()), salt=_binding(caller, message))


def recognize(answers: Answers, caller: Caller, message: Request) -> None:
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


def take_up(answers: Answers, caller: Caller, message: Request, *, read_only: bool) -> None:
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
