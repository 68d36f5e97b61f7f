"""Permissions, staff's overrides and rate limits."""

import pytest
from django.contrib.auth.decorators import permission_required
from django.test import TestCase
from rest_framework import permissions

from mcp_tools import Context, Hint
from mcp_tools.models import AccessToken, ToolCall, ToolSetting
from mcp_tools.testing import MCPClient, MCPError
from tests.site.desk.models import Member, Note
from tests.support.http import SESSION, text_of


async def is_staff(ctx):
    return ctx.user.is_staff


@pytest.mark.parametrize(
    "permission",
    [
        "desk.view_note",
        ["desk.view_note", "desk.add_note"],
        lambda ctx: ctx.user.is_staff,
        lambda ctx: 1 / ctx.user.is_staff,
        is_staff,
        permissions.IsAdminUser,
        [permissions.IsAuthenticated, permissions.IsAdminUser],
        permissions.IsAdminUser | ~permissions.IsAuthenticated,
    ],
)
def test_a_permission_both_hides_and_blocks(registry, mcp, boss, permission):
    registry.tool(lambda: "ran", name="guarded", permission=permission)
    assert mcp.list_tools() == []
    with pytest.raises(MCPError, match="Unknown tool"):
        mcp.call_tool("guarded")
    mcp.user = boss
    assert len(mcp.list_tools()) == 1 and text_of(mcp.call_tool("guarded")) == "ran"


@pytest.mark.filterwarnings("ignore:coroutine")
@pytest.mark.parametrize(
    "permission", [lambda ctx: is_staff(ctx), permission_required("desk.view_note")]
)
def test_a_permission_that_returns_no_verdict_denies(registry, mcp, permission):
    registry.tool(lambda: "ran", name="guarded", permission=permission)
    assert mcp.list_tools() == []


def test_drf_permissions_see_a_read_only_tool_as_a_safe_method(registry, mcp):
    rule = permissions.IsAuthenticatedOrReadOnly
    registry.tool(lambda: 1, name="read", permission=rule, annotations=Hint.READ_ONLY)
    registry.tool(lambda: 1, name="write", permission=rule)
    mcp.user = None
    assert [tool.name for tool in mcp.list_tools()] == ["read"]


def test_only_overrides_take_effect(registry, mcp):
    hints = Hint.READ_ONLY | Hint.IDEMPOTENT
    registry.tool(lambda: 1, name="look", description="Look.", annotations=hints, enabled=False)
    setting = ToolSetting.objects.create(registry="test", name="look")
    assert mcp.list_tools() == []
    setting.enabled, setting.idempotent, setting.open_world = True, False, True
    setting.title, setting.guidance = "Peek", "Not on\r\nSundays."
    setting.save()
    (tool,) = mcp.request("tools/list")["tools"]
    assert (tool["title"], tool["description"]) == ("Peek", "Look.\n\nNot on\nSundays.")
    assert tool["annotations"] == {
        "readOnlyHint": True,
        "idempotentHint": False,
        "openWorldHint": True,
    }


def test_a_hint_from_staff_never_loosens_enforcement(registry, mcp, clerk):
    @registry.tool
    def write():
        return Note.objects.create()  # Cannot be encoded.

    registry.tool(lambda: 1, name="read", annotations=Hint.READ_ONLY)
    ToolSetting.objects.create(registry="test", name="write", read_only=True)
    assert mcp.call_tool("write").is_error and not Note.objects.exists()
    mcp.auth = AccessToken.objects.issue(clerk, read_only=True)[0]
    assert [tool.name for tool in mcp.list_tools()] == ["read"]
    ToolSetting.objects.create(registry="test", name="read", read_only=False)
    assert mcp.list_tools() == []


def test_a_throttled_call_says_when_to_retry_and_is_audited(registry, mcp, boss):
    registry.tool(lambda: "ran", name="rare", throttle="2/hour", confirm=True)
    mcp.answers = [True] * 5
    texts = [text_of(mcp.call_tool("rare")) for _ in range(3)]
    assert texts[:2] == ["ran", "ran"]
    assert texts[2].startswith("The rate limit of test:rare, 2/hour, is used up. Retry in 3")
    assert ToolCall.objects.latest("pk").outcome == "denied"
    ToolSetting.objects.create(registry="test", name="rare", throttle="3/hour")
    assert [mcp.call_tool("rare").is_error for _ in range(2)] == [False, True]
    mcp.user = boss
    assert not mcp.call_tool("rare").is_error


def test_the_default_rate_covers_tools_and_prompts_together(registry, mcp, configure):
    configure(THROTTLE="1/day")
    registry.prompt(registry.tool(lambda: "ran", name="any"), name="any")
    assert not mcp.call_tool("any").is_error
    with pytest.raises(MCPError, match="1/day"):
        mcp.get_prompt("any")


def test_the_client_captures_progress_and_logs(registry, mcp):
    @registry.tool
    def chatty(ctx: Context):
        for done in (1, 1, 2):
            ctx.progress(done, 2, "Working")
        ctx.log("debug", {"rows": 3})

    mcp.call_tool("chatty")
    assert [(step.progress, step.total) for step in mcp.progress] == [(1, 2), (2, 2)]
    assert [(line.level, line.data) for line in mcp.logs] == [("debug", {"rows": 3})]


def test_the_fixture_sees_a_change_at_once(mcp_client):
    assert text_of(mcp_client.call_tool("add_numbers", a=1)) == "2"
    ToolSetting.objects.bulk_create([ToolSetting(name="add_numbers", enabled=False)])
    assert "add_numbers" not in [tool.name for tool in mcp_client.list_tools()]


class InDjangosTestCase(TestCase):
    def test_tools_share_the_tests_transaction(self):
        Note.objects.create(text="mine")
        client = MCPClient(user=Member.objects.make("clerk"), revision=SESSION)
        assert client.call_tool("write_note", text="x").structured_content == {"before": 1}
