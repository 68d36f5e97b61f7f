"""Failures are results, and leave no writes."""

import asyncio
import re
import time
from contextlib import suppress

import pytest
from django.core import exceptions
from django.core.management import CommandError
from django.db import IntegrityError, transaction
from django.http import Http404
from mcp_types import CallToolResult
from rest_framework import exceptions as drf

from mcp_tools import Context, ToolError
from mcp_tools.models import ToolCall
from tests.site.desk.models import Note, Tag, Ticket
from tests.support.http import text_of


@pytest.mark.parametrize(
    "error, message, outcome",
    [
        (ToolError("The shelf is full."), "The shelf is full.", "error"),
        (exceptions.ValidationError({"title": ["A.", "B."]}), "title: A.\ntitle: B.", "invalid"),
        (exceptions.ValidationError("Over %(n)s.", params={"n": 3}), "Over 3.", "invalid"),
        (drf.ValidationError({"lines": [{}, {"sku": ["Gone."]}]}), "lines.1.sku: Gone.", "invalid"),
        (exceptions.PermissionDenied(), "You do not have permission to do that.", "denied"),
        (drf.PermissionDenied("Not yours."), "Not yours.", "denied"),
        (drf.APIException("Upstream is down."), "Upstream is down.", "error"),
        (CommandError("No such index."), "No such index.", "error"),
        (Http404(), "Not found.", "error"),
        (Note.DoesNotExist(), "Note not found.", "error"),
        (ExceptionGroup("tasks", [ToolError("One failed.")]), "One failed.", "error"),
    ],
)
def test_a_deliberate_error_reaches_the_model_and_rolls_back(
    registry, mcp, error, message, outcome
):
    @registry.tool
    def fail():
        Note.objects.create()
        raise error

    result = mcp.call_tool("fail")
    assert (result.is_error, text_of(result)) == (True, message)
    assert (Note.objects.count(), ToolCall.objects.get().outcome) == (0, outcome)


@pytest.mark.parametrize("error", [RuntimeError("hunter2"), SystemExit("hunter2")])
@pytest.mark.parametrize("exposed", [False, True])
def test_a_crash_gives_a_reference_that_the_log_shares(
    registry, mcp, caplog, settings, error, exposed
):
    @registry.tool
    async def crash():
        raise error

    settings.DEBUG = exposed
    text = text_of(mcp.call_tool("crash"))
    reference = re.search(r"reference (\w+)", text)[1]
    assert ("hunter2" in text) == exposed
    assert reference in caplog.text and "hunter2" in caplog.text
    assert ToolCall.objects.get().reference == reference


def test_an_error_result_or_one_that_cannot_be_encoded_rolls_back(registry, mcp):
    @registry.tool
    def write(ready: bool):
        note = Note.objects.create()
        return CallToolResult(content=[], is_error=True) if ready else note

    assert (
        mcp.call_tool("write", ready=True).is_error and mcp.call_tool("write", ready=False).is_error
    )
    assert not Note.objects.exists()


def test_a_tool_can_do_without_a_transaction(registry, mcp):
    @registry.tool(atomic=False)
    def write():
        Note.objects.create()
        raise ToolError("Too late.")

    assert mcp.call_tool("write").is_error and Note.objects.exists()


def test_a_swallowed_database_error_is_not_reported_as_success(registry, mcp):
    @registry.tool
    def write():
        Tag.objects.create(name="twice")
        with suppress(IntegrityError):
            Tag.objects.create(name="twice")
        return "saved"

    assert mcp.call_tool("write").is_error and not Tag.objects.exists()


@pytest.mark.django_db(transaction=True)
def test_the_result_says_whether_the_commit_happened(registry, mcp, clerk):
    @registry.tool
    def dangling():
        Ticket.objects.create(owner=clerk, project_id=404)

    @registry.tool
    def hooked():
        Note.objects.create()
        transaction.on_commit(lambda: 1 / 0)

    assert mcp.call_tool("dangling").is_error and not Ticket.objects.exists()
    assert not mcp.call_tool("hooked").is_error and Note.objects.exists()
    assert list(ToolCall.objects.order_by("pk").values_list("outcome", flat=True)) == [
        "error",
        "ok",
    ]


def test_a_sync_tool_that_outlasts_its_timeout_rolls_back(registry, mcp, configure, advance_timers):
    configure(TIMEOUT=0.5)

    @registry.tool
    def dawdle(ctx: Context):
        Note.objects.create()
        advance_timers(0.5)
        while not ctx.cancelled:
            time.sleep(0.01)

    assert (
        text_of(mcp.call_tool("dawdle"))
        == "The call timed out after 0.5 seconds. It changed nothing."
    )
    assert (Note.objects.count(), ToolCall.objects.get().outcome) == (0, "cancelled")


@pytest.mark.parametrize("atomic, effect", [(True, "changed nothing"), (False, "may have made")])
def test_an_async_tool_is_cancelled_at_its_timeout(registry, mcp, advance_timers, atomic, effect):
    @registry.tool(timeout=0.2, atomic=atomic)
    async def dawdle():
        advance_timers(0.2)
        await asyncio.Event().wait()

    assert effect in text_of(mcp.call_tool("dawdle"))
    assert ToolCall.objects.get().outcome == "cancelled"


def test_a_cancellation_from_inside_a_tool_is_its_own_crash(registry, mcp):
    @registry.tool
    async def careless():
        raise asyncio.CancelledError

    assert "reference" in text_of(mcp.call_tool("careless"))
    assert ToolCall.objects.get().outcome == "error"
