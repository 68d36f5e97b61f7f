"""Tools that misbehave, for the sites that install this app."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

from asgiref.sync import sync_to_async
from channels.db import database_sync_to_async
from django.conf import settings
from django.core.files.base import ContentFile
from django.core.signals import request_finished, request_started
from django.db import DatabaseError, connections, transaction
from django.db.backends.signals import connection_created
from django.dispatch import receiver
from django.http import HttpRequest

from mcp_tools import Context, Hint, ToolError, registry, tool
from mcp_tools.threads.timers import Timer
from tests.site.desk.models import Member, Note, Tag, Ticket
from tests.site.desk.tools import is_open
from tests.site.faults.middleware import left

print(
    "Loading the faulty tools.", file=sys.stdout if "serve" in sys.argv else sys.stderr, flush=True
)

_local = threading.local()
_left_running = set()
_connections_made = []


def wait_at(gate):
    while not is_open(gate):
        time.sleep(0.02)


@receiver(request_started)
def _hold_timers(scope=None, **kwargs):
    """One thread fires every timer, so no time limit strikes while this keeps it busy."""

    def wait_for_the_tool():
        while not (settings.FOLDER / f"{gate.decode()}.reached").exists():
            time.sleep(0.02)

    if scope and (gate := dict(scope["headers"]).get(b"timers-wait-for")):
        Timer(0, wait_for_the_tool)


@tool
def swallow_error(text: str, using: str, raw: bool) -> str:
    """Write, then hide a failed query."""
    Note.objects.using(using).create(text=text)
    transaction.on_commit(lambda: Note.objects.create(text=f"{text} hook"), using)
    Tag.objects.using(using).create(name=text)
    with suppress(DatabaseError):
        if raw:
            rollback = "OR ROLLBACK" if connections[using].vendor == "sqlite" else ""
            insert = f"INSERT {rollback} INTO desk_tag (name) VALUES (%s)"
            connections[using].cursor().execute(insert, [text])
        else:
            Tag.objects.using(using).create(name=text)
    return "saved"


@tool
def write_twice(text: str, dangling: str = "", fail: bool = False) -> str:
    """Write to both databases, and perhaps leave one with a foreign key that cannot commit."""
    for using in ("default", "other"):
        Note.objects.using(using).create(text=text)
        transaction.on_commit(lambda: _note_what_is_committed(text), using)
    if dangling:
        owner = Member.objects.using(dangling).first()
        Ticket.objects.using(dangling).create(owner=owner, project_id=404)
    if fail:
        raise ToolError("It failed after writing.")
    return "saved"


def _note_what_is_committed(text):
    is_early = any(each.in_atomic_block for each in connections.all())
    Note.objects.create(text=f"{text} {'early' if is_early else 'hook'}")


@tool(timeout=0.5)
def write_elsewhere_and_stall(ctx: Context, gate: str) -> None:
    """Write to the other database, and outlast the timeout."""
    Note.objects.using("other").create(text=gate)
    while not (is_open(gate) or ctx.cancelled):
        time.sleep(0.02)


@tool
def write_and_announce(text: str, fail: bool = False) -> str:
    """Write wherever the router says, and tell subscribers."""
    Note.objects.create(text=text)
    registry.resource_updated(f"notes://{text}")
    if fail:
        raise ToolError("It failed after writing.")
    return "saved"


@tool(timeout=0.3)
def never_return(gate: str) -> None:
    """Heed nothing."""
    wait_at(gate)


@tool(timeout=0.3)
async def never_return_async(gate: str) -> None:
    """Heed nothing, not even a cancellation."""
    opening = asyncio.create_task(_wait_on_loop(gate))  # So that its own stack stays as it is.
    while not opening.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([opening])


async def _wait_on_loop(gate):
    while not is_open(gate):
        await asyncio.sleep(0.02)


@tool(timeout=0.3)
async def block_the_loop(gate: str) -> None:
    """Wait as only a sync tool may."""
    wait_at(gate)


@tool
async def block_a_thread(ctx: Context, gate: str) -> None:
    """Wait at a gate, on a thread."""
    ctx.progress(1)
    await sync_to_async(wait_at)(gate)


@tool(name="roll_back_past_a_timeout", timeout=0.5)
@tool(name="write_past_a_timeout", timeout=0.5, atomic=False)
@tool(atomic=False)
async def write_around_a_gate(ctx: Context, gate: str) -> None:
    """Write before and after a gate, on a thread."""
    ctx.progress(1)

    def write():
        Note.objects.create(text=gate)
        wait_at(gate)
        Note.objects.create(text=gate)

    await sync_to_async(write)()


@tool
async def act_then_write(ctx: Context, gate: str) -> str:
    """Do something that cannot be undone, and only then need a thread."""
    is_open(gate)
    await Note.objects.acreate(text=gate)
    return gate


@tool(name="read_and_write_async", annotations=Hint.READ_ONLY)
@tool
async def write_async(text: str, how: str = "", fail: bool = False) -> str:
    """Write twice, the first time in one of several ways."""

    def in_own_block():
        with transaction.atomic():
            Note.objects.create(text=text)
            transaction.on_commit(lambda: _note_what_is_committed(text))
        with suppress(ToolError), transaction.atomic():
            Note.objects.create(text=text)
            raise ToolError

    def create():
        Note.objects.create(text=text)

    ways = {
        "": sync_to_async(create),
        "own block": sync_to_async(in_own_block),
        "channels": database_sync_to_async(create),
        "another thread": sync_to_async(create, thread_sensitive=False),
    }
    await ways[how]()
    await asyncio.sleep(0)
    await Note.objects.acreate(text=text)
    if fail:
        raise ToolError("It failed after writing.")
    return "saved"


@tool
async def leave_a_task(gate: str) -> None:
    """Return, and write later."""

    async def later():
        await _wait_on_loop(gate)
        await Note.objects.acreate(text=gate)

    _left_running.add(asyncio.create_task(later()))


@tool
def write_with_slow_hook(gate: str) -> None:
    """Commit, and then wait at a gate."""
    Note.objects.create(text=gate)
    transaction.on_commit(lambda: wait_at(gate))


@tool(confirm=True)
def confirm_then_hold(gate: str) -> None:
    """Wait at a gate, inside the transaction that uses up the answer."""
    wait_at(gate)


@tool
def close_account_slowly(ctx: Context) -> None:
    """Take long enough to be checked again, by when the caller is gone."""
    Member.objects.filter(pk=ctx.user.pk).delete()
    time.sleep(1.2)


@tool(permission="desk.add_note")
def hold_for_long(gate: str) -> None:
    """Take long enough to be checked again, then write."""
    time.sleep(1.1)
    wait_at(gate)
    Note.objects.create(text=gate)


@tool(annotations=Hint.READ_ONLY)
def find_event_loop() -> list[str]:
    """The threads that asgiref would have started for one."""
    return [each.name for each in threading.enumerate() if "ThreadPoolExecutor" in each.name]


@tool
def leave_context() -> None:
    """Set a context variable for middleware to read."""
    left.set("something")


@tool
def make_noise() -> str:
    """Write to standard output in every way, and read standard input."""
    print("By print.")
    os.write(1, b"By descriptor.\n")
    subprocess.run([sys.executable, "-c", "print('By a child.')"], check=True)
    return f"Read {sys.stdin.read()!r}."


@receiver(connection_created)
def _note_connection(**kwargs):
    _connections_made.append(1)


@tool(annotations=Hint.READ_ONLY)
def count_connections() -> int:
    """How many database connections this process has opened."""
    return len(_connections_made)


@receiver(request_started)
def _begin(**kwargs):
    _local.has_started = True


@receiver(request_finished)
def _clear(**kwargs):
    vars(_local).clear()


def _leave_a_trace():
    found = sorted(vars(_local))
    _local.trace = True
    return found


@tool(annotations=Hint.READ_ONLY)
def list_thread_locals() -> list[str]:
    """What this thread held when the call began."""
    return _leave_a_trace()


@tool(annotations=Hint.READ_ONLY)
async def list_thread_locals_async() -> list[str]:
    """What its thread held when the call began."""
    return await sync_to_async(_leave_a_trace)()


@tool
def count_requests() -> int:
    """Count the requests that are still in memory, this one included."""
    gc.collect()
    return sum(issubclass(type(each), HttpRequest) for each in gc.get_objects())


@tool(annotations=Hint.READ_ONLY)
def export_much():
    """Give a file that is too large to embed."""
    return ContentFile(b"a,b\n" * 50_000, name="Q1: a/../b?.csv")
