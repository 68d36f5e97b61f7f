import html
import io
import re
from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.core.management import call_command
from django.utils import timezone
from oauth2_provider.models import AccessToken as OAuthToken
from oauth2_provider.models import Application

from mcp_tools.database import Locked
from mcp_tools.models import AccessToken, Session
from tests.admin.conftest import tool_url, url
from tests.support.http import SESSION

ADD = url("accesstoken_add")


def hidden(page):
    fields = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text)
    return {name: html.unescape(value) for name, value in fields}


def found(browser, model, search):
    return list(browser.get(url(f"{model}_changelist"), {"q": search}).context["cl"].result_list)


@pytest.fixture
def token(clerk):
    return AccessToken.objects.issue(clerk, "Café till")[0]


def test_a_stale_form_saves_only_what_was_changed_in_it(browser, token):
    page, expiry = url("accesstoken_change", token.pk), timezone.now() + timedelta(1)
    form = hidden(browser.get(page))
    AccessToken.objects.update(read_only=True, tools=["add_numbers"], expires_at=expiry)
    form = hidden(browser.post(page, form | {"name": ""}))  # It stays stale through an error.
    assert browser.post(page, form | {"name": "Renamed"}).status_code == 302
    row = AccessToken.objects.values_list("name", "read_only", "tools", "expires_at").get()
    assert row == ("Renamed", True, ["add_numbers"], expiry)
    assert LogEntry.objects.get().get_change_message() == "Changed Name."
    browser.post(page, hidden(browser.get(page)) | {"name": "Renamed"})
    assert AccessToken.objects.values_list("read_only", "tools", "expires_at").get() == (
        False,
        [],
        None,
    )


def test_two_edits_of_one_field_are_pointed_out(browser, token):
    page, edit = url("accesstoken_change", token.pk), {"name": token.name, "tools": "write_note"}
    form = hidden(browser.get(page))
    AccessToken.objects.update(tools=["add_numbers"])
    warned = browser.post(page, form | edit)
    assert "Someone else" in warned.text and AccessToken.objects.get().tools == ["add_numbers"]
    browser.post(page, hidden(warned) | edit)
    assert AccessToken.objects.get().tools == ["write_note"]


def test_an_expiry_in_the_hour_that_clocks_repeat_can_stay(browser, token, settings):
    settings.TIME_ZONE, expiry = "Europe/Berlin", datetime(2027, 10, 31, 0, 30, tzinfo=UTC)
    AccessToken.objects.update(expires_at=expiry)
    page, edit = url("accesstoken_change", token.pk), {"name": "New", "expires_at_0": "2027-10-31"}
    form = hidden(browser.get(page)) | edit
    assert "ambiguous" in browser.post(page, form | {"expires_at_1": "02:31:00"}).text
    browser.post(page, form | {"expires_at_1": "02:30:00"})
    assert AccessToken.objects.values_list("name", "expires_at").get() == ("New", expiry)


def test_a_form_sent_twice_issues_one_token(browser, boss):
    form = hidden(browser.get(ADD)) | {"user": boss.pk, "name": "CI"}
    first, again = browser.post(ADD, form), browser.post(ADD, form, follow=True)
    assert "Copy the token" in first.text and "issued already" in again.text
    assert not re.search(r"mcp_[\w-]{43}", again.text)
    assert (AccessToken.objects.count(), LogEntry.objects.count()) == (1, 1)
    assert "Copy the token" in browser.post(ADD, form | hidden(browser.get(ADD))).text


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "Asia/Tokyo"])
@pytest.mark.parametrize(
    "day, said",
    [("0001-01-01", "has passed"), ("2020-01-01", "has passed"), ("9999-12-31", "100 years")],
)
def test_an_impossible_expiry_is_refused(browser, boss, settings, zone, day, said):
    settings.TIME_ZONE = zone
    for time in ("00:00:00", "23:59:59"):
        form = {"user": boss.pk, "name": "CI", "expires_at_0": day, "expires_at_1": time}
        assert said in browser.post(ADD, form).text
    assert not AccessToken.objects.exists()


def test_a_stored_expiry_in_the_year_9999_is_shown_as_never(browser, boss, settings):
    settings.TIME_ZONE, end = "Asia/Tokyo", datetime(9999, 12, 31, 23, tzinfo=UTC)
    page = url("accesstoken_change", AccessToken.objects.issue(boss, "CI", expires_at=end)[0].pk)
    assert "Never" in browser.get(url("accesstoken_changelist")).text
    browser.post(page, hidden(browser.get(page)) | {"name": "Renamed"})
    assert AccessToken.objects.values_list("name", "expires_at").get() == ("Renamed", end)


@pytest.mark.parametrize(
    "limits, said",
    [
        ({}, None),
        ({"tools": ["add_numbers"], "read_only": "on"}, None),
        (
            {"tools": ["write_note"], "read_only": "on"},
            "no tool. write_note: The token is read-only.",
        ),
        ({"tools": ["delete_notes"]}, "no tool. delete_notes: The user lacks permission."),
        ({"tools": ["add_numbers", "delete_notes"]}, "some of its tools. delete_notes: The user"),
    ],
)
def test_a_token_that_can_call_nothing_comes_with_a_warning(browser, clerk, limits, said):
    page = browser.post(ADD, {"user": clerk.pk, "name": "CI", **limits}).text
    assert "Copy the token" in page and (said in page if said else "This token can" not in page)


def test_a_tokens_page_says_when_it_can_no_longer_call_anything(browser, boss):
    token, _secret = AccessToken.objects.issue(boss, "CI", tools=["add_numbers"])
    page = url("accesstoken_change", token.pk)
    assert "This token can" not in browser.get(page).text
    browser.post(tool_url("switch", "add_numbers"), {"switch": "off"})
    assert "can call no tool. add_numbers: The tool is disabled." in browser.get(page).text


@pytest.mark.parametrize(
    "limits, state",
    [
        ({}, "Active"),
        ({"tools": ["add_numbers", "delete_notes"]}, "Active"),
        ({"tools": ["write_note"], "read_only": True}, "No usable tools"),
        ({"tools": ["retired"]}, "No usable tools"),
    ],
)
def test_the_list_calls_a_token_active_only_if_it_allows_a_tool(browser, clerk, limits, state):
    AccessToken.objects.issue(clerk, "CI", **limits)
    assert f">{state}</span>" in browser.get(url("accesstoken_changelist")).text


def test_no_token_is_active_while_every_tool_is_off(browser, token):
    call_command("mcp", "disable", "*", "staff:*", stdout=io.StringIO())
    assert ">No usable tools</span>" in browser.get(url("accesstoken_changelist")).text


def test_the_command_warns_too_and_prints_only_the_token(clerk):
    out, err = io.StringIO(), io.StringIO()
    call_command(
        "mcp", "token", clerk.email, "--read-only", "--tool=write_note", stdout=out, stderr=err
    )
    assert re.fullmatch(r"mcp_\S+\n", out.getvalue()) and "can call no tool" in err.getvalue()


def test_revoking_from_the_tokens_page(browser, become, token):
    page, revoke = url("accesstoken_change", token.pk), url("accesstoken_revoke", token.pk)
    become("view_accesstoken")
    assert revoke not in browser.get(page).text and browser.post(revoke).status_code == 403
    become("change_accesstoken")
    assert revoke in browser.get(page).text and "cannot be undone" in browser.get(revoke).text
    assert not AccessToken.objects.get().revoked_at
    assert "Revoked 1 token" in browser.post(revoke, follow=True).text
    assert revoke not in browser.post(revoke, follow=True).text and LogEntry.objects.count() == 1
    assert AccessToken.objects.get().revoked_at
    assert browser.post(url("accesstoken_revoke", "x")).status_code == 404


def test_a_database_that_stays_locked_is_reported(browser, token, monkeypatch):
    def give_up(self):
        raise Locked

    monkeypatch.setattr(AccessToken, "revoke", give_up)
    page = browser.post(url("accesstoken_revoke", token.pk), follow=True)
    assert "Nothing was changed" in page.text


def test_tokens_are_found_by_what_the_list_shows(browser, clerk, token):
    other, secret = AccessToken.objects.issue(clerk, "till two")
    assert found(browser, "accesstoken", '"CAFÉ till"') == [token]
    for search in (secret, other.preview, f"{other.preview}…"):
        assert found(browser, "accesstoken", search) == [other]
    assert "Café till" in browser.get(url("connectedapp_changelist"), {"q": "clerk CAFÉ"}).text


def test_a_session_names_its_token_or_client(browser, http, clerk):
    http.on(SESSION), http.on(SESSION)
    ours, theirs = Session.objects.order_by("pk")
    client = Application.objects.create(name="ChatGPT")
    OAuthToken.objects.create(user=clerk, application=client, token="t", expires=timezone.now())
    Session.objects.filter(pk=theirs.pk).update(credential=f"client-{client.pk}")
    link = f'<a href="{url("accesstoken_change", AccessToken.objects.get().pk)}">laptop</a>'
    assert link in browser.get(url("session_change", ours.pk)).text
    assert "ChatGPT" in browser.get(url("session_changelist")).text
    assert found(browser, "session", "laptop") == [ours]
    assert found(browser, "session", "chatgpt") == [theirs]


def test_a_new_token_comes_with_no_command_that_ignores_it(browser, clerk):
    page = browser.post(url("accesstoken_add"), {"user": clerk.pk, "name": "Theirs"}).text
    assert "claude mcp add" in page and "claude-desktop" not in page


def test_a_tokens_ticked_tools_come_first(browser, boss):
    token, _secret = AccessToken.objects.issue(boss, "Narrow", tools=["write_note"])
    form = browser.get(url("accesstoken_change", token.pk)).context["adminform"].form
    assert form.fields["tools"].choices[0] == ("write_note", "write_note")
