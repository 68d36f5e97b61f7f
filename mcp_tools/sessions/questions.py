"""Questions put to a client that can be sent requests. A reply may reach a different worker.

So a reply is stored in the database, and a lost bus message only delays it.
"""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

from django.db import Error as DatabaseError

from mcp_tools import bus
from mcp_tools.conf import get_settings
from mcp_tools.models import PushedQuestion, Session
from mcp_tools.models.base import primary
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidRequest
from mcp_tools.protocol.messages import Response, encode_request
from mcp_tools.protocol.numbers import with_digits
from mcp_tools.secrets.sealing import seal, unseal
from mcp_tools.sessions.store import request_key, topic_of
from mcp_tools.threads.pool import on_pool


class Questionnaire:
    """One round's questions. The transport collects the replies, under the ids of the requests."""

    def __init__(self, questions: dict[str, JSON], send: Callable[[bytes], None]) -> None:
        self._questions, self._send = questions, send
        self.names = {f"ask-{secrets.token_hex(12)}": name for name in questions}  # By id.
        self.replies: dict[str, JSON | None] = {}

    @asynccontextmanager
    async def asked(self) -> AsyncIterator[None]:
        """Wait inside this, which raises TimeoutError. What is left unanswered is withdrawn."""
        try:
            for id, name in self.names.items():
                question = self._questions[name]
                self._send(encode_request(question["method"], question["params"], id))
            async with asyncio.timeout(get_settings().ASK_TIMEOUT):
                yield
        finally:
            for id in self.unanswered():
                self._send(encode_request("notifications/cancelled", {"requestId": id}))

    def unanswered(self) -> list[str]:
        return [id for id in self.names if id not in self.replies]

    def answers(self) -> dict[str, JSON | None]:
        return {name: self.replies[id] for id, name in self.names.items()}


RECHECK_INTERVAL = 5


async def push_questions(
    session: Session, send: Callable[[bytes], None], requests: dict[str, JSON]
) -> dict[str, JSON | None]:
    """Send requests down the stream and wait for every reply. Raises TimeoutError."""
    questionnaire = Questionnaire(requests, send)
    ids = {request_key(session.digest, id): id for id in questionnaire.names}
    rows = primary(PushedQuestion).filter(key__in=ids)
    woken, ended = asyncio.Event(), asyncio.Event()

    def session_changed(message: JSON) -> None:
        if "ended" in message:
            ended.set()
            woken.set()

    try:
        with ExitStack() as stack:
            stack.enter_context(bus.Listener(topic_of(session), session_changed))
            for key in ids:
                stack.enter_context(bus.Listener(f"reply:{key}", lambda _: woken.set()))
                await on_pool(partial(PushedQuestion.add, get_settings().ASK_TIMEOUT, key=key))
            await bus.connect()
            async with questionnaire.asked():
                while questionnaire.unanswered():
                    with suppress(TimeoutError):
                        await asyncio.wait_for(woken.wait(), RECHECK_INTERVAL)
                    woken.clear()
                    if ended.is_set():
                        raise InvalidRequest("The session has ended.")
                    with suppress(DatabaseError):
                        answered = rows.exclude(reply="").values_list("key", "reply")
                        replies: dict[str, str] = await on_pool(partial(dict, answered))
                        for key, reply in replies.items():
                            questionnaire.replies[ids[key]] = json.loads(unseal(reply))
        return questionnaire.answers()
    finally:
        with suppress(DatabaseError):  # They also expire.
            await on_pool(rows.delete)


def receive_reply(session: Session, response: Response) -> None:
    key = request_key(session.digest, response.id)
    waiting = PushedQuestion.live().filter(key=key, reply="")
    if not waiting.update(reply=seal(json.dumps(with_digits(response.result)))):
        raise InvalidRequest("No question with this id is waiting for an answer in this session.")
    bus.deliver(f"reply:{key}", {})
    bus.publish(f"reply:{key}", {})
