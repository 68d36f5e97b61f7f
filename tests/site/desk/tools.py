"""Tools for tests that need a routed endpoint. Other tests declare their own."""

from __future__ import annotations

import asyncio
import threading
import time
from datetime import date
from typing import Literal

from asgiref.sync import sync_to_async
from django.conf import settings
from django.urls import reverse
from mcp_types import ImageContent
from pydantic import BaseModel, Field, SecretStr

from mcp_tools import Context, Hint, Registry, ToolError, prompt, registry, resource, tool
from tests.site import stand_ins
from tests.site.desk.models import Note

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5E"
    "rkJggg=="
)

staff = Registry("staff", "2.0", instructions="For staff.")
_meeting = threading.Barrier(8)


def is_open(gate):
    """Tests hold a tool up, and let it go on, by way of a file."""
    (settings.FOLDER / f"{gate}.reached").touch()
    return (settings.FOLDER / f"{gate}.open").exists()


@tool(annotations=Hint.READ_ONLY | ~Hint.OPEN_WORLD)
async def add_numbers(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


@tool(annotations=Hint.READ_ONLY)
def describe_caller(ctx: Context) -> dict:
    """Say who is calling."""
    return {
        "user": ctx.user.get_username(),
        "revision": ctx.revision,
        "client": ctx.client.name,
        "through_middleware": hasattr(ctx.request, "session"),
        "admin": reverse("admin:index"),
    }


@tool(annotations=~Hint.DESTRUCTIVE)
def write_note(text: str, fail: bool = False, pause: float = 0) -> Written:
    """Read, then write two rows."""
    before = Note.objects.count()
    Note.objects.create(text=text)
    time.sleep(pause)
    Note.objects.create(text=text)
    if fail:
        raise ToolError("It failed after writing.")
    return Written(before=before)


class Written(BaseModel):  # After its first use, which postponed annotations allow.
    before: int


@tool(permission="desk.delete_note", annotations=Hint.DESTRUCTIVE, confirm=True)
def delete_notes(text: str) -> int:
    """Delete notes."""
    return Note.objects.filter(text=text).delete()[0]


class Name(BaseModel):
    text: str = Field(max_length=40)


@tool
def name_note(ctx: Context) -> str:
    """Write a draft, then ask what to call it."""
    note = Note.objects.create(text="draft")
    answer = ctx.ask("Which <b>name</b>?", Name)
    if not answer.accepted:
        raise ToolError(answer.action)
    note.text = answer.data.text
    note.save()
    return note.text


@tool
def hold_sync(ctx: Context, gate: str, heed: bool = True) -> str:
    """Wait at a gate, then write."""
    ctx.progress(1)
    while not (is_open(gate) or (heed and ctx.cancelled)):
        time.sleep(0.02)
    Note.objects.create(text=gate)
    return gate


@tool
async def hold_async(ctx: Context, gate: str) -> str:
    """Wait at a gate, then write."""
    ctx.progress(1)
    while not is_open(gate):
        await asyncio.sleep(0.02)
    await Note.objects.acreate(text=gate)
    return gate


@tool
def write_then_hold(ctx: Context, gate: str) -> str:
    """Write, then wait at a gate."""
    Note.objects.create(text=gate)
    while not (is_open(gate) or ctx.cancelled):
        time.sleep(0.02)
    return gate


tool(hold_sync, name="hurry_sync", timeout=0.3)
tool(hold_async, name="hurry_async", timeout=0.3)


@tool
def meet_sync() -> int:
    """Return once eight calls are running at the same time."""
    return _meeting.wait(30)


@tool
async def meet_async() -> int:
    """Return once eight calls are each on a thread of their own."""
    await Note.objects.acount()
    return await sync_to_async(_meeting.wait)(30)


@tool(annotations=Hint.READ_ONLY)
def report_tenant(ctx: Context, gate: str = "", ask: bool = False) -> str:
    """Say which tenant the middleware chose."""
    ctx.progress(1)
    if ask:
        ctx.ask("Go on?")
    while gate and not is_open(gate):
        time.sleep(0.02)
    return str(getattr(stand_ins.current, "tenant", None))


tool(report_tenant, name="stream_tenant", streaming=True, annotations=Hint.READ_ONLY)


@tool(annotations=Hint.READ_ONLY)
def flood_client(ctx: Context, count: int) -> int:
    """Emit far more than anyone could read."""
    for step in range(1, count + 1):
        ctx.log("error", "x" * 1000)
        ctx.progress(step)
    return count


@tool(annotations=Hint.READ_ONLY, title="<i>Picture</i>")
def draw_picture(ctx: Context, caption: str = "<script>alert(1)</script>") -> list:
    """Draw <img src=x onerror=alert(1)> something.

    Args:
        caption: Goes <u>under</u> it.
    """
    ctx.progress(1, 2, "<em>Sketching</em>")
    return [caption, ImageContent(data=PIXEL, mime_type="image/png")]


class Booking(BaseModel):
    region: str = Field("north", json_schema_extra={"x-mcp-header": "Region"})
    seats: int = Field(1, json_schema_extra={"x-mcp-header": "Seats"})
    size: Literal["small", "large"] = "small"
    window: bool = False
    day: date | None = None
    extras: list[str] = []
    pin: SecretStr | None = None


@tool(annotations=Hint.READ_ONLY)
def echo_booking(booking: Booking) -> Booking:
    """Repeat a booking."""
    return booking


@tool
def announce_note(text: str) -> None:
    """Tell subscribers about a note."""
    registry.resource_updated(f"notes://{text}")


@resource("notes://{text}", complete={"text": ["alpha", "beta"]})
def count_notes(text: str) -> int:
    """How many notes have this text."""
    return Note.objects.filter(text=text).count()


@resource("secrets://{name}", permission="desk.delete_note", complete={"name": ["plan"]})
def read_secret(name: str) -> str:
    """For the few."""
    return name


@prompt(permission="desk.delete_note")
def tidy_up(how: Literal["gently", "fully"] = "gently") -> str:
    """Ask for a clear-out."""
    return f"Tidy up {how}."


@staff.tool(annotations=Hint.READ_ONLY)
def count_members() -> int:
    """A tool of a further registry."""
    return 2


@tool(annotations=Hint.READ_ONLY)
async def count_holdings() -> dict:
    """The process's tasks, and its threads other than those of a bounded pool."""
    pooled = ("mcp-worker", "mcp-timers", "mcp-backlog", "asyncio_")
    threads = [thread for thread in threading.enumerate() if not thread.name.startswith(pooled)]
    for seconds in (0.2, *[0] * 10):  # The time, and the turns, for its own watchers to start.
        await asyncio.sleep(seconds)
    return {"tasks": len(asyncio.all_tasks()), "threads": len(threads)}
