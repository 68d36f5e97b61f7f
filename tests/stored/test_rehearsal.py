import json
import secrets

import pytest
from django.db import transaction

from mcp_tools import ToolError
from mcp_tools.models import StoredCall, ToolCall
from tests.site.desk.models import Note, Tag
from tests.stored.conftest import notes, start
from tests.support.http import text_of

hooks = []


def shout(starting: str) -> int:
    """Put some notes in capitals, and tag the deed with a name that differs in each run."""
    found = list(Note.objects.filter(text__startswith=starting))
    if not found:
        raise ToolError("No note starts so.")
    for note in found:
        Note.objects.filter(pk=note.pk).update(text=note.text.upper())
    Tag.objects.create(name=secrets.token_hex(4))
    transaction.on_commit(lambda: hooks.append(starting))
    return len(found)


@pytest.fixture(autouse=True)
def _notes(db):
    hooks.clear()
    Note.objects.bulk_create([Note(text="apple"), Note(text="pear")])


def shown():
    rows = json.loads(StoredCall.objects.get().rehearsal)["rows"]
    return sorted(row["fields"][0]["new"] for row in rows if row["model"] == "desk.Note")


def outcomes():
    return sorted(ToolCall.objects.values_list("outcome", "approver"))


def test_the_approver_sees_the_rows_and_the_rehearsal_leaves_nothing(
    registry, mcp, approver, django_capture_on_commit_callbacks
):
    registry.tool(shout, approval=True, rehearse=True)
    with django_capture_on_commit_callbacks(execute=True):
        call_id = start(mcp, "shout", starting="a")
    assert shown() == ["APPLE"] and outcomes() == [("rehearsed", ""), ("waiting", "")]
    assert sorted(notes()) == ["apple", "pear"] and not Tag.objects.exists() and hooks == []
    approver.approve(call_id)
    assert text_of(mcp.finish(call_id)) == "1" and sorted(notes()) == ["APPLE", "pear"]
    assert outcomes() == [("ok", "boss@example.com"), ("rehearsed", "")]
    assert ToolCall.objects.get(outcome="ok").changes.count() == 2
    assert not ToolCall.objects.get(outcome="rehearsed").changes.exists()


def test_a_rehearsal_does_not_count_as_a_run_that_may_have_made_changes(registry, mcp, approver):
    registry.tool(shout, approval=True, rehearse=True)
    call_id = start(mcp, "shout", starting="a")
    StoredCall.objects.update(is_repeatable=False)  # As in a project with several databases.
    assert "has not run" in text_of(mcp.finish(call_id))
    approver.reject(call_id)
    assert "It changed nothing." in text_of(mcp.finish(call_id))


def test_a_run_that_comes_to_other_rows_waits_for_approval_again(registry, mcp, approver):
    registry.tool(shout, approval=True, rehearse=True)
    approver.approve(call_id := start(mcp, "shout", starting="a"))
    Note.objects.create(text="apricot")
    again = mcp.finish(call_id).structured_content
    assert again["status"] == "awaiting_approval" and "other rows" in again["message"]
    assert shown() == ["APPLE", "APRICOT"] and sorted(notes()) == ["apple", "apricot", "pear"]
    approver.approve(call_id)
    assert text_of(mcp.finish(call_id)) == "2" and Tag.objects.count() == 1


def test_nobody_is_asked_to_approve_what_cannot_work(registry, mcp):
    registry.tool(shout, approval=True, rehearse=True)
    assert text_of(mcp.call_tool("shout", starting="z")) == "No note starts so."
    assert not StoredCall.objects.exists()


def test_a_user_who_confirms_sees_the_rows_and_is_asked_again_if_they_differ(declare, http):
    declare(shout, confirm=True, rehearse=True)
    params = {"name": "shout", "arguments": {"starting": "a"}}

    def confirm(asked):
        ((key, question),) = asked["inputRequests"].items()
        replies = {key: {"action": "accept", "content": {"confirm": True}}}
        more = {"inputResponses": replies, "requestState": asked["requestState"]}
        return question["params"]["message"], http.result("tools/call", params | more)

    first = http.result("tools/call", params)
    Note.objects.create(text="apricot")
    message, second = confirm(first)
    assert '"apple" → "APPLE"' in message and "APPLE" not in notes()
    message, result = confirm(second)
    assert '"apricot" → "APRICOT"' in message and text_of(result) == "2"


def test_a_call_that_is_confirmed_and_approved_asks_its_user_once(registry, mcp, approver):
    registry.tool(shout, confirm=True, approval=True, rehearse=True)
    mcp.answers = [True]
    approver.approve(call_id := start(mcp, "shout", starting="a"))
    assert text_of(mcp.finish(call_id)) == "1"


def test_a_rejection_ends_the_calls_one_row(registry, mcp, approver):
    registry.tool(shout, approval=True)
    approver.reject(start(mcp, "shout", starting="a"), "No.")
    assert outcomes() == [("denied", "boss@example.com")]
