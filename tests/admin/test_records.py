"""The audit log, overview, sessions and tokens."""

import re
from datetime import timedelta
from html import unescape

import pytest
from django.contrib.admin.models import LogEntry
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from mcp_tools.models import AccessToken, Session, ToolCall, ToolSetting
from tests.admin.conftest import tool_url, url
from tests.site.desk.models import Member
from tests.support.http import SESSION

LISTS = [
    f"{name}_changelist"
    for name in ("toolsetting", "toolcall", "overview", "session", "accesstoken")
]


def test_the_audit_log_is_searchable_and_read_only(browser, http):
    def found(**query):
        return [
            row.tool
            for row in browser.get(url("toolcall_changelist"), query).context["cl"].result_list
        ]

    http.call("add_numbers", a=8675309)
    row = ToolCall.objects.create(tool="other", reference="abc123abc123", client="Cursor")
    assert found(q="ABC123") == found(q=" abc123abc123") == found(q="cursor") == ["other"]
    assert found(q="clerk laptop") == found(q="8675309", tool="add_numbers") == ["add_numbers"]
    for page in (
        url("toolcall_change", row.pk),
        url("toolcall_delete", row.pk),
        url("toolcall_add"),
    ):
        assert browser.post(page, {"post": "yes"}).status_code == 403


def test_the_overview_counts_by_day_and_ranks_tools(browser, monkeypatch):
    now = timezone.localtime()
    monkeypatch.setattr(timezone, "now", lambda: now)  # Or midnight could come meanwhile.
    yesterday = now.replace(hour=0, minute=0, second=0) - timedelta(minutes=1)
    ToolCall.objects.bulk_create(
        [
            *(ToolCall(tool="busy", outcome="ok", duration_ms=1, started_at=now) for _ in range(3)),
            ToolCall(tool="slow", outcome="ok", duration_ms=900, started_at=yesterday),
            ToolCall(tool="frail", outcome="error", duration_ms=2, started_at=yesterday),
            ToolCall(tool="old", outcome="error", started_at=now - timedelta(days=20)),
        ]
    )
    response = browser.get(url("overview_changelist"))
    days = [(day.calls, day.errors) for day, *_ in response.context["bars"]]
    assert days == [(0, 0)] * 12 + [(2, 1), (3, 0)]
    assert [response.context[name][0].tool for name in ("busiest", "slowest", "failing")] == [
        "busy",
        "slow",
        "frail",
    ]
    assert "http://testserver/staff/mcp" in response.text


def test_each_call_counts_once_in_the_figures(browser, http):
    asked = http.call("name_note")
    declined = {key: {"action": "decline"} for key in asked["inputRequests"]}
    retry = {"requestState": asked["requestState"], "inputResponses": declined}
    http.result("tools/call", {"name": "name_note", **retry})
    http.call("name_note")
    ToolCall.objects.create(tool="name_note", outcome="ok")
    ToolCall.objects.create(tool="name_note", outcome="rehearsed")
    ToolCall.objects.create(outcome="denied", detail="The token was revoked.")
    figures = browser.get(url("overview_changelist")).context
    assert (figures["calls"], figures["errors"]) == (3, 0)
    assert [(tool.tool, tool.calls) for tool in figures["busiest"]] == [("name_note", 3)]


def test_denied_calls_dilute_no_figure_and_each_link_lists_what_was_counted(browser):
    def listed(link):
        return sorted(call.outcome for call in browser.get(link).context["cl"].result_list)

    ToolCall.objects.bulk_create(
        [
            *(ToolCall(tool="frail", outcome=each, duration_ms=100) for each in ("ok", "error")),
            *(ToolCall(tool="frail", outcome="denied") for _ in range(3)),
            ToolCall(tool="frail", outcome="error", started_at=timezone.now() - timedelta(20)),
            ToolCall(tool="frail", registry="staff", outcome="rehearsed"),
        ]
    )
    page = browser.get(url("overview_changelist"))
    (usage,) = page.context["failing"]
    assert (usage.calls, usage.error_percent, usage.mean_ms) == (2, 50, 100)
    links = map(unescape, re.findall(r'href="([^"]*outcome__in[^"]*)"', page.text))
    both = ["error", "ok"]
    assert list(map(listed, links)) == [["error"], ["denied"] * 3, both, both, ["error"]]
    failed = browser.get(page.context["failing_url"]).text
    marked = re.findall(r'<li class="selected">\s*<a href="([^"]*)">(\w+)<', failed)
    assert [label for _link, label in marked] == ["Error", "Invalid"]
    assert listed(url("toolcall_changelist") + unescape(marked[1][0])) == []


@pytest.mark.parametrize("model", [AccessToken, Session])
def test_a_token_and_a_session_link_to_their_calls(browser, become, http, model):
    http.on(SESSION).call("add_numbers", a=1)
    ToolCall.objects.create(tool="another", outcome="ok")
    name = model._meta.model_name
    pages = [url(f"{name}_changelist"), url(f"{name}_change", model.objects.get().pk)]
    for page in pages:
        (link,) = re.findall(r'href="([^"]*toolcall/\?[^"]*)"', browser.get(page).text)
        calls = browser.get(unescape(link)).context["cl"].result_list
        assert [call.tool for call in calls] == ["add_numbers"]
    become(f"view_{name}")
    assert not any("toolcall/?" in browser.get(page).text for page in pages)


HUGE = "9" * 30


@pytest.mark.parametrize(
    "page, query",
    [
        ("accesstoken", f"user={HUGE}"),
        ("toolcall", f"token__in=1,{HUGE}"),
        ("toolcall", "started_at__gte=0001-01-01T00:00%2B14:00"),
        ("session", "revision__regex=("),
        ("toolsetting", f"pk__in={HUGE}"),
        ("accesstoken", "tools__contains=x"),
        ("storedcall", "status=%00"),
    ],
)
def test_a_filter_that_no_database_could_take_is_refused(browser, page, query):
    response = browser.get(f"{url(f'{page}_changelist')}?{query}", follow=True)
    assert "That filter cannot be used" in response.text


def test_odd_values_in_a_link_or_a_form_fail_no_page(browser):
    add, tokens = url("accesstoken_add"), url("accesstoken_changelist")
    for value in (HUGE, "x", "\0"):
        assert browser.get(add, {"user": value, "expires_at": value}).status_code == 200
        assert "errornote" in browser.post(add, {"user": value, "name": "Mine"}).text
        assert browser.get(url("accesstoken_change", value)).status_code == 302
        sent = {"action": "revoke", "_selected_action": value}
        assert "Nothing was changed" in browser.post(tokens, sent, follow=True).text


def test_ending_a_session(browser, http):
    client = http.on(SESSION)
    assert "clerk@example.com" in browser.get(url("session_changelist"), {"q": "clerk"}).text
    browser.post(
        url("session_changelist"), {"action": "end", "_selected_action": Session.objects.get().pk}
    )
    assert client.send("ping").status == 404 and LogEntry.objects.get().is_deletion()


def test_a_token_is_shown_once_keeps_its_limits_and_can_be_revoked(browser, http, boss):
    form = {
        "user": boss.pk,
        "name": "CI",
        "tools": ["add_numbers", "write_note"],
        "read_only": "on",
    }
    response = browser.post(url("accesstoken_add"), form)
    secret = re.search(r"mcp_[\w-]{43}", response.text)[0]
    token, client = AccessToken.objects.get(name="CI"), http.but(token=secret)
    assert "no-store" in response["Cache-Control"] and list(client.tools()) == ["add_numbers"]
    assert secret not in browser.get(url("accesstoken_change", token.pk)).text
    browser.post(url("accesstoken_changelist"), {"action": "revoke", "_selected_action": token.pk})
    assert client.send("tools/list").status == 401
    assert LogEntry.objects.latest("pk").change_message == "Revoked."


def test_other_staff_issue_and_edit_only_their_own_tokens(browser, become, boss):
    bosses = AccessToken.objects.issue(boss, "boss", read_only=True)[0]
    member = become("add_accesstoken", "change_accesstoken")
    browser.post(url("accesstoken_add"), {"user": boss.pk, "name": "mine"})
    mine = AccessToken.objects.get(name="mine")
    browser.post(url("accesstoken_change", mine.pk), {"user": boss.pk, "name": "renamed"})
    assert AccessToken.objects.get(name="renamed").user == member
    assert browser.post(url("accesstoken_change", bosses.pk), {"name": "boss"}).status_code == 403


def test_markup_shows_as_text_everywhere(browser, http, clerk):
    markup = "<script>alert(1)</script>"
    client = http.but(name=markup, token=AccessToken.objects.issue(clerk, markup)[1]).on(SESSION)
    client.call("draw_picture", **{markup: markup})
    client.send("tools/call", {"name": markup})
    ToolSetting.objects.update(title=markup, guidance=markup)
    pages = [
        *map(url, LISTS),
        *(url("toolcall_change", row.pk) for row in ToolCall.objects.all()),
        url("session_change", Session.objects.get().pk),
        tool_url("change", "draw_picture"),
    ]
    responses = [browser.get(page) for page in pages]
    responses += [
        browser.post(tool_url("try", name), {"understood": "on"})
        for name in ("draw_picture", "name_note")
    ]
    for response in responses:
        assert "&lt;" in response.text, response.request
        assert not re.search("<script>|<img src=x|<u>|<em>|<b>name|<i>", response.text)


@pytest.mark.parametrize("page", [*LISTS, "accesstoken_add"])
def test_query_counts_do_not_grow(browser, http, declare, page):
    def count(rows):
        for _ in range(rows):
            name = f"more{Member.objects.count()}"
            declare(lambda: 1, name=name)
            token = AccessToken.objects.issue(Member.objects.make(name), name)[1]
            http.but(token=token).on(SESSION).call(name)
        browser.get(url(page))
        with CaptureQueriesContext(connection) as queries:
            assert browser.get(url(page)).status_code == 200
        return len(queries)

    assert count(1) == count(8)
