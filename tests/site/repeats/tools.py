"""Writes that a test can hold up until their client has left. Each gives its note's key."""

import asyncio
import threading
import time
from typing import Annotated

from django.core.signals import request_finished, request_started
from django.db import transaction
from django.dispatch import receiver
from pydantic import AfterValidator

from mcp_tools import Context, ToolError, tool
from tests.site.desk.models import Note
from tests.site.desk.tools import is_open

failed = set()
_thread = threading.local()


def wait_at(gate):
    while not is_open(gate):
        time.sleep(0.02)


@receiver(request_started)
def _before_a_round(scope=None, **kwargs):
    """Headers such as Before-Round-1 and After-Round-1 name gates for the request to wait at."""
    if scope:
        scope["round"] = number = scope.get("round", 0) + 1
        headers = {name.decode(): text.decode() for name, text in scope["headers"]}
        _thread.gate = headers.get(f"after-round-{number}")
        if gate := headers.get(f"before-round-{number}"):
            wait_at(gate)


@receiver(request_finished)
def _after_a_round(**kwargs):
    if gate := vars(_thread).pop("gate", None):
        wait_at(gate)


def add(ctx: Context, gate: str, stream: bool = False, fail_once: bool = False) -> str:
    """Write, and wait with the transaction open."""
    note = Note.objects.create(text=gate)
    if stream:
        ctx.progress(1)
    wait_at(gate)
    if fail_once and gate not in failed:
        failed.add(gate)
        raise ToolError("It failed after writing.")
    return f"note {note.pk}"


tool(add)
tool(add, name="add_loosely", atomic=False)
tool(add, name="add_rarely", throttle="2/day")
tool(add, name="add_if_allowed", permission="desk.add_note")
tool(add, name="add_later", background=True)


def add_and_linger(ctx: Context, gate: str, stream: bool = False) -> str:
    """Commit, and then wait."""
    if stream:
        ctx.progress(1)
    transaction.on_commit(lambda: wait_at(gate))
    return f"note {Note.objects.create(text=gate).pk}"


tool(add_and_linger)
tool(add_and_linger, name="add_if_confirmed", confirm=True)


@tool
async def add_async(gate: str, stream: bool = False) -> str:
    """Write, and wait on the event loop."""
    note = await Note.objects.acreate(text=gate)
    while not is_open(gate):
        await asyncio.sleep(0.02)
    return f"note {note.pk}"


def slowly(gate: str) -> str:
    wait_at(gate)
    return gate


@tool(approval=True)
def add_if_approved(gate: Annotated[str, AfterValidator(slowly)]) -> None:
    """Wait before the call is stored."""
    Note.objects.create(text=gate)
