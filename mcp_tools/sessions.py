"""The sessions of the 2025 revisions: their store, subscriptions, questions and cancellations.

A reply or a cancellation may reach a different worker than the call that it concerns. So each is
stored in the database, and a lost bus message only delays it.
"""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

from django.db import Error as DatabaseError
from django.db import router
from django.db.models import Model
from django.dispatch import receiver
from django.http import HttpRequest
from django.utils import timezone

from mcp_tools import bus, tenants
from mcp_tools.calls import limits, shared
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller, key_of
from mcp_tools.conf import get_settings
from mcp_tools.database.rows import BATCH_SIZE, digest, primary, touch
from mcp_tools.declarations.registry import Registry
from mcp_tools.models import Cancellation, PushedQuestion, Session, Subscription
from mcp_tools.models.tokens import withdrawn
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidParams, InvalidRequest
from mcp_tools.protocol.messages import RequestId, Response, encode_request
from mcp_tools.protocol.numbers import with_digits
from mcp_tools.secrets.sealing import seal, unseal
from mcp_tools.text import bounded, storable
from mcp_tools.threads import pool
from mcp_tools.threads.pool import on_pool
from mcp_tools.threads.timers import Timer

# Long, and renewed by use: some clients never recover from the 404 of an expired session.
LIFETIME = timedelta(days=30)

# Every anonymous caller's sessions count together, as nothing tells those callers apart.
ANONYMOUS_SHARES = 10


def create(caller: Caller) -> str:
    """Open a session and return its id."""
    limits.throttle_upkeep(caller.identity, "new sessions")
    session_id = secrets.token_urlsafe(32)
    caller.session = Session.add(
        LIFETIME.total_seconds(),
        digest=digest(session_id),
        user_id=_owner(caller.request.user),
        credential=key_of(caller.auth),
        registry=caller.registry.key,
        revision=caller.revision.name,
        client_name=storable(caller.client.name, 200),
        client_version=storable(caller.client.version, 50),
        capabilities=bounded(caller.client.capabilities),
    )
    _end_surplus(caller.session.user_id)
    return session_id


def find(session_id: str, registry: Registry, request: HttpRequest) -> Session:
    """To anyone but its owner, a session does not exist."""
    session, now = shared.find(Session, digest(session_id), request), timezone.now()
    owner = (registry.key, _owner(request.user))
    if session is None or session.expires_at <= now or (session.registry, session.user_id) != owner:
        raise InvalidRequest("The session has ended. Send initialize again.", status=404)
    touch(session, "last_seen_at", expires_at=now + LIFETIME)
    return session


def set_log_level(session: Session, level: str) -> None:
    Session.live().filter(pk=session.pk).update(log_level=level)


def end(session_id: str) -> None:
    primary(Session).filter(digest=digest(session_id)).delete()


def topic_of(session: Session) -> str:
    """Where the bus carries news of a session."""
    return f"session:{session.digest}"


def credential_topic(key: str) -> str:
    """Where the bus says that a token or a client was withdrawn."""
    return f"credential:{key}"


def request_key(session_digest: str, request_id: object) -> str:
    """What a row about one request of one session is stored under."""
    return digest(f"{session_digest} {request_id!r}")


@receiver(withdrawn)
def _end_withdrawn(sender: type[Model], *, key: str, user_id: Any, **kwargs: Any) -> None:
    sessions = primary(Session).filter(credential=key)
    (sessions if user_id is None else sessions.filter(user=user_id)).delete()
    # For the streams that belong to no session.
    message = {"user": None if user_id is None else str(user_id)}
    bus.publish_on_commit(credential_topic(key), message, router.db_for_write(sender))


def _end_surplus(user_id: Any) -> None:
    """Clients seldom end their sessions, so the one unused for longest makes way."""
    if (limit := get_settings().MAX_SESSIONS_PER_USER) is not None:
        limit *= ANONYMOUS_SHARES if user_id is None else 1
        own = primary(Session).filter(user=user_id).order_by("-last_seen_at", "-pk")
        if surplus := list(own.values_list("pk", flat=True)[limit : limit + BATCH_SIZE]):
            own.filter(pk__in=surplus).delete()


def _owner(user: Any) -> Any:
    if user.is_authenticated and not isinstance(user, Model):
        # Such as the stateless user of a JWT library. It cannot own a row, nor pass for anonymous.
        raise InvalidRequest("A session needs a user that is stored in the database.")
    return user.pk


MAX_SUBSCRIPTIONS = 1_000
MAX_URI_LENGTH = 2_048


def subscribe(caller: Caller, session: Session, uri: str) -> None:
    if len(uri) > MAX_URI_LENGTH or not uri.isprintable():
        raise InvalidParams(f"A URI is at most {MAX_URI_LENGTH} printable characters.")
    Gate(caller).resource(uri)
    limits.throttle_upkeep(caller.identity, "subscriptions")
    uris = _subscribed(session)
    if uri not in uris:
        if len(uris) >= MAX_SUBSCRIPTIONS:
            raise InvalidParams(f"A session has at most {MAX_SUBSCRIPTIONS} subscriptions.")
        Subscription.objects.create(session=session, uri=uri)
    bus.publish(topic_of(session), {"subscribe": uri})


def unsubscribe(session: Session, uri: str) -> None:
    if uri in _subscribed(session):
        primary(Subscription).filter(session=session, uri=uri).delete()
        bus.publish(topic_of(session), {"unsubscribe": uri})


def readable(caller: Caller, uris: list[str]) -> list[str]:
    """A session's subscriptions are rows. Those of a listen request come with it."""
    wanted = _subscribed(caller.session) if caller.session else uris
    return sorted(filter(Gate(caller).can_read, set(wanted)))


def _subscribed(session: Session) -> list[str]:
    return list(primary(Subscription).filter(session=session).values_list("uri", flat=True))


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


WATCH_DELAY = 0.1  # Most calls are over by then, and never touch the bus.
CANCELLATION_LIFETIME = 300


def cancel_request(session: Session, request_id: RequestId) -> None:
    key, message = request_key(session.digest, request_id), {"sent_at": time.time()}
    # The row comes last, as the call to be cancelled may be holding a lock that it needs.
    bus.deliver(f"cancel:{key}", message)
    bus.publish(f"cancel:{key}", message)
    Cancellation.add(CANCELLATION_LIFETIME, key=key, **message)


class Watch:
    """Inside this, `stop` is called, from any thread, if the request is cancelled."""

    def __init__(self, session_id: str, request_id: RequestId, stop: Callable[[], object]) -> None:
        self._key, self._started = request_key(digest(session_id), request_id), time.time()
        self._stop, self._is_over = stop, False
        self._listener = bus.Listener(f"cancel:{self._key}", self._on_message)

    def __enter__(self) -> None:
        self._listener.__enter__()
        self._timer = Timer(WATCH_DELAY, self._connect)

    def __exit__(self, *error: object) -> None:
        self._is_over = True
        self._timer.cancel()
        self._listener.__exit__()

    def _on_message(self, message: JSON) -> None:
        if message["sent_at"] >= self._started:  # Or it was for an earlier request with that id.
            self._stop()

    def _connect(self) -> None:
        # The first look at the rows comes after that, so that nothing falls in between.
        bus.start().add_done_callback(tenants.bound(lambda started: self._look_soon()))

    def _look_soon(self) -> None:
        if not self._is_over:
            pool.shared().submit(self._look)

    def _look(self) -> None:
        with suppress(DatabaseError):
            if primary(Cancellation).filter(key=self._key, sent_at__gte=self._started).exists():
                self._stop()
        if not self._is_over:
            self._timer = Timer(RECHECK_INTERVAL, self._look_soon)
