import pytest
from django.core.exceptions import PermissionDenied

from mcp_tools.models import StoredCall, ToolSetting
from mcp_tools.signals import approval_requested
from mcp_tools.testing import MCPClient
from tests.site.desk.models import Member
from tests.stored.conftest import age, notes, start, write
from tests.support.http import text_of


def status(client, call_id):
    return client.finish(call_id).structured_content["status"]


def test_an_approved_call_runs_once_as_its_caller(registry, mcp, approver):
    registry.tool(write, approval=True)
    call_id = start(mcp, text="a")
    assert status(mcp, call_id) == "awaiting_approval" and notes() == []
    approver.approve(call_id)
    assert text_of(mcp.finish(call_id)) == '{"by":"clerk@example.com"}'
    with pytest.raises(PermissionDenied, match="decided by boss"):
        approver.approve(call_id)
    assert not mcp.finish(call_id).is_error and notes() == ["a"]


def test_the_agent_gets_the_reason_for_a_rejection(registry, mcp, approver):
    registry.tool(write, approval=True)
    approver.reject(call_id := start(mcp, text="a"), "Not <b>today</b>.")
    result = mcp.finish(call_id)
    assert result.is_error and "Not <b>today</b>." in text_of(result) and notes() == []


def test_nobody_decides_their_own_call_or_without_the_permission(registry, mcp, approver):
    registry.tool(write, approval="desk.delete_note")
    own, other = start(approver, text="a"), start(mcp, text="b")
    general = MCPClient(Member.objects.make("general", "approve_call"))
    for client, call_id in ((approver, own), (general, other), (MCPClient(), other)):
        for decide in (client.approve, client.reject):
            with pytest.raises(PermissionDenied):
                decide(call_id)
    MCPClient(Member.objects.make("keeper", "delete_note")).approve(other)
    assert not mcp.finish(other).is_error and notes() == ["b"]


def test_no_tool_can_approve_through_the_api_or_the_table(registry, mcp, approver):
    registry.tool(write, approval=True)
    call_id = start(mcp, text="a")
    registry.tool(lambda: approver.approve(call_id), name="approve")
    assert "No tool may" in text_of(approver.call_tool("approve"))
    StoredCall.objects.update(status="queued", approver="boss@example.com")
    assert status(mcp, call_id) == "awaiting_approval" and notes() == []


def test_other_arguments_than_were_approved_do_not_run(registry, mcp, approver):
    registry.tool(write, approval=True)
    approver.approve(call_id := start(mcp, text="a"))
    StoredCall.objects.update(arguments='{"text": "b"}')
    assert status(mcp, call_id) == "awaiting_approval" and notes() == []


def test_staff_can_require_approval_even_of_a_call_that_is_queued(registry, mcp, approver):
    registry.tool(write, background=True)
    registry.tool(write, name="plain")
    queued = start(mcp, text="a")
    for name in ("write", "plain"):
        ToolSetting.objects.create(registry="test", name=name, approval=True)
    for call_id in (queued, start(mcp, "plain", text="b")):
        assert status(mcp, call_id) == "awaiting_approval"
        approver.approve(call_id)
        assert not mcp.finish(call_id).is_error
    assert notes() == ["a", "b"]


def test_a_request_expires_and_a_cancelled_one_cannot_be_approved(registry, mcp, approver):
    registry.tool(write, approval=True)
    old, cancelled = start(mcp, text="a"), start(mcp, text="b")
    age(old, "expires_at", seconds=1)
    mcp.call_tool("cancel_call", call_id=cancelled)
    for call_id in (old, cancelled):
        with pytest.raises(PermissionDenied, match="not awaiting approval"):
            approver.approve(call_id)
    assert "Nobody approved" in text_of(mcp.finish(old)) and notes() == []


def test_a_signal_announces_each_request(registry, mcp, django_capture_on_commit_callbacks):
    registry.tool(write, approval=True)
    heard = []

    def hear(call, **kwargs):
        heard.append((call.id, call.tool, call.username, call.shown_arguments))

    approval_requested.connect(hear)
    with django_capture_on_commit_callbacks(execute=True):
        call_id = start(mcp, text="a")
    approval_requested.disconnect(hear)
    assert heard == [(call_id, "write", "clerk@example.com", {"text": "a"})]
