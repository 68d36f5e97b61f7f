"""The consent page: scopes, resources, accounts and errors."""

import io
import re
from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest
from django.core.management import call_command
from django.test import Client
from django.utils import timezone
from oauth2_provider.models import AccessToken, Application, Grant
from oauth2_provider.oauth2_backends import get_oauthlib_core

from mcp_tools.oauth.validators import Validator
from tests.oauth.flows import Agent, holding, works
from tests.oauth.test_sign_in import CALLBACK, decide

BOTH = "mcp:read mcp:write"


@pytest.fixture
def agent(clerk):
    return Agent.of(clerk)


def returned(response):
    return dict(parse_qsl(urlsplit(response["Location"]).query))


def test_the_user_chooses_between_reading_and_writing(agent):
    assert re.findall(r'name="access" value="(\w+)"( checked)?', agent.ask().text) == [
        ("read", ""),
        ("write", " checked"),
    ]
    reader, writer = agent.sign_in("read"), agent.sign_in("write")
    assert (reader["scope"], writer["scope"]) == ("mcp:read", BOTH)
    assert holding(reader).start("write_note", text="x").status == 403
    assert holding(writer).text("write_note", text="x")
    assert agent.sign_in("read", scope="mcp:write")["scope"] == "mcp:read"


def test_choosing_read_only_narrows_what_the_client_already_holds(agent, clerk, boss):
    assert "takes that back" not in agent.ask().text
    spent, code = agent.sign_in(scope="mcp:write"), agent.code()
    first = agent.refresh(spent)
    others = [Agent.of(clerk).sign_in(), Agent.of(boss, agent.client_id).sign_in()]
    assert "takes that back" in agent.ask().text
    decide(agent.browser, agent.ask(), access="read")  # Deny.
    agent.sign_in(scope="mcp:read")  # No choice is offered.
    assert holding(first).text("write_note", text="x")
    agent.code("read")
    assert works(first) and holding(first).start("write_note", text="x").status == 403
    later = [agent.refresh(spent), agent.refresh(first), agent.redeem(code)]
    assert [tokens["scope"] for tokens in later] == ["mcp:read"] * 3
    assert all(holding(tokens).text("write_note", text="x") for tokens in others)


@pytest.mark.parametrize("grant", ["code", "refresh"])
def test_read_only_holds_for_a_token_that_is_being_issued(agent, monkeypatch, grant):
    tokens, code, save = agent.sign_in(), agent.code(), Validator.save_bearer_token

    def save_after_the_choice(*args):
        agent.code("read")
        save(*args)

    monkeypatch.setattr(Validator, "save_bearer_token", save_after_the_choice)
    tokens = agent.redeem(code) if grant == "code" else agent.refresh(tokens)
    assert tokens["scope"] == "mcp:read"
    assert holding(tokens).start("write_note", text="x").status == 403


@pytest.mark.parametrize("has_middleware", [True, False])
@pytest.mark.parametrize("button", ["allow", "switch_account", "withdraw"])
def test_a_page_from_before_a_change_of_account_says_so(
    agent, clerk, boss, settings, has_middleware, button
):
    if not has_middleware:
        settings.MIDDLEWARE = [each for each in settings.MIDDLEWARE if "csrf" not in each]
    agent.sign_in()
    agent.browser = browser = Client(enforce_csrf_checks=True)
    browser.force_login(clerk)
    page = browser.get("/connected-apps/") if button == "withdraw" else agent.ask()
    url = page.wsgi_request.get_full_path()
    form = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text))
    login = {"username": boss.email, "password": "boss"}
    browser.post("/login/", {**login, "csrfmiddlewaretoken": form["csrfmiddlewaretoken"]})
    refusal = browser.post(url, {**form, button: "true"})
    assert refusal.status_code == 403 and "switched account" in refusal.text
    assert not Grant.objects.exists() and boss.email in browser.get(url).text


def test_a_client_gets_no_more_than_it_asked_for(agent):
    assert 'name="access"' not in agent.ask(scope="mcp:read").text
    assert agent.sign_in("write", scope="mcp:read")["scope"] == "mcp:read"


def test_a_projects_own_consent_template_needs_only_the_hidden_fields(agent, settings, tmp_path):
    (tmp_path / "mcp_tools").mkdir()
    (tmp_path / "mcp_tools/consent.html").write_text(
        '{% extends "mcp_tools/oauth_base.html" %}{% block content %}{{ error.description }}'
        "{{ scopes_descriptions|join:'+' }}"
        "{% for field in form.hidden_fields %}{{ field }}{% endfor %}{% endblock %}"
    )
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    page = agent.ask()
    assert "change nothing+Make changes" in page.text
    form = dict(re.findall(r'name="(\w+)" value="([^"]*)"', page.text))
    code = returned(agent.browser.post("/oauth/authorize/", {**form, "allow": "true"}))["code"]
    assert agent.redeem(code)["scope"] == BOTH
    assert "has not registered" in agent.ask(redirect_uri="https://stranger.example/").text


@pytest.mark.parametrize(
    "asked, granted",
    [
        (None, BOTH),
        ("", BOTH),
        (" ", BOTH),
        ("offline_access", BOTH),
        ("openid profile email", BOTH),
        ("mcp:read offline_access", "mcp:read"),
        ("mcp:read,offline_access", "mcp:read"),
        (" mcp:read  mcp:write mcp:read", BOTH),
    ],
)
def test_scopes_that_we_do_not_have_are_ignored(agent, asked, granted):
    assert agent.sign_in(scope=asked)["scope"] == granted


def test_a_client_that_staff_made_is_told_of_a_mistake_in_other_scopes(agent):
    Application.objects.update(registration_source="manual")
    assert agent.sign_in(scope="mcp:write offline_access")["scope"] == "mcp:write"
    assert agent.sign_in(scope="")["scope"] == "mcp:read"
    assert returned(agent.ask(scope="invoices"))["error"] == "invalid_scope"


@pytest.mark.parametrize("source", ["dcr", "manual"])
@pytest.mark.parametrize("resource", [None, ""])
def test_with_no_resource_a_token_is_for_the_endpoints_alone(agent, rf, source, resource):
    Application.objects.update(registration_source=source)
    assert "http://testserver/staff/mcp" in agent.ask(resource=resource).text
    tokens = agent.refresh(agent.sign_in(resource=resource))
    assert all(works(tokens, path) for path in ("/mcp", "/mcp/", "/staff/mcp"))
    for path in ("/api/", "/mcp/reports/"):
        request = rf.get(path, headers={"Authorization": f"Bearer {tokens['access_token']}"})
        assert not get_oauthlib_core().verify_request(request, scopes=[])[0]


@pytest.mark.parametrize("first", [None, "http://testserver/mcp", "HTTP://TestServer:80/mcp/"])
@pytest.mark.parametrize("then", ["http://testserver/mcp", "http://testserver/mcp/"])
def test_a_resource_may_be_spelled_anew_at_each_step(agent, first, then):
    tokens = agent.redeem(agent.code(resource=first), resource=then)
    tokens = agent.refresh(tokens, resource="http://testserver/mcp/")
    assert works(tokens) and not works(tokens, "/staff/mcp")


@pytest.mark.parametrize(
    "resource",
    [
        "https://elsewhere.example/mcp",
        "http://localhost/mcp",
        "http://testserver:81/mcp",
        "https://testserver/mcp",
        "http://testserver",
        "http://testserver/api/",
        "http://testserver/mcp/more",
        "http://testserver/mcp?x=1",
        "http://testserver/mcp#part",
        "http://user@testserver/mcp",
        "http://[",
        "/mcp",
        ["http://testserver/mcp", "https://elsewhere.example/mcp"],
    ],
    ids=str,
)
def test_a_foreign_resource_is_refused_before_consent_and_after(agent, resource):
    refusal = returned(agent.ask(resource=resource))
    assert (refusal["error"], refusal["state"]) == ("invalid_target", "s")
    tampered = decide(agent.browser, agent.ask(), allow="true", resource=resource)
    assert tampered["error"] == "invalid_target" and not Grant.objects.exists()
    assert agent.redeem(agent.code(resource=None), resource=resource)["error"] == "invalid_target"


def test_a_site_that_names_its_issuer_may_serve_on_another_of_its_hosts(agent, configure):
    configure(AUTHORIZATION_SERVERS=["http://testserver"])
    assert agent.ask(resource="http://localhost/mcp").status_code == 200
    assert returned(agent.ask(resource="http://elsewhere/mcp"))["error"] == "invalid_target"


def test_switching_account_returns_to_the_same_request(agent, clerk, boss):
    page = agent.ask()
    url = page.wsgi_request.get_full_path()
    assert clerk.email in page.text and 'href="/connected-apps/"' in page.text
    strict = Client(enforce_csrf_checks=True)
    strict.force_login(clerk)
    assert strict.post(url, {"switch_account": ""}).status_code == 403
    login = agent.browser.post(url, {"switch_account": ""})
    assert login.url.startswith("/login/") and returned(login)["next"] == url
    assert agent.ask().status_code == 302
    page = agent.browser.post(login.url, {"username": boss.email, "password": "boss"}, follow=True)
    agent.redeem(decide(agent.browser, page, allow="true")["code"])
    assert AccessToken.objects.get(scope=BOTH).user == boss


def test_after_cleanup_the_page_says_how_to_register_again(agent):
    Application.objects.update(created=timezone.now() - timedelta(days=8))
    call_command("mcp", "cleanup", stdout=io.StringIO())
    page = agent.ask()
    assert page.status_code == 400 and "remove the server and add it again" in page.text


@pytest.mark.parametrize(
    "query, words",
    [
        ({"client_id": ""}, "names no application"),
        ({"client_id": "a\0b"}, "does not know the application"),
        ({"redirect_uri": "nonsense"}, "not a valid one"),
        ({"redirect_uri": CALLBACK}, "has not registered"),
        ({"redirect_uri": "https://agent.example:99999/"}, "has not registered"),
        ({"response_type": "token"}, "not allowed to sign in this way"),
        ({"response_type": "nonsense"}, "does not offer"),
        ({"resource": "https://elsewhere.example/"}, "Check the server"),
        ({"code_challenge": None}, "Code challenge required"),
        ({"state": ["a", "b"]}, "Duplicate state"),
        ({"prompt": "create"}, "create an account"),
    ],
    ids=ascii,
)
def test_every_error_page_says_what_went_wrong(clerk, query, words):
    target = "https://agent.example/"
    agent = Agent.of(clerk, redirect_uris=[target])
    query = {"redirect_uri": target, **query}
    agent.client_id = query.pop("client_id", agent.client_id)
    page = agent.ask(**query)
    assert page.status_code == 400 and words in page.text


@pytest.mark.parametrize("target", ["http://localhost:99999/callback", "http://[/"])
def test_a_redirect_uri_that_cannot_be_parsed_is_refused_in_the_form_too(agent, target):
    form = {k: v for k, v in agent.ask().context["form"].initial.items() if v}
    for decision in ({}, {"allow": "true"}):
        sent = {**form, "redirect_uri": target, **decision}
        assert agent.browser.post("/oauth/authorize/", sent).status_code == 400


def test_a_stray_percent_sign_is_only_text(agent):
    url = agent.ask(state=None).wsgi_request.get_full_path()
    page = agent.browser.get(f"{url}&state=100%+")
    assert decide(agent.browser, page, allow="true")["state"] == "100% "


def test_a_value_too_long_to_store_is_refused_in_words(agent):
    form = {k: v for k, v in agent.ask().context["form"].initial.items() if v}
    page = agent.browser.post("/oauth/authorize/", {**form, "allow": "true", "nonce": "n" * 256})
    assert page.status_code == 400 and "too long" in page.text
