"""A write whose reply is lost must not run again when the model repeats it.

Nothing is stored unless the client is seen to leave. From then on the call is marked as running,
and then its reply is kept. Each write looks for its credential's lost calls: it waits for an
identical one, or takes that one's reply, or else runs, and so cancels them all.
"""

import asyncio
import json
import logging
import os
import secrets
import time
from contextlib import suppress
from contextvars import Context
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from django.db import Error as DatabaseError
from django.db import connections, models, router
from django.db.models import Model
from django.utils import timezone
from django.utils.crypto import salted_hmac
from pydantic_core import from_json, to_json

from mcp_tools import tenants
from mcp_tools.calls import limits
from mcp_tools.calls.access import Gate
from mcp_tools.calls.audit import Record
from mcp_tools.calls.callers import claims_of, key_of
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.calls.state import CallState, Stop, Stopped
from mcp_tools.database import BACKLOG_GRACE, Locked, compiled, file_of, writing
from mcp_tools.database.rows import primary
from mcp_tools.models import LostReply, StoredCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.stored import Status
from mcp_tools.protocol import JSON, numbers
from mcp_tools.schemas.results import error_result, with_notice
from mcp_tools.server import tasks
from mcp_tools.server.exchange import Exchange, Later
from mcp_tools.server.runners import Runner, start_task
from mcp_tools.threads.pool import on_pool

NOTICE = (
    "This is the reply to an identical earlier call, which did not reach you. Nothing was run "
    "again. To do the same thing a second time, call the tool once more."
)
STILL_RUNNING = (
    "An identical earlier call is still running, so this one was not run. Repeat it later to get "
    "that call's reply."
)

logger = logging.getLogger("mcp_tools")

# This process's lost calls, for the moment that it takes to mark them. A retry can be quicker.
_unmarked: set["LostCall"] = set()


LIFETIME = 600  # Seconds for which a reply is kept.
DOUBT = 0.05  # Seconds for which a reply may be held up by middleware before its call is marked.
LEASE = 10  # Seconds that a mark lasts unless it is renewed, in case its worker has died.


class LostCall(NamedTuple):
    """A write whose client has left. Where the database is one file, its mark is a file beside it.

    The very call that is to be marked may hold the one write lock, so a row would have to wait.
    """

    id: str
    credential: str
    digest: str
    is_running: bool = True

    def mark(self) -> None:
        if path := self._path:
            path.parent.mkdir(exist_ok=True)
            path.touch()
        else:
            LostReply.add(LEASE, **self._asdict())

    def renew(self) -> bool:
        """Says whether the mark was still there."""
        if (path := self._path) is None:
            return bool(self._row.update(expires_at=timezone.now() + timedelta(seconds=LEASE)))
        with suppress(FileNotFoundError):
            os.utime(path)
            return True
        return False

    def keep(self, reply: str) -> None:
        """In place of the mark, unless that has been removed. Raises Locked."""
        if (path := self._path) is None:
            expires_at = timezone.now() + timedelta(seconds=LIFETIME)
            self._row.update(is_running=False, reply=reply, expires_at=expires_at)
            return
        with writing(LostReply, patience=0.2):
            if path.exists():
                LostReply.add(LIFETIME, **{**self._asdict(), "is_running": False}, reply=reply)
        self.unmark()

    def unmark(self) -> None:
        if path := self._path:
            path.unlink(missing_ok=True)
        else:
            self._row.delete()

    def reply(self) -> str | None:
        """None if it has been removed."""
        return self._row.values_list("reply", flat=True).first()

    def remove(self) -> bool:
        """Of all who try at once, one is told True."""
        if path := self._path:
            path.unlink(missing_ok=True)
        return bool(self._row.delete()[0])

    @property
    def _row(self) -> models.QuerySet[LostReply]:
        rows: models.QuerySet[LostReply] = primary(LostReply).filter(pk=self.id)
        return rows

    @property
    def _path(self) -> Path | None:
        return (folder := _folder()) and folder / f"{self.credential}.{self.digest}.{self.id}"


def lost_calls(credential: str) -> list[LostCall]:
    marks = _marks(credential)  # First, since a file goes only once its row is there.
    if not compiled.exists(LostReply, "credential", credential):  # Every write asks.
        return marks
    rows = LostReply.live().filter(credential=credential).values_list(*LostCall._fields)
    return [*marks, *map(LostCall._make, rows)]


def _marks(credential: str) -> list[LostCall]:
    folder, marks = _folder(), []
    for path in folder.glob("*.*.*") if folder and folder.is_dir() else ():
        with suppress(FileNotFoundError):
            owner, digest, id = path.name.split(".", 2)
            if (age := time.time() - path.stat().st_mtime) > LIFETIME:
                path.unlink()
            elif owner == credential and age < LEASE:
                marks.append(LostCall(id, owner, digest))
    return marks


def _folder() -> Path | None:
    database = file_of(connections[router.db_for_write(LostReply)])
    return Path(f"{database}-mcp") if database else None


class Delivery:
    """Follows one request's reply. It has nothing to do unless that request calls a write."""

    call: LostCall | None = None  # What it would be stored as.
    _run: ToolRun | None = None  # Until its round ends.
    _reply: JSON | None = None
    _keeper: asyncio.Task[None] | None = None
    _has_ended: asyncio.Event  # Wakes the keeper.
    _is_lost = _is_marked = _is_sent = False
    _has_twin = False  # Whether an identical call may have run, or be running.

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop
        self._uncommitted: set[str] = set()  # The databases in a transaction of the middleware's.

    def expect(self, exchange: Exchange, run: ToolRun) -> None:
        """On a thread, as soon as the tool is known."""
        if run.entry.read_only or not (credential := _credential(exchange)):
            return
        if self.call is None:
            self.call = LostCall(secrets.token_hex(16), credential, _digest(run))
            self._tenant, self._began = tenants.active(), time.monotonic()
            # With no tool known, there was nothing to mark, so its repeat may have overtaken it.
            self._has_twin = self._is_lost
        self._earlier: list[LostCall] = []  # Those that this cancels if it writes.
        self._uncommitted.clear()
        self._run = run
        if self._is_lost:
            self.lose()

    def stored(self, call: StoredCall) -> None:
        """Its repeat is told how the stored call stands by then."""
        self._reply = {"call_id": call.pk}

    async def end_round(self, runner: Runner) -> None:
        if (run := self._run) is None:
            return
        if run.kept is not None:
            self._reply = {"call_id": run.state.answers.id, "result": run.kept}
        self._run = None
        if self._keeper:
            self._has_ended.set()
        may_have_written = self._reply or (run.record.is_admitted and not run.databases)
        if self._earlier and may_have_written:
            try:
                await runner.run(lambda request: [each.remove() for each in self._earlier])
            except Exception:  # The write stands, and an error would invite a second.
                logger.exception("Could not cancel the replies that were kept before %r.", run.name)

    # If this call is the repeat.

    def replay(self, exchange: Exchange) -> JSON | None:
        """On a thread. The result that takes the place of a run, if any. Raises Later."""
        if (run := self._run) is None or (own := self.call) is None:
            return None
        for connection in connections.all(initialized_only=True):
            if connection.in_atomic_block:  # The site's middleware may yet roll everything back.
                self._uncommitted.add(connection.alias)
                connection.on_commit(partial(self._uncommitted.discard, connection.alias))
        try:
            lost = [*_unmarked.copy(), *lost_calls(own.credential)]
            lost = [each for each in lost if each.credential == own.credential and each != own]
            same = [each for each in lost if each.digest == own.digest]
            self._has_twin |= bool(same)
            if self._has_twin and self._is_lost:  # The reply is for a client that will read it.
                exchange.stop(Stop.CANCELLED)
                raise Stopped
            if same and not any(map(Gate(run.caller).refusal, run.entry.parts)):
                run.authorize()
                run.caller.require_scope(write=True)
                exchange.check_request(run.tool, run.arguments, read_only=False)
                if any(each.is_running for each in same):
                    return self._wait(run)
                limits.throttle_user(run.caller.identity)
                for each in same:
                    if result := self._take(each, exchange, run):
                        return result
        except Later:
            raise
        except BaseException as error:
            return run.fail(error)
        self._earlier = lost
        return None

    def _wait(self, run: ToolRun) -> JSON:
        waited, result = time.monotonic() - self._began, error_result(STILL_RUNNING)
        # The middleware's transaction ends only when the view returns, which a stream lets it do.
        # Until then, what this request has read would keep SQLite from committing the first call.
        can_wait = run.caller.can_stream or not (self._uncommitted and _folder())
        if can_wait and waited < (run.time_limit or LIFETIME) + LEASE:
            if self._uncommitted:
                run.state.open_stream()
            raise Later(min(0.05 + waited / 4, 1), result)
        _record_apart(run).finish(Outcome.DENIED, result, STILL_RUNNING)
        return result

    def _take(self, lost: LostCall, exchange: Exchange, run: ToolRun) -> JSON | None:
        """If another repeat is quicker, this waits and looks again, as that may be lost too."""
        if (kept := lost.reply()) is None:
            return self._wait(run)
        reply: JSON = from_json(kept or "{}")
        if not (reply and (result := _result_of(reply, exchange, run))):
            return None
        with writing(LostReply):
            if is_taken := lost.remove():
                exchange.settle()  # Or it is put back.
        if not is_taken:
            return self._wait(run)
        self._reply = reply  # In case this one is lost as well.
        # With the first call's requestState, it would pass for that call's ending.
        record = _record_apart(run) if exchange.answers.id == reply["call_id"] else run.record
        record.is_admitted = True
        record.note = f"A repeat of call {reply['call_id']}, whose reply was lost. Nothing was run."
        record.finish(Outcome.OK, result)
        return result

    # If this call's reply is lost.

    def lose(self) -> None:
        """From any thread: the client will not read the reply."""
        self._is_lost = True
        if self.call and self._loop:
            with suppress(RuntimeError):  # The loop has closed.
                # Not in the request's context, whose connections and watchers are not to be shared.
                self._loop.call_soon_threadsafe(self._start_keeping, self.call, context=Context())

    @property
    def awaits_commit(self) -> bool:
        """Whether it has a reply to a write that the site's middleware has yet to commit."""
        return bool(self._reply and self._uncommitted)

    def hold_up(self) -> None:
        """Until that middleware and its commit hooks end, nothing tells us if the client leaves.

        So if they are slow, the call is marked as running, and a repeat waits to see.
        """
        if self.call and self._loop:
            self._loop.call_later(DOUBT, self._start_keeping, self.call, context=Context())

    def sent(self) -> None:
        self._is_sent = True
        if self._keeper:
            self._has_ended.set()

    async def before_exit(self) -> None:
        await asyncio.sleep(0)  # For a loss that has only just been reported.
        if self._keeper and not self._run:
            await asyncio.wait([self._keeper], timeout=BACKLOG_GRACE)

    def _start_keeping(self, call: LostCall) -> None:
        if self._keeper:
            self._has_ended.set()
        elif (self._run or self._reply) and (self._is_lost or not self._is_sent):
            _unmarked.add(call)
            self._has_ended = asyncio.Event()
            self._keeper = start_task(self._keep(call))

    async def _keep(self, call: LostCall) -> None:
        failures = 0
        while failures < LIFETIME / LEASE:
            self._has_ended.clear()
            try:
                if await on_pool(partial(self._save, call)):
                    return
            except Locked:
                await asyncio.sleep(0.1)  # With its thread given back.
                continue
            except (DatabaseError, OSError):
                if (failures := failures + 1) == 1:
                    logger.exception("Could not keep the reply of a call whose client has left.")
            finally:
                _unmarked.discard(call)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_ended.wait(), LEASE / 5)

    def _save(self, call: LostCall) -> bool:
        """On a thread. Says whether there is no more to do."""
        with tenants.activated(self._tenant):
            if not self._is_marked:
                call.mark()
                self._is_marked = True
            elif not call.renew():  # A later write has cancelled it.
                return True
            is_in_doubt = not (self._is_lost or self._is_sent)
            if self._run or (is_in_doubt and time.monotonic() - self._began < LIFETIME):
                return False
            if self._is_lost and self._reply and not self._uncommitted:
                call.keep(to_json(self._reply).decode())
            else:
                call.unmark()
        return True


def _result_of(reply: JSON, exchange: Exchange, run: ToolRun) -> JSON | None:
    if "result" in reply:
        return with_notice(reply["result"], NOTICE, run.tool.handler.contract.output_schema)
    call = tasks.find_own(run.caller, reply["call_id"])
    if call is None or call.status in (Status.FAILED, Status.CANCELLED):
        return None
    if call.status == Status.FINISHED and json.loads(call.result).get("isError"):
        return None
    result = tasks.reply_to_call(exchange, call, wait=0)
    if "content" in result:
        return with_notice(result, NOTICE)
    return {**result, "statusMessage": f"{result.get('statusMessage', '')} {NOTICE}".strip()}


def _record_apart(run: ToolRun) -> Record:
    state = CallState()
    state.caller = run.caller
    return Record(state, run.name, run.entry, run.arguments)


def _credential(exchange: Exchange) -> str:
    """A digest, or "" for a caller who cannot be told from others or has no connection to lose."""
    caller, way_in = exchange.caller, exchange.transport.network.get("network.transport")
    user, auth = caller.request.user, caller.auth
    key, claims = key_of(auth), claims_of(auth)
    if not way_in or not (key or user.is_authenticated):
        return ""
    if not key and isinstance(auth, Model):
        key = f"{auth._meta.label}-{auth.pk}"
    elif not key and claims is not None:  # A JWT's client outlasts each refresh.
        key = f"jwt-{claims.get('client_id') or claims.get('azp')}"
    return _hash([tenants.current(), way_in, str(user.pk), key])


def _digest(run: ToolRun) -> str:
    return _hash([run.entry.label, numbers.with_digits(run.arguments)])


def _hash(data: list[object]) -> str:
    """With a key, or a short secret among the arguments could be found by trying."""
    text = json.dumps(data, sort_keys=True)
    return salted_hmac("mcp_tools.repeats", text, algorithm="sha256").hexdigest()
