import pytest
from django.contrib.admin.models import LogEntry

import mcp_tools
from mcp_tools import Hint
from mcp_tools.models import ToolCall, ToolSetting
from tests.admin.conftest import tool_url, url

LIST = "toolsetting_changelist"


def names(browser, **query):
    return [str(row) for row in browser.get(url(LIST), query).context["cl"].result_list]


def act(browser, action, *tools):
    chosen = ToolSetting.objects.filter(name__in=tools).values_list("pk", flat=True)
    return browser.post(url(LIST), {"action": action, "_selected_action": list(chosen)})


def test_every_tool_is_listed_with_no_sync_step(browser, declare):
    declare(lambda: 1, name="brand_new")
    assert set(names(browser)) == {*mcp_tools.registry.tools, "staff:count_members"}


def test_the_switch_takes_effect_keeps_the_filters_and_is_in_the_history(browser, http):
    response = browser.post(tool_url("switch", "add_numbers") + "?q=add", {"switch": "off"})
    assert response.url == url(LIST) + "?q=add" and "add_numbers" not in http.tools()
    browser.post(tool_url("switch", "add_numbers"), {"switch": "on"})
    assert "add_numbers" in http.tools()
    history = LogEntry.objects.order_by("pk").values_list("object_repr", "change_message")
    assert list(history) == [("add_numbers", "Switched off."), ("add_numbers", "Switched on.")]
    assert browser.get(tool_url("switch", "add_numbers")).status_code == 405


def test_bulk_actions_and_reset(browser, http):
    before = http.tools()
    ToolSetting.objects.update(title="Mine", read_only=False)
    act(browser, "disable", "add_numbers", "write_note")
    assert names(browser, state="off") == ["add_numbers", "write_note"]
    act(browser, "enable", "write_note")
    assert names(browser, state="off") == ["add_numbers"]
    act(browser, "reset", *mcp_tools.registry.tools)
    assert http.tools() == before and names(browser, state="overridden") == ["staff:count_members"]
    assert LogEntry.objects.count() == 3 + len(mcp_tools.registry.tools)


def test_the_form_shows_the_code_beside_each_override_and_saves_only_overrides(browser, http):
    page = browser.get(tool_url("change", "add_numbers")).text
    assert "Inherit (in the code: Yes)" in page and "Inherit (in the code: Not stated)" in page
    assert "tests.site.desk.tools.add_numbers" in page and "Any authenticated user." in page
    form = {
        "open_world": "true",
        "guidance": "Integers only.",
        "confirm": "on",
        "throttle": "5/min",
    }
    assert browser.post(tool_url("change", "add_numbers"), form).status_code == 302
    tool = http.tools()["add_numbers"]
    assert tool["annotations"] == {"readOnlyHint": True, "openWorldHint": True}
    assert tool["description"].endswith("\n\nIntegers only.")
    assert http.call("add_numbers", a=1)["resultType"] == "input_required"
    assert browser.get(url(LIST), {"q": "integers"}).text.count("Set by staff") == 3
    assert (
        "such as 10/min" in browser.post(tool_url("change", "add_numbers"), {"throttle": "x"}).text
    )


def test_filters_and_search(browser, declare):
    declare(lambda: 1, name="elsewhere", annotations=Hint.IDEMPOTENT, description="A needle.")
    assert names(browser, hint="idempotent") == names(browser, q="NEEDLE") == ["elsewhere"]
    assert names(browser, app="tests") == ["elsewhere"]
    assert "name_note" in names(browser, hint="none", app="Desk")


def test_usage_covers_the_past_week(browser):
    ToolCall.objects.bulk_create(
        ToolCall(tool="add_numbers", outcome=outcome) for outcome in ("ok", "ok", "ok", "error")
    )
    ToolCall.objects.create(tool="add_numbers", outcome="error", started_at="2020-01-01T00:00Z")
    page = browser.get(url(LIST), {"q": "add_numbers"}).text
    assert '"field-calls">4<' in page and ">25%<" in page and "minutes ago" in page


def test_a_tool_that_left_the_code_keeps_its_settings(browser):
    ToolSetting.objects.create(name="retired", enabled=False)
    assert names(browser, state="removed") == ["retired"]
    assert "no longer in the code" in browser.get(tool_url("change", "retired")).text
    assert browser.get(tool_url("try", "retired")).status_code == 404
    assert browser.post(tool_url("delete", "add_numbers"), {"post": "yes"}).status_code == 403
    assert browser.post(tool_url("delete", "retired"), {"post": "yes"}).status_code == 302


def test_viewing_is_not_changing_or_trying(browser, become):
    become("view_toolsetting")
    assert " disabled></button>" in browser.get(url(LIST)).text
    assert "Try it" not in browser.get(tool_url("change", "add_numbers")).text
    for page in ("switch", "change", "try"):
        assert browser.post(tool_url(page, "add_numbers"), {"switch": "off"}).status_code == 403
    act(browser, "disable", "add_numbers")
    assert ToolSetting.objects.get(name="add_numbers").enabled is None


@pytest.mark.parametrize("page", ["toolsetting", "toolcall", "overview", "session", "accesstoken"])
def test_each_page_needs_a_permission_and_works_on_another_site(browser, become, page):
    other = browser.get(url(f"{page}_changelist", site="other"))
    assert other.status_code == 200 and 'href="/admin/' not in other.text
    become()
    assert browser.get(url(f"{page}_changelist")).status_code == 403
