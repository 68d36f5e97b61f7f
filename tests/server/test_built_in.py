"""The built-in tools have switches and settings, as any tool has."""

import io

import pytest
from django.core.management import CommandError, call_command

import mcp_tools
from mcp_tools import Hint
from mcp_tools.models import AccessToken, ToolCall, ToolSetting
from mcp_tools.testing import MCPClient, MCPError
from tests.support.http import text_of

ARGUMENTS = {
    "search_tools": {"query": "pay"},
    "describe_tool": {"name": "look"},
    "call_read_tool": {"name": "look"},
    "call_write_tool": {"name": "look"},
    "check_call": {"call_id": "0"},
    "cancel_call": {"call_id": "0"},
}


@pytest.fixture(autouse=True)
def _tools(db, configure, monkeypatch):
    monkeypatch.setattr(mcp_tools.registry, "tools", {})
    mcp_tools.tool(lambda: "seen", name="look", annotations=Hint.READ_ONLY, approval=True)
    configure(LISTING="search")


def command(*arguments):
    call_command("mcp", *arguments, stdout=(output := io.StringIO()))
    return output.getvalue()


def listed(client):
    return [tool.name for tool in client.list_tools()]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_each_can_be_switched_off_and_on(clerk, name):
    client = MCPClient(clerk)
    command("disable", name)
    assert [name, "off"] in [line.split()[:2] for line in command("list").splitlines()]
    assert listed(client) == [each for each in ARGUMENTS if each != name]
    with pytest.raises(MCPError, match="Unknown tool"):
        client.call_tool(name, ARGUMENTS[name])
    assert ToolCall.objects.values_list("tool", "outcome").get() == (name, "denied")
    command("enable", name)
    assert listed(client) == list(ARGUMENTS)


def test_one_that_is_off_cannot_be_reached_through_another(clerk):
    command("disable", "check_call")
    through = {"name": "check_call", "arguments": {"call_id": "0"}}
    assert "Unknown tool" in text_of(MCPClient(clerk).call_tool("call_read_tool", through))


def test_a_pattern_leaves_them_alone():
    assert command("disable", "*") == "look is off.\n"


def test_approval_is_not_for_one_that_leads_to_another_call():
    with pytest.raises(CommandError, match="only leads to another call"):
        command("require_approval", "look", "check_call")
    assert not ToolSetting.objects.exists()


def test_a_search_takes_staffs_limits(clerk):
    ToolSetting.objects.create(name="search_tools", throttle="1/day")
    results = [MCPClient(clerk).call_tool("search_tools", query="look") for _ in range(2)]
    assert [bool(result.is_error) for result in results] == [False, True]


def test_one_that_is_unpinned_is_found_by_search(clerk):
    command("unpin", "cancel_call")
    client = MCPClient(clerk)
    assert "cancel_call" not in listed(client)
    assert "cancel_call" in text_of(client.call_tool("search_tools", query="cancel call"))


def test_a_limited_read_only_token_follows_its_call_in_one_audit_row(clerk):
    token, _ = AccessToken.objects.issue(clerk, tools=["look"], read_only=True)
    client = MCPClient(auth=token)
    call = {
        "call_id": client.call_tool("call_read_tool", name="look").structured_content["call_id"]
    }
    assert client.call_tool("check_call", call).structured_content["status"] == "awaiting_approval"
    assert client.call_tool("cancel_call", call).structured_content["status"] == "cancelled"
    assert list(ToolCall.objects.values_list("tool", "outcome")) == [("look", "cancelled")]
