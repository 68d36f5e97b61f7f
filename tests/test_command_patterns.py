"""Switching and pinning several tools at once."""

import io

import pytest
from django.core.management import CommandError, call_command

import mcp_tools
from mcp_tools.models import ToolSetting
from mcp_tools.urls import endpoint

pytestmark = pytest.mark.django_db

staff = mcp_tools.Registry("staff")
staff.tool(lambda: None, name="add_lamp")
urlpatterns = [*endpoint("mcp"), *endpoint("staff", registry=staff)]


@pytest.fixture(autouse=True)
def _tools(settings, monkeypatch):
    settings.ROOT_URLCONF = __name__
    monkeypatch.setattr(mcp_tools.registry, "tools", {})
    for name in ("add_lamp", "drop_lamp", "odd[1]", "odd1"):
        mcp_tools.tool(lambda: None, name=name, description="Does it.")


def mcp(*arguments):
    call_command("mcp", *arguments, stdout=(output := io.StringIO()))
    return output.getvalue()


def stored(**values):
    return [str(setting) for setting in ToolSetting.objects.filter(**values)]


def test_a_pattern_stays_within_its_registry():
    assert mcp("disable", "*_lamp") == "add_lamp is off.\ndrop_lamp is off.\n"
    mcp("enable", "staff:*", "odd[1]", "drop_*")
    assert stored(enabled=False) == ["add_lamp"]
    assert stored(enabled=True) == ["staff:add_lamp", "drop_lamp", "odd[1]"]


def test_a_pattern_that_matches_nothing_changes_nothing():
    with pytest.raises(CommandError, match="No tool matches"):
        mcp("disable", "add_lamp", "*_lmap")
    assert stored() == []


def test_pin_and_unpin():
    mcp("pin", "*_lamp")
    mcp("unpin", "drop_lamp")
    assert (stored(pinned=True), stored(pinned=False)) == (["add_lamp"], ["drop_lamp"])
    assert [line.split()[0] for line in mcp("list").splitlines() if "(pinned)" in line] == [
        "add_lamp"
    ]
