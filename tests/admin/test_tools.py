import pytest
from django.contrib.admin.models import LogEntry
from django.utils import timezone
from django.utils.html import strip_tags

import mcp_tools
from mcp_tools import Hint
from mcp_tools.declarations.tools import Tool
from mcp_tools.models import ToolCall, ToolSetting
from tests.admin.conftest import tool_url, url

LIST = "toolsetting_changelist"
BUILT_IN = {
    f"{server}{name}"
    for server in ("", "staff:")
    for name in (
        *("check_call", "cancel_call", "run_batch"),
        *("describe_data", "query_data", "recent_calls", "undo_call"),
    )
}


def names(browser, **query):
    return [str(row) for row in browser.get(url(LIST), query).context["cl"].result_list]


def act(browser, action, *tools, **more):
    chosen = ToolSetting.objects.filter(name__in=tools).values_list("pk", flat=True)
    sent = {"action": action, "_selected_action": list(chosen), **more}
    return browser.post(url(LIST), sent, follow=True)


def said(response):
    return [str(message) for message in response.context["messages"]]


def as_shown(page):
    """What a browser would send from a tool's page, with nothing changed."""
    form = page.context["adminform"].form
    assert f'name="shown" value="{form["shown"].value()}"' in page.text
    return {field.html_name: field.value() for field in form if field.value() is not None}


def test_every_tool_is_listed_with_no_sync_step(browser, declare):
    declare(lambda: 1, name="brand_new")
    assert set(names(browser)) == {*mcp_tools.registry.tools, "staff:count_members", *BUILT_IN}


def test_the_switch_takes_effect_keeps_the_filters_and_is_in_the_history(browser, http):
    response = browser.post(tool_url("switch", "add_numbers") + "?q=add", {"switch": "off"})
    assert response.url == url(LIST) + "?q=add" and "add_numbers" not in http.tools()
    browser.post(tool_url("switch", "add_numbers"), {"switch": "on"})
    assert "add_numbers" in http.tools()
    history = LogEntry.objects.order_by("pk").values_list("object_repr", "change_message")
    assert list(history) == [("add_numbers", "Switched off."), ("add_numbers", "Switched on.")]
    assert browser.get(tool_url("switch", "add_numbers")).status_code == 405


def test_a_built_in_tool_has_a_switch_and_a_page(browser, http, configure):
    configure(LISTING="search")
    assert "describe_tool" in names(browser) and "describe_tool" in http.tools()
    ToolSetting.objects.filter(registry="staff").delete()
    browser.post(tool_url("switch", "describe_tool"), {"switch": "off"})
    assert "describe_tool" not in http.tools()
    assert browser.get(tool_url("try", "search_tools")).status_code == 200

    page = browser.get(tool_url("change", "call_write_tool"))
    assert "approval" not in page.context["adminform"].form.fields
    browser.post(tool_url("change", "call_write_tool"), {**as_shown(page), "guidance": "Careful."})
    assert http.tools()["call_write_tool"]["description"].endswith("Careful.")
    assert "cannot be required" in said(act(browser, "require_approval", "call_write_tool"))[-1]
    assert not ToolSetting.objects.filter(approval=True).exists()


def test_bulk_actions_and_reset(browser, http):
    before = http.tools()
    ToolSetting.objects.update(title="Mine", read_only=False)
    act(browser, "disable", "add_numbers", "write_note")
    assert set(names(browser, state="off")) - BUILT_IN == {"add_numbers", "write_note"}
    act(browser, "enable", "write_note")
    assert set(names(browser, state="off")) - BUILT_IN == {"add_numbers"}
    listed = act(browser, "reset", *mcp_tools.registry.tools).context["listed"]
    act(browser, "reset", *mcp_tools.registry.tools, confirmed=listed)
    assert http.tools() == before
    assert set(names(browser, state="overridden")) - BUILT_IN == {"staff:count_members"}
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
    assert names(browser, q="NEEDLE") == ["elsewhere"]
    assert set(names(browser, hint="idempotent")) - BUILT_IN == {"elsewhere"}
    assert names(browser, app="tests") == ["elsewhere"]
    assert "name_note" in names(browser, hint="none", app="Desk")


def test_usage_covers_the_past_week(browser):
    ToolCall.objects.bulk_create(
        ToolCall(tool="add_numbers", outcome=outcome) for outcome in ("ok", "ok", "ok", "error")
    )
    ToolCall.objects.create(tool="add_numbers", outcome="error", started_at="2020-01-01T00:00Z")
    page = browser.get(url(LIST), {"q": "add_numbers"}).text
    assert '"field-calls">4<' in page and ">25%<" in page
    last = timezone.localtime(ToolCall.objects.latest("started_at").started_at)
    assert f"{last:%H:%M:%S %Z}" in page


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
    for page in ("switch", "change", "reset", "try"):
        assert browser.post(tool_url(page, "add_numbers"), {"switch": "off"}).status_code == 403
    act(browser, "disable", "add_numbers")
    assert ToolSetting.objects.get(name="add_numbers").enabled is None


@pytest.mark.parametrize("page", ["toolsetting", "toolcall", "overview", "session", "accesstoken"])
def test_each_page_needs_a_permission_and_works_on_another_site(browser, become, page):
    other = browser.get(url(f"{page}_changelist", site="other"))
    assert other.status_code == 200 and 'href="/admin/' not in other.text
    become()
    assert browser.get(url(f"{page}_changelist")).status_code == 403


def test_a_stale_form_saves_only_what_its_reader_changed(browser):
    setting = ToolSetting.objects.filter(name="add_numbers")
    setting.update(title="Old", idempotent=True, confirm=True)
    page = tool_url("change", "add_numbers")
    sent = as_shown(browser.get(page))
    setting.update(enabled=False, throttle="5/min", approval=True, confirm=False)
    sent |= {"guidance": "Mine.", "title": "", "idempotent": "unknown"}
    refused = browser.post(page, {**sent, "throttle": "too long" * 9})
    browser.post(page, sent | {"shown": as_shown(refused)["shown"]})
    assert setting.filter(enabled=False, throttle="5/min", approval=True, confirm=False).exists()
    assert setting.filter(guidance="Mine.", title="", idempotent=None).exists()


@pytest.mark.parametrize(
    "name, theirs, mine", [("guidance", "Theirs,\ntoo. ", "Mine."), ("enabled", False, True)]
)
def test_two_edits_of_one_field_are_pointed_out(browser, name, theirs, mine):
    setting, page = (
        ToolSetting.objects.filter(name="add_numbers"),
        tool_url("change", "add_numbers"),
    )
    sent = as_shown(browser.get(page)) | {name: mine}
    setting.update(**{name: theirs})
    warned = browser.post(page, sent)
    assert "Someone else" in warned.text and setting.filter(**{name: theirs}).exists()
    browser.post(page, sent | {"shown": as_shown(warned)["shown"]})
    assert setting.filter(**{name: mine}).exists()


def test_a_browsers_line_breaks_are_no_edit(browser):
    setting = ToolSetting.objects.filter(name="add_numbers")
    setting.update(guidance="One,\ntwo. ")
    page = tool_url("change", "add_numbers")
    sent = as_shown(browser.get(page)) | {"guidance": "One,\r\ntwo. ", "title": "Mine"}
    setting.update(guidance="Theirs.")
    browser.post(page, sent)
    assert setting.values_list("title", "guidance").get() == ("Mine", "Theirs.")


def test_the_view_only_page_shows_what_applies_and_who_decided(browser, become, declare):
    declare(lambda: 1, name="guarded", confirm=True, throttle="3/min")
    ToolSetting.objects.create(name="guarded", enabled=False, title="<b>Mine</b>")
    become("view_toolsetting")
    page = browser.get(tool_url("change", "guarded")).text
    text = " ".join(strip_tags(page).split())
    for line in (
        "Enabled: No (set by staff)",
        "Require confirmation: Yes (in the code)",
        "Rate limit: 3/min (in the code)",
        "Title: &lt;b&gt;Mine&lt;/b&gt; (set by staff)",
        "Destructive: Not stated",
    ):
        assert line in text
    assert "icon-unknown" not in page and "Reset" not in text


@pytest.mark.parametrize(
    "query, found",
    [
        ("staff:count_members", ["staff:count_members"]),
        ('"two numbers"', ["add_numbers"]),
        ('"numbers two"', []),
        ("CAFÉ", ["brew"]),
        ("destructive", ["delete_notes"]),
        ("7/day", ["brew"]),
    ],
)
def test_search_finds_what_the_list_shows(browser, declare, query, found):
    declare(lambda: 1, name="brew", description="From the café.", throttle="7/day")
    assert [name for name in names(browser, q=query) if name not in BUILT_IN] == found


def test_the_list_and_its_search_build_no_contract(browser, declare):
    class Lazy:
        location, summary, is_async, is_lazy = "tests.lazy", "List the pears.", False, True
        is_from_site = False

        @property
        def contract(self):
            pytest.fail("The contract was built.")

    mcp_tools.registry.tools["lazy"] = Tool(handler=Lazy(), name="lazy")
    assert "List the pears." in browser.get(url(LIST)).text
    assert names(browser, q="pears", state="on", hint="none") == ["lazy"]


def test_a_message_names_the_tools(browser):
    switched = browser.post(tool_url("switch", "count_members"), {"switch": "off"}, follow=True)
    assert said(switched) == ["Switched off staff:count_members."]
    (message,) = said(act(browser, "enable", *sorted(mcp_tools.registry.tools)[:7]))
    assert message.startswith("Switched on add_numbers, ") and message.endswith(" and 2 others.")


def test_reset_asks_first_and_says_what_would_be_lost(browser):
    setting = ToolSetting.objects.filter(name="add_numbers")
    assert ">Reset<" not in browser.get(tool_url("change", "add_numbers")).text
    assert said(act(browser, "reset", "add_numbers")) == [
        "There is nothing to reset for add_numbers."
    ]
    setting.update(enabled=False, guidance="Hard-won advice.")
    page = tool_url("reset", "add_numbers")
    assert page in browser.get(tool_url("change", "add_numbers")).text
    for asked in (browser.get(page, {"confirmed": "yes"}), act(browser, "reset", "add_numbers")):
        assert "Hard-won advice." in asked.text and "This switches the tool on." in asked.text
    assert setting.get().enabled is False

    left_open = {"confirmed": browser.get(page).context["listed"]}
    setting.update(approval=True)
    asked = browser.post(page, left_open)
    assert "Nothing was reset" in asked.text and "Require approval" in asked.text
    assert setting.filter(enabled=False, approval=True).exists()
    sent = {"confirmed": asked.context["listed"]}
    assert browser.post(page, sent).url == tool_url("change", "add_numbers")
    assert names(browser, state="overridden") == []


def test_pins_and_approval_are_set_on_the_page_and_in_bulk(browser, declare):
    declare(lambda: 1, name="favourite", pinned=True)
    assert names(browser, state="pinned") == ["favourite"]
    browser.post(tool_url("change", "add_numbers"), {"pinned": "true", "approval": "on"})
    act(browser, "unpin", "favourite")
    act(browser, "pin", "name_note")
    act(browser, "require_approval", "write_note")
    assert names(browser, state="pinned") == ["add_numbers", "name_note"]
    assert names(browser, state="approval") == ["add_numbers", "write_note"]
    act(browser, "lift_approval", "write_note")
    assert names(browser, q='"needs approval"') == ["add_numbers"]


def test_staff_cannot_lift_the_approval_that_the_code_requires(browser, declare):
    declare(lambda: 1, name="risky", approval=True)
    assert names(browser, state="approval") == ["risky"]
    assert "staff cannot lift it" in browser.get(tool_url("change", "risky")).text
    assert said(act(browser, "lift_approval", "risky")) == [
        "The code requires approval for risky, and staff cannot lift that."
    ]
    assert names(browser, state="approval") == ["risky"]
