"""Replies and cancellations, which may reach a different worker than the call they concern.

Each is a row, and the bus only says when to look. So a lost message delays one and no more.
"""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from django.db import Error as DatabaseError
from django.db.models import QuerySet

from mcp_tools import bus
from mcp_tools.conf import get_settings
from mcp_tools.models import Cancellation, PushedQuestion, Session
from mcp_tools.models.base import digest, primary
from mcp_tools.models.transactions import writing
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidRequest
from mcp_tools.protocol.messages import RequestId, Response, encode_request
from mcp_tools.server.hosts import on_pool
from mcp_tools.server.notifications import session_topic
from mcp_tools.server.outbox import Outbox

RECHECK_INTERVAL = 5
WATCH_DELAY = 0.1  # Most calls are over by then, and never touch the bus.
CANCELLATION_LIFETIME = 300


def _key(session_digest: str, request_id: RequestId | None) -> str:
    return digest(f"{session_digest} {request_id!r}")


async def push_questions(
    session: Session, outbox: Outbox, requests: dict[str, JSON]
) -> dict[str, JSON | None]:
    """Send requests down the stream and wait for every reply. Raises TimeoutError."""
    timeout = get_settings().ASK_TIMEOUT
    ids = {name: f"ask-{secrets.token_hex(12)}" for name in requests}
    keys = {name: _key(session.digest, id) for name, id in ids.items()}
    rows = primary(PushedQuestion).filter(key__in=keys.values())
    replies: dict[str, str] = {}
    woken, ended = asyncio.Event(), asyncio.Event()

    def session_changed(message: JSON) -> None:
        if "ended" in message:
            ended.set()
            woken.set()

    try:
        with ExitStack() as stack:
            stack.enter_context(bus.Listener(session_topic(session), session_changed))
            for key in keys.values():
                stack.enter_context(bus.Listener(f"reply:{key}", lambda _: woken.set()))
                await on_pool(partial(PushedQuestion.add, timeout, key=key))
            await bus.connect()
            for name, request in requests.items():
                outbox.put(encode_request(request["method"], request["params"], ids[name]))
            async with asyncio.timeout(timeout):
                while len(replies) < len(keys):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(woken.wait(), RECHECK_INTERVAL)
                    woken.clear()
                    if ended.is_set():
                        raise InvalidRequest("The session has ended.")
                    with suppress(DatabaseError):
                        answered = rows.exclude(reply="").values_list("key", "reply")
                        replies = await on_pool(partial(dict, answered.iterator()))
        return {name: json.loads(replies[key]) for name, key in keys.items()}
    finally:
        for name in (name for name, key in keys.items() if key not in replies):
            outbox.put(encode_request("notifications/cancelled", {"requestId": ids[name]}))
        with suppress(DatabaseError):  # They also expire.
            await on_pool(partial(_delete, rows))


def _delete(rows: QuerySet[PushedQuestion]) -> None:
    with writing(PushedQuestion):
        rows.delete()


def receive_reply(session: Session, response: Response) -> None:
    key = _key(session.digest, response.id)
    with writing(PushedQuestion):
        waiting = PushedQuestion.live().filter(key=key, reply="")
        found = waiting.update(reply=json.dumps(response.result))
    if not found:
        raise InvalidRequest("No question with this id is waiting for an answer in this session.")
    bus.deliver(f"reply:{key}", {})
    bus.publish(f"reply:{key}", {})


def cancel(session: Session, request_id: RequestId) -> None:
    key, message = _key(session.digest, request_id), {"sent_at": time.time()}
    # The row comes last: on SQLite, the call to be cancelled may be holding the write lock.
    bus.deliver(f"cancel:{key}", message)
    bus.publish(f"cancel:{key}", message)
    Cancellation.add(CANCELLATION_LIFETIME, key=key, **message)


@contextmanager
def watch_for_cancellation(
    session_id: str, request_id: RequestId, stop: Callable[[], object]
) -> Iterator[None]:
    key, started = _key(digest(session_id), request_id), time.time()
    tasks: list[asyncio.Task[None]] = []

    def on_message(message: JSON) -> None:
        if message["sent_at"] >= started:  # Or it was for an earlier request with the same id.
            stop()

    async def poll() -> None:
        await bus.connect()
        rows = primary(Cancellation).filter(key=key, sent_at__gte=started)
        while True:
            with suppress(DatabaseError):
                if await on_pool(rows.exists):
                    stop()
            await asyncio.sleep(RECHECK_INTERVAL)

    loop = asyncio.get_running_loop()
    timer = loop.call_later(WATCH_DELAY, lambda: tasks.append(loop.create_task(poll())))
    try:
        with bus.Listener(f"cancel:{key}", on_message):
            yield
    finally:
        timer.cancel()
        for task in tasks:
            task.cancel()
