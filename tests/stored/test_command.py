import io
import json

import pytest
from django.core.management import CommandError, call_command

from mcp_tools.models import StoredCall
from mcp_tools.testing import MCPClient
from tests.site.desk.models import Note
from tests.stored.conftest import notes, start, write
from tests.support.http import text_of

BOSS = ("--user", "boss@example.com")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def command(*arguments, stdout=None):
    call_command("mcp", *arguments, stdout=(stdout := stdout or io.StringIO()))
    return stdout.getvalue()


@pytest.fixture
def call_id(registry, mcp, boss):
    registry.tool(write, approval=True)
    return start(mcp, text="a")


def test_pending_lists_requests_and_on_request_the_running_calls(registry, mcp, call_id):
    registry.tool(write, name="later", background=True)
    queued = start(mcp, "later", text="b")
    listed = command("pending")
    assert listed.startswith(f"{call_id}  test:write  Awaiting approval (version 0)")
    assert 'user: "clerk@example.com"' in listed and '"text": "a"' in listed
    assert queued not in listed
    both = json.loads(command("pending", "--running", "--json"))
    assert [(each["id"], each["status"], each["arguments"]) for each in both] == [
        (call_id, "awaiting_approval", {"text": "a"}),
        (queued, "queued", {"text": "b"}),
    ]


def test_pending_shows_what_a_rehearsal_changed(registry, mcp):
    @registry.tool(approval=True, rehearse=True)
    def shout() -> None:
        Note.objects.update(text="MILK")

    Note.objects.create(text="milk")
    start(mcp, "shout")
    assert '  |   text: "milk" → "MILK"' in command("pending").splitlines()
    (row,) = json.loads(command("pending", "--json"))[0]["rehearsal"]["rows"]
    assert row["fields"] == [{"name": "text", "old": "milk", "new": "MILK"}]


def test_pending_says_when_there_is_nothing(db):
    assert command("pending") == "No call awaits approval.\n"
    assert json.loads(command("pending", "--json")) == []


def test_an_agents_text_cannot_start_a_line_or_steer_the_terminal(registry, mcp, monkeypatch):
    registry.tool(write, approval=True)
    start(mcp, text="\x1b[2J\x9b\u202e\x7f\r\nFORGED" + "漢" * 60 + " " * 70 + "FORGED")
    StoredCall.objects.update(client="\nFORGED")
    monkeypatch.setenv("COLUMNS", "60")
    lines = command("pending", stdout=Terminal()).splitlines()
    assert all(line.isprintable() for line in lines)
    quoted = [line for line in lines if line.startswith("  | ")]
    assert max(len(line) + line.count("漢") for line in quoted) == 60
    assert "".join(line[4:] for line in quoted).count("FORGED") == 3


def test_reject_gives_the_reason_and_decides_once(mcp, call_id):
    assert "Rejected" in command("reject", call_id, *BOSS, "--reason", "Not today.")
    assert text_of(mcp.finish(call_id)).endswith("Not today.")
    with pytest.raises(CommandError, match="decided by boss"):
        command("approve", call_id, *BOSS)


@pytest.mark.parametrize("action", ["approve", "reject"])
def test_a_refused_decision_says_why(call_id, action):
    for arguments, message in (
        ((call_id, "--user", "clerk@example.com"), "their own call"),
        ((call_id, "--user", "nobody"), "no user named"),
        ((call_id, *BOSS, "--if-version", "3"), "has changed"),
        (("unknown", *BOSS), "no call with the id"),
    ):
        with pytest.raises(CommandError, match=message):
            command(action, *arguments)
    assert StoredCall.objects.get().status == "awaiting_approval"


def test_approve_leaves_the_call_to_a_task_backend(call_id, settings):
    settings.TASKS = {"default": {"BACKEND": "django_tasks.backends.dummy.DummyBackend"}}
    assert "queued for a worker" in command("approve", call_id, *BOSS) and notes() == []


def test_cancel(registry, mcp, call_id):
    assert "cancelled the call" in command("cancel", call_id)
    assert "staff cancelled" in text_of(mcp.finish(call_id))
    command("reject", other := start(mcp, text="b"), *BOSS)
    for wanted, message in ((other, "already ended"), ("unknown", "no call with the id")):
        with pytest.raises(CommandError, match=message):
            command("cancel", wanted)


def test_call_does_not_wait_for_an_approval(declare, boss):
    declare(write, approval=True)
    status = json.loads(command("call", "write", '{"text": "a"}', *BOSS))
    assert status["status"] == "awaiting_approval" and notes() == []
    assert status["call_id"] == StoredCall.objects.get().pk


def test_approval_can_be_required_and_lifted_but_not_the_codes(declare, clerk):
    declare(write)
    declare(write, name="write_guarded", approval=True)
    agent = MCPClient(clerk)
    assert "write needs approval." in command("require_approval", "write*")
    assert agent.call_tool("write", text="a").structured_content["status"] == "awaiting_approval"
    assert command("lift_approval", "write", "*_guarded").splitlines() == [
        "write needs no approval.",
        "write_guarded still needs approval, because its code requires that.",
    ]
    agent.call_tool("write", text="b")
    agent.call_tool("write_guarded", text="c")
    assert notes() == ["b"]
