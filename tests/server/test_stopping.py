"""The race between finishing and being stopped, with each side made to win in turn.

The call's time runs out at the chosen step, where the tool waits until the timeout has struck.
"""

import inspect
import threading

import pytest
from django.db import transaction
from django.db.models.signals import pre_save
from pydantic import BaseModel, field_serializer

from mcp_tools.models import ToolCall
from mcp_tools.signals import tool_finished
from tests.site.desk.models import Note
from tests.support.http import SESSION, Routed, text_of
from tests.support.sites import eventually

pytestmark = pytest.mark.django_db(transaction=True)

TIMEOUT = 1.5


@pytest.mark.parametrize("way", ["view", "router"])
@pytest.mark.parametrize(
    "step, commits", [("handler", False), ("encoding", False), ("row", True), ("hook", True)]
)
def test_a_call_is_committed_or_timed_out_and_never_both(
    http, declare, caplog, advance_timers, way, step, commits
):
    has_ended = threading.Event()

    def reach(name):
        if name == step:
            advance_timers(TIMEOUT)
            eventually(lambda: "is past its" in caplog.text)

    def before_row(instance, **kwargs):
        if instance.outcome == "ok":
            reach("row")

    class Receipt(BaseModel):
        text: str

        @field_serializer("text")
        def encode(self, text):
            reach("encoding")
            return text

    @declare(timeout=TIMEOUT)
    def race():
        Note.objects.create()
        transaction.on_commit(lambda: reach("hook"))
        reach("handler")
        return Receipt(text="saved")

    def finished(**kwargs):
        has_ended.set()

    pre_save.connect(before_row, ToolCall)
    tool_finished.connect(finished)
    try:
        said = text_of((http if way == "view" else Routed(token=http.token)).call("race"))
        assert has_ended.wait(45)
    finally:
        pre_save.disconnect(before_row, ToolCall)
        tool_finished.disconnect(finished)
    timed_out = "The call timed out after 1.5 seconds. It changed nothing."
    assert said == ('{"text":"saved"}' if commits else timed_out)
    assert Note.objects.exists() == commits
    assert ToolCall.objects.get().outcome == ("ok" if commits else "cancelled")


def test_a_coroutine_that_is_cancelled_before_it_starts_is_closed(http, declare):
    client, made = http.on(SESSION), []

    async def write():
        await Note.objects.acreate()

    @declare
    def start_writing():
        made.append(write())
        client.cancel("job")
        return made[0]

    assert "cancelled" in client.start("start_writing", id="job").refusal[2]
    assert inspect.getcoroutinestate(made[0]) == inspect.CORO_CLOSED  # Or it would warn.
    assert not Note.objects.exists()


def test_a_recheck_that_falls_due_as_an_async_tool_ends_does_not_fail_it(
    http, declare, monkeypatch
):
    looks = []

    class Due:
        """Only from the second look at the clock."""

        def __lt__(self, elapsed):
            looks.append(elapsed)
            return len(looks) > 1

    @declare
    async def end_just_in_time() -> str:
        monkeypatch.setattr("mcp_tools.calls.pipeline.RECHECK_AFTER", Due())
        return "done"

    assert Routed(token=http.token).text("end_just_in_time") == "done" and looks
