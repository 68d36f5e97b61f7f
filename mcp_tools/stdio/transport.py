"""Who sent a message over stdio, and how they are asked a question."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from django.http import HttpRequest

from mcp_tools import sessions
from mcp_tools.calls.callers import Caller
from mcp_tools.database.rows import primary
from mcp_tools.declarations.registry import Registry
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidRequest, Unauthenticated
from mcp_tools.protocol.messages import Request
from mcp_tools.protocol.revisions import Revision
from mcp_tools.server.transports import SESSION_CLAIMS, Asker, Outbox, Transport
from mcp_tools.sessions import Questionnaire
from mcp_tools.site.requests import set_user


@dataclass
class Connection:
    """What lasts from one message to the next."""

    registry: Registry
    user: Any
    session_id: str | None = None
    revision: Revision | None = None  # That of the session.
    # What takes the reply to each open question, by its id.
    awaited: dict[object, Callable[[JSON | None], None]] = field(default_factory=dict)


class StdioTransport(Transport):
    network = {"network.transport": "pipe"}

    def __init__(self, connection: Connection, message: Request) -> None:
        super().__init__(connection.registry, message)
        self._connection, self._message = connection, message

    def identify(self, request: HttpRequest) -> Caller:
        caller = self._identify(request)
        caller.is_local = True
        return caller

    def _identify(self, request: HttpRequest) -> Caller:
        # Read afresh, as over HTTP, so that a change to their permissions counts at once.
        user = self._connection.user
        user = primary(type(user)).filter(pk=user.pk).first()
        if user is None or not getattr(user, "is_active", True):
            raise Unauthenticated("The user is inactive.")
        set_user(request, user, None)
        message = self._message
        if self.claimed_version not in SESSION_CLAIMS:
            return self.stateless_caller(request, message, self.claimed_version or "")
        if message.method == "initialize":
            return self.caller_in_handshake(request, message)
        if self._connection.session_id is None:
            raise InvalidRequest(
                "Send initialize first, or put the protocol version in each request's _meta."
            )
        return self.caller_in_session(request, self._connection.session_id)

    def open_session(self, caller: Caller) -> None:
        if self._connection.session_id:
            sessions.end(self._connection.session_id)
        self._connection.session_id = sessions.create(caller)
        self._connection.revision = caller.revision

    def asker(self, caller: Caller, outbox: Outbox) -> Asker | None:
        return partial(self._ask, outbox) if caller.session else None

    async def _ask(self, outbox: Outbox, questions: dict[str, JSON]) -> dict[str, JSON | None]:
        questionnaire, woken = Questionnaire(questions, outbox.put), asyncio.Event()

        def receive(id: str, reply: JSON | None) -> None:
            questionnaire.replies.setdefault(id, reply)
            woken.set()

        awaited = self._connection.awaited
        awaited.update({id: partial(receive, id) for id in questionnaire.names})
        try:
            async with questionnaire.asked():
                while questionnaire.unanswered():
                    await woken.wait()
                    woken.clear()
            return questionnaire.answers()
        finally:
            for id in questionnaire.names:
                del awaited[id]
