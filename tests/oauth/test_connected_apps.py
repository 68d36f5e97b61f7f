"""Seeing and withdrawing what is connected: the user's page, the admin and the command."""

import re
import subprocess
import sys
from datetime import timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission
from django.core.management import CommandError
from django.test import Client
from django.utils import timezone
from oauth2_provider import models as toolkit

from mcp_tools.models import AccessToken, Session
from tests.oauth.conftest import issue
from tests.oauth.flows import Agent, holding, works
from tests.oauth.test_sign_in import register
from tests.site.desk.models import Member
from tests.support.http import SESSION, InProcess
from tests.test_command import mcp

PAGE, ADMIN = "/connected-apps/", "/admin/mcp_tools/connectedapp/"


def signed_in(user, **options):
    browser = Client(**options)
    browser.force_login(user)
    return browser


def listed(user):
    return signed_in(user).get(PAGE).context["apps"]


def key_of(agent):
    return f"client-{toolkit.Application.objects.get(client_id=agent.client_id).pk}"


@pytest.fixture(params=["page", "admin", "command"])
def withdraw(request, boss):
    def withdraw(user, key):
        if request.param == "page":
            assert signed_in(user).post(PAGE, {"withdraw": key}).status_code == 302
        elif request.param == "admin":
            signed_in(boss).post(ADMIN, {"user": user.pk, "withdraw": key})
            assert "Withdrew" in LogEntry.objects.get(object_id=user.pk).change_message
        else:
            assert key in mcp("revoke", user.email, key)

    return withdraw


def test_withdrawing_a_client_ends_all_it_has_for_that_user_and_no_more(clerk, boss, withdraw):
    agent = Agent.of(clerk)
    first, stepped_up, code = agent.sign_in("read"), agent.sign_in(), agent.code()
    session = holding(first).on(SESSION)
    refreshed = agent.refresh(stepped_up)
    others = [Agent.of(clerk).sign_in(), Agent.of(boss, agent.client_id).sign_in()]
    other_sessions = [holding(tokens).on(SESSION) for tokens in others]
    assert len(listed(clerk)) == 2
    withdraw(clerk, key_of(agent))
    for tokens in (first, stepped_up, refreshed):
        assert not works(tokens) and agent.refresh(tokens) == {"error": "invalid_grant"}
    assert agent.redeem(code) == {"error": "invalid_grant"}
    assert len(listed(clerk)) == 1 and all(each.tools() for each in other_sessions)
    assert session.but(token=agent.sign_in()["access_token"]).send("tools/list").status == 404


def test_withdrawing_a_token_ends_its_sessions(clerk, http, withdraw):
    kept = InProcess(token=AccessToken.objects.issue(clerk, "kept")[1]).on(SESSION)
    ended = http.on(SESSION)
    withdraw(clerk, f"token-{AccessToken.objects.get(name='laptop').pk}")
    assert ended.send("tools/list").status == 401
    assert kept.tools() and Session.objects.count() == 1


def test_deleting_a_token_ends_its_sessions(http):
    http.on(SESSION)
    AccessToken.objects.all().delete()
    assert not Session.objects.exists()


def test_the_page_shows_what_acts_as_the_user_and_its_calls(clerk, http):
    agent = Agent.of(clerk)
    tokens = agent.sign_in("read")
    long_ago = timezone.now() - timedelta(days=40)
    toolkit.RefreshToken.objects.update(created=long_ago)
    tokens = agent.refresh(tokens)
    toolkit.AccessToken.objects.update(updated=long_ago)
    AccessToken.objects.update(read_only=True, tools=["add_numbers"])
    client, token = sorted(listed(clerk), key=lambda app: app.key)
    assert (client.access, client.since, client.last_used) == ("Read only", long_ago, long_ago)
    assert (token.access, token.last_used) == ("Read only, and only with add_numbers", None)
    holding(tokens).call("add_numbers", a="<i>")
    http.call("add_numbers", a=1)
    agent.code()
    assert all(timezone.now() - app.last_used < timedelta(hours=1) for app in listed(clerk))
    page = agent.browser.get(PAGE)
    assert [(call["app"], call["outcome"]) for call in page.context["calls"]] == [
        ("laptop", "OK"),
        ("<b>Agent</b>", "Invalid"),
    ]
    assert "Read and write" in page.text and "&lt;b&gt;Agent" in page.text
    assert "<b>Agent" not in page.text and "<i>" not in page.text


def test_only_what_can_still_act_is_listed(clerk):
    past = timezone.now() - timedelta(seconds=1)
    AccessToken.objects.issue(clerk, "revoked")[0].revoke()
    AccessToken.objects.issue(clerk, "expired", expires_at=past)
    register(signed_in(clerk), client_name="only registered")
    issue(clerk, scope="invoices")
    issue(clerk, expires=past)
    Agent.of(clerk, client_name="can refresh").sign_in()
    toolkit.AccessToken.objects.filter(application__name="can refresh").update(expires=past)
    Agent.of(clerk, client_name="has a code").code()
    assert [app.name for app in listed(clerk)] == ["has a code", "can refresh"]


def test_a_token_that_belongs_to_no_client_can_be_withdrawn(clerk, withdraw):
    tokens = {"access_token": issue(clerk).token}
    withdraw(clerk, listed(clerk)[0].key)
    assert not works(tokens)


def test_a_user_neither_sees_nor_withdraws_anothers(clerk, boss, http, client):
    tokens = Agent.of(clerk).sign_in()
    http.call("add_numbers", a=1)
    page = signed_in(boss).get(PAGE)
    assert not any(text in page.text for text in ("laptop", "Agent", "add_numbers"))
    for key in (*(app.key for app in listed(clerk)), "", "\0", "token-" + "9" * 30):
        assert signed_in(boss).post(PAGE, {"withdraw": key}).status_code == 404
        assert client.post(PAGE, {"withdraw": key}).url.startswith("/login/")
    assert works(tokens) and http.tools()


def test_the_page_guards_itself_without_middleware(clerk, http, settings):
    settings.MIDDLEWARE = [each for each in settings.MIDDLEWARE if "contrib" in each]
    browser = signed_in(clerk, enforce_csrf_checks=True)
    assert browser.post(PAGE, {"withdraw": listed(clerk)[0].key}).status_code == 403
    page = browser.get(PAGE)
    assert page["X-Frame-Options"] == "DENY" and "no-store" in page["Cache-Control"]


def test_users_issue_their_own_tokens_only_where_that_is_on(clerk, boss, configure):
    browser, form = signed_in(clerk), {"name": "Mine", "access": "read", "days": 30}
    assert "Issue a token" not in browser.get(PAGE).text
    assert browser.post(PAGE, form).status_code == 403
    configure(SELF_SERVICE_TOKENS=True)
    for bad in ({"name": " "}, {"name": "n" * 101}, {"days": 10**9}, {"access": ""}):
        assert browser.post(PAGE, form | bad).status_code == 400
    secret = re.search(r'"secret">(.+?)<', browser.post(PAGE, form | {"user": boss.pk}).text)[1]
    token = AccessToken.objects.get()
    assert token.user == clerk and (token.expires_at - timezone.now()).days == 29
    tools = InProcess(token=secret).tools()
    assert "add_numbers" in tools and "write_note" not in tools
    assert secret not in browser.get(PAGE).text


def test_sending_the_same_form_again_issues_no_second_token(clerk, configure):
    configure(SELF_SERVICE_TOKENS=True)
    browser = signed_in(clerk)

    def filled(page):
        hidden = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text))
        return {**hidden, "name": "Mine", "access": "read", "days": 30}

    form = filled(browser.get(PAGE))
    assert "can be seen" in browser.post(PAGE, form | {"name": "\u3164"}).text
    first, again = browser.post(PAGE, form), browser.post(PAGE, form)
    assert "issued already" in again.text and 'id="secret"' not in again.text
    assert AccessToken.objects.count() == 1
    assert 'id="secret"' in browser.post(PAGE, filled(first)).text


def test_the_page_extends_a_base_that_a_project_can_replace(clerk, settings, tmp_path):
    (tmp_path / "mcp_tools").mkdir()
    (tmp_path / "mcp_tools/base.html").write_text("Ours {% block content %}{% endblock %}")
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    assert re.match(r"Ours .*Nothing is connected", signed_in(clerk).get(PAGE).text, re.S)


def test_staff_need_the_permissions_of_tokens(clerk, http):
    staff = Member.objects.make("staff", is_staff=True)
    browser, form = signed_in(staff), {"user": clerk.pk, "withdraw": listed(clerk)[0].key}
    assert browser.get(ADMIN).status_code == 403
    staff.user_permissions.add(Permission.objects.get(**permission("view")))
    page = browser.get(ADMIN)
    assert "laptop" in page.text and "Withdraw" not in page.text
    assert browser.post(ADMIN, form).status_code == 403 and http.tools()
    staff.user_permissions.add(Permission.objects.get(**permission("change")))
    assert "no longer connected" in browser.post(ADMIN, {**form, "user": "x"}, follow=True).text
    assert "Withdrew" in browser.post(ADMIN, form, follow=True).text and not listed(clerk)


def permission(action):
    return {"codename": f"{action}_accesstoken", "content_type__app_label": "mcp_tools"}


def test_staff_search_and_page_through_everyone(clerk, boss, http, django_assert_max_num_queries):
    agent = Agent.of(clerk, client_name="Helper")
    agent.sign_in()
    for number in range(55):
        issue(
            Member.objects.make(f"user{number:02}"), application=toolkit.Application.objects.get()
        )
    browser = signed_in(boss)

    def names(**query):
        return [app.name for app in browser.get(ADMIN, query).context["apps"]]

    with django_assert_max_num_queries(12):
        assert len(names()) == 51
    assert len(names(p=2)) == 6 and names(q="LAP") == ["laptop"] and names(q="\0'") == []
    assert names(q="clerk") == ["Helper", "laptop"] and set(names(q=agent.client_id)) == {"Helper"}


def test_the_command_lists_and_takes_a_name_where_that_is_enough(clerk, boss):
    assert mcp("tokens") == "Nothing is connected.\n"
    AccessToken.objects.issue(boss, "two\nlines\x1b[2J")
    twins = [Agent.of(clerk, client_name="Twin") for _ in range(2)]
    tokens = [agent.sign_in("read") for agent in twins]
    AccessToken.objects.issue(clerk, "laptop")
    assert len(mcp("tokens").splitlines()) == 5 and r"two\nlines\u001b[2J" in mcp("tokens")
    assert re.search(rf"{key_of(twins[0])} .* Twin +Read only", mcp("tokens", clerk.email))
    assert "lines" not in mcp("tokens", clerk.email)
    for arguments, message in [
        (["Twin"], key_of(twins[0])),
        (["laptop", "nonsense"], "nothing connected as 'nonsense'"),
        ([], "--all"),
    ]:
        with pytest.raises(CommandError, match=message):
            mcp("revoke", clerk.email, *arguments)
    assert len(listed(clerk)) == 3
    mcp("revoke", clerk.email, "laptop", "--", twins[0].client_id)
    assert list(map(works, tokens)) == [False, True] and len(listed(clerk)) == 1
    Member.objects.filter(pk=clerk.pk).update(is_active=False)
    mcp("revoke", clerk.email, "--all")
    assert mcp("tokens", clerk.email) == "Nothing is connected.\n" and listed(boss)


@pytest.mark.parametrize("in_bulk", [False, True])
def test_a_superuser_deletes_a_client_that_is_in_use(clerk, boss, in_bulk):
    agent = Agent.of(clerk)
    tokens = agent.refresh(agent.sign_in())
    holding(tokens).on(SESSION)
    url, pk = "/admin/oauth2_provider/application/", toolkit.Application.objects.get().pk
    form = {"post": "yes", "action": "delete_selected", "_selected_action": pk}
    assert signed_in(boss).post(url if in_bulk else f"{url}{pk}/delete/", form).status_code == 302
    assert not (works(tokens) or toolkit.Application.objects.exists() or Session.objects.exists())


def test_half_of_a_pair_cannot_be_deleted(clerk, boss):
    Agent.of(clerk).sign_in()
    for model in (toolkit.AccessToken, toolkit.RefreshToken):
        url = f"/admin/oauth2_provider/{model._meta.model_name}/{model.objects.last().pk}/delete/"
        assert signed_in(boss).post(url, {"post": "yes"}).status_code == 403


def test_view_on_site_leads_staff_to_those_who_connected_a_client(clerk, boss):
    agent, browser = Agent.of(clerk), signed_in(boss)
    agent.sign_in()
    application = toolkit.Application.objects.get()
    page = browser.get(f"/admin/oauth2_provider/application/{application.pk}/change/")
    link = re.search(r'href="([^"]+)" class="viewsitelink"', page.text)[1]
    assert clerk.email in browser.get(link, follow=True).text
    assert agent.browser.get(application.get_absolute_url()).status_code == 404


def test_the_page_needs_no_toolkit():
    code = """
import sys, django
from django.conf import settings

sys.modules["oauth2_provider"] = None
apps = ["django.contrib.auth", "django.contrib.contenttypes", "mcp_tools"]
settings.configure(INSTALLED_APPS=apps, SECRET_KEY="x")
django.setup()
import mcp_tools.connected_apps.urls, mcp_tools.oauth.urls
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
