"""The answers gathered for one call.

An answer counts only for the very question that was asked. If the handler words it differently
the next time it runs, say with another amount, the user is asked again.
"""

import secrets
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from mcp_tools.calls import limits
from mcp_tools.calls.callers import Caller
from mcp_tools.conf import get_settings
from mcp_tools.database.rows import primary
from mcp_tools.declarations.questions import YES_OR_NO, Answer, Pending, Question
from mcp_tools.exceptions import ToolError
from mcp_tools.models import SpentState
from mcp_tools.protocol import JSON, revisions
from mcp_tools.protocol.errors import InvalidParams, MissingCapability
from mcp_tools.protocol.revisions import Revision
from mcp_tools.schemas.errors import problems_of

MAX_ROUNDS = 25
MAX_REWORDINGS = 3
CONFIRMATION_KEY = "mcp_tools.confirm"


class Answers:
    def __init__(self) -> None:
        self.id = secrets.token_hex(16)  # Of the call that they belong to.
        self.rounds = 0
        self.is_replayable = False  # Whether they came from the client, who can send them again.
        self.is_continued = False  # Whether an earlier round may have left the call a row.
        self.is_used_up = False  # Whether another round has run with them.
        self.was_declined = False  # Whether the last that the handler read was the user's "no".
        self._asked: dict[str, str] = {}  # Key to the digest of the question.
        self._replies: dict[str, JSON | None] = {}  # None if the client replied with an error.
        self._rewordings = 0  # Rounds whose answers were for a question no longer asked.
        self._unused: set[str] = set()
        self._ahead: JSON = {}
        self._problems: dict[str, str] = {}
        self._repeats: dict[str, int] = {}

    def dump(self) -> list[Any]:
        """As JSON data. Clients hold these across an upgrade, so the format must stay readable."""
        return [self.id, self.rounds, self._rewordings, self._asked, self._replies]

    def load(self, data: list[Any]) -> None:
        self.id, self.rounds, self._rewordings, self._asked, self._replies = data
        self.is_continued = True

    def take_ahead(self, replies: JSON) -> None:
        """Keep replies to questions that have not been asked yet."""
        self._ahead = replies

    def pin(self, name: str, digest: str) -> str | None:
        """Keep a digest for the call's later rounds. It gives the one that an earlier one kept."""
        earlier = self._asked.get(key := f"mcp_tools.{name}")
        self._asked.setdefault(key, digest)
        return earlier

    def begin_run(self) -> None:
        self._repeats, self.was_declined = {}, False

    def continues_a_call(self, give_up: Callable[[], bool]) -> bool:
        """However many questions a call asks, it counts once. But each replay is another call."""
        if not self.is_replayable:
            return self.rounds > 0
        return limits.is_first_use(f"{self.id}.{self.rounds}", _spent_lifetime(), give_up)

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
                answer = question.read(reply)
            except ValueError as error:
                problems = (
                    problems_of(error) if isinstance(error, ValidationError) else [str(error)]
                )
                self._problems[key] = "; ".join(problems[:5])
            else:
                self.was_declined = isinstance(answer, Answer) and not answer.accepted
                return answer
        if missing := self.missing_capability(caller, question):
            needs = f"This call needs {', '.join(missing)}"
            if caller.revision.has_sessions and not caller.can_stream:
                raise ToolError(
                    f"{needs}, which on this revision takes a stream. The server must run under "
                    "ASGI, and the client must accept text/event-stream."
                )
            message = f"{needs}, which the client does not offer here."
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
        is_offered = isinstance(declared, dict) and (caller.can_stream or not revision.has_sessions)
        if name != "elicitation":
            return None if is_offered else {name: {}}
        mode = question.params.get("mode", "form")
        if is_offered and _can_elicit(mode, question.params, declared or {}, revision):
            return None
        return {name: {mode: {}}}

    def pose(self, caller: Caller, pending: Pending) -> dict[str, JSON]:
        """Begin a round: the requests to put to the client, by key."""
        self.rounds += 1
        self._rewordings += bool(self._unused)
        requests = {}
        for key, question in pending.questions.items():
            self._asked[key] = question.digest
            self._replies.pop(key, None)
            params = dict(question.params)
            if form := params.get("requestedSchema"):
                shown = form if form["properties"] else YES_OR_NO
                params["requestedSchema"] = revisions.form(shown, caller.revision)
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

    def spend(self) -> None:
        if not SpentState.claim(self.id, _spent_lifetime()):
            self.is_used_up = True
            raise InvalidParams(
                "This requestState was already used, so the call has not run again."
            )

    def refund(self) -> None:
        primary(SpentState).filter(nonce=self.id).delete()


def _can_elicit(mode: str, params: JSON, declared: JSON, revision: Revision) -> bool:
    if mode not in revision.elicitation_modes:
        return False
    if mode == "url":
        return "url" in declared
    has_forms = "form" in declared or "url" not in declared  # Naming no mode means forms.
    return has_forms and revisions.form(params["requestedSchema"], revision) is not None


def _spent_lifetime() -> float:
    """Twice that of a question, to allow for workers whose clocks differ."""
    return 2 * get_settings().ASK_TIMEOUT + 60
