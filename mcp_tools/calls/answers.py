"""The answers gathered for one request, and how they travel in a signed requestState.

An answer counts only for the very question that was asked. If the handler words it differently
the next time it runs, say with another amount, the user is asked again.
"""

import json
import secrets
from datetime import timedelta
from typing import Any

from django.core import signing
from django.db import IntegrityError, router, transaction
from pydantic import ValidationError

from mcp_tools.calls.callers import Caller
from mcp_tools.conf import get_settings
from mcp_tools.declarations.arguments import problems_of
from mcp_tools.declarations.questions import Pending, Question
from mcp_tools.exceptions import ToolError
from mcp_tools.models import SpentState
from mcp_tools.models.base import primary
from mcp_tools.models.transactions import writing
from mcp_tools.protocol import JSON, downgrades
from mcp_tools.protocol.errors import InvalidParams, MissingCapability
from mcp_tools.protocol.headers import TARGETS
from mcp_tools.protocol.messages import Request, optional

MAX_ROUNDS = 25
MAX_REWORDINGS = 3
CONFIRMATION_KEY = "mcp_tools.confirm"


class Dialogue:
    def __init__(self) -> None:
        self.rounds = 0
        self.nonce = ""  # Set once a requestState is in play, and the same in every round.
        self._asked: dict[str, str] = {}  # Key to the digest of the question.
        self._replies: dict[str, JSON | None] = {}  # None if the client replied with an error.
        self._rewordings = 0  # Rounds whose answers were for a question no longer asked.
        self._unused: set[str] = set()
        self._ahead: JSON = {}
        self._problems: dict[str, str] = {}
        self._repeats: dict[str, int] = {}

    def begin_run(self, caller: Caller, request: Request, *, read_only: bool) -> None:
        """Take up the state and answers that a stateless request brings. Raises InvalidParams."""
        self._repeats = {}
        if caller.revision.has_sessions or self.rounds:
            return
        state = optional(request.params, "requestState", str)
        replies = optional(request.params, "inputResponses", dict) or {}
        if not all(isinstance(reply, dict) for reply in replies.values()):
            raise InvalidParams('Each value of "inputResponses" must be an object.', status=400)
        if state is None:
            # Nothing shows that the user saw a question, nor stops a replay. That is harmless
            # only where nothing is written.
            self._ahead = replies if read_only else {}
            return
        try:
            self.nonce, self.rounds, self._rewordings, self._asked, self._replies = signing.loads(
                state,
                salt=_binding(caller, request),
                max_age=timedelta(seconds=get_settings().ASK_TIMEOUT),
            )
        except signing.SignatureExpired:
            raise InvalidParams("The requestState has expired. Start the call again.") from None
        except signing.BadSignature:
            raise InvalidParams(
                "The requestState was altered, or belongs to another user or other arguments."
            ) from None
        self.receive(replies)

    def ask(self, caller: Caller, question: Question, key: str | None) -> Any:
        if key is None:
            self._repeats[question.digest] = count = self._repeats.get(question.digest, 0) + 1
            key = f"{question.digest[:12]}-{count}"
        elif key in self._ahead and key != CONFIRMATION_KEY:
            self._asked[key], self._replies[key] = question.digest, self._ahead.pop(key)
        if self._asked.get(key) == question.digest and key in self._replies:
            self._unused.discard(key)
            if (reply := self._replies[key]) is None:
                raise ToolError(f"The client refused the {question.method} request.")
            try:
                return question.read(reply)
            except ValueError as error:
                problems = (
                    problems_of(error) if isinstance(error, ValidationError) else [str(error)]
                )
                self._problems[key] = "; ".join(problems[:5])
        if missing := self.missing_capability(caller, question):
            message = f"This call needs {', '.join(missing)}, which the client does not offer here."
            if caller.revision.has_sessions:
                raise ToolError(f"{message} It cannot be made from this client.")
            raise MissingCapability(message, data={"requiredCapabilities": missing})
        if self._unused and self._rewordings + 1 >= MAX_REWORDINGS:
            raise ToolError(
                "The tool words its question differently each time it runs, so no answer fits. "
                "Its author should keep times and new ids out of the message."
            )
        if self.rounds >= MAX_ROUNDS:
            raise ToolError(f"The call was still asking questions after {MAX_ROUNDS} rounds.")
        raise Pending({key: question})

    def missing_capability(self, caller: Caller, question: Question) -> JSON | None:
        name, revision = question.method.partition("/")[0], caller.revision
        declared = caller.client.capabilities.get(name)
        able = isinstance(declared, dict) and (caller.can_stream or not revision.has_sessions)
        if name != "elicitation":
            return None if able else {name: {}}
        mode = question.params.get("mode", "form")
        able = able and mode in revision.elicitation_modes
        if mode == "url":
            return None if able and "url" in (declared or {}) else {name: {"url": {}}}
        able = able and ("form" in (declared or {}) or "url" not in (declared or {}))
        able = able and downgrades.form(question.params["requestedSchema"], revision) is not None
        return None if able else {name: {"form": {}}}

    def pose(self, caller: Caller, pending: Pending) -> dict[str, JSON]:
        """Begin a round: the requests to put to the client, by key."""
        self.rounds += 1
        self._rewordings += bool(self._unused)
        requests = {}
        for key, question in pending.questions.items():
            self._asked[key] = question.digest
            self._replies.pop(key, None)
            params = dict(question.params)
            if "requestedSchema" in params:
                params["requestedSchema"] = downgrades.form(
                    params["requestedSchema"], caller.revision
                )
            if "url" in params and caller.revision.has_elicitation_ids:
                params["elicitationId"] = secrets.token_hex(16)
            if (problem := self._problems.pop(key, None)) and "message" in params:
                params["message"] += f"\n\nThe last answer was not valid: {problem}"
            requests[key] = {"method": question.method, "params": params}
        return requests

    def receive(self, replies: dict[str, JSON | None]) -> None:
        """Record the replies to open questions. An earlier answer cannot be changed."""
        self._unused = (self._asked.keys() & replies.keys()) - self._replies.keys()
        self._replies |= {key: replies[key] for key in self._unused}

    def seal(self, caller: Caller, request: Request) -> str:
        self.nonce = self.nonce or secrets.token_hex(16)
        state = [self.nonce, self.rounds, self._rewordings, self._asked, self._replies]
        return signing.dumps(state, salt=_binding(caller, request))

    def spend(self) -> None:
        """Use up the requestState. Of two replays at once, the unique index lets one through."""
        try:
            with writing(SpentState), transaction.atomic(router.db_for_write(SpentState)):
                # Twice its lifetime, to allow for workers whose clocks differ.
                SpentState.add(2 * get_settings().ASK_TIMEOUT + 60, nonce=self.nonce)
        except IntegrityError:
            raise InvalidParams(
                "This requestState was already used, so the call has not run again."
            ) from None

    def refund(self) -> None:
        with writing(SpentState):
            primary(SpentState).filter(nonce=self.nonce).delete()


def _binding(caller: Caller, request: Request) -> str:
    """What a state is signed for. Presented with anything else, its signature does not match."""
    params = request.params
    target = [caller.registry.key, request.method, params.get(TARGETS[request.method])]
    bound = [str(caller.request.user.pk), *target, params.get("arguments") or {}]
    return f"mcp_tools.requestState:{json.dumps(bound, sort_keys=True)}"
