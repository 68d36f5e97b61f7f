"""Clients that staff made, on a site that has an API and scopes of its own."""

import pytest
from django.contrib.auth.views import LoginView
from django.core.checks import run_checks
from django.http import HttpResponse
from django.test import Client, RequestFactory
from django.urls import include, path, reverse
from oauth2_provider.models import Application, Grant
from oauth2_provider.oauth2_backends import get_oauthlib_core

from mcp_tools.oauth import keep_opener
from tests.oauth.conftest import issue
from tests.oauth.flows import Agent, works
from tests.oauth.test_connected_apps import ADMIN, PAGE, key_of, listed, signed_in
from tests.oauth.test_sign_in import CALLBACK
from tests.test_command import mcp

SCOPES = {"orders": "Read your orders", "billing": "Pay with your card"}


@pytest.fixture
def agent(clerk, settings):
    toolkit = settings.OAUTH2_PROVIDER
    settings.OAUTH2_PROVIDER = {**toolkit, "SCOPES": toolkit["SCOPES"] | SCOPES}
    agent = Agent.of(clerk)
    Application.objects.update(registration_source="manual")
    return agent


def opens_orders(tokens, host="testserver"):
    headers = {"Authorization": f"Bearer {tokens['access_token']}", "Host": host}
    request = RequestFactory().get("/api/orders", headers=headers)
    return get_oauthlib_core().verify_request(request, scopes=["orders"])[0]


def test_a_client_with_no_mcp_scope_is_listed_and_can_be_withdrawn(agent, clerk):
    code = agent.code(scope="orders billing", resource=None)
    assert [app.access for app in listed(clerk)] == ["Pay with your card; Read your orders"]
    tokens = agent.redeem(code)
    assert "Read your orders" in mcp("tokens") and opens_orders(tokens, "localhost")
    agent.browser.post(PAGE, {"withdraw": key_of(agent)})
    assert not opens_orders(tokens) and agent.refresh(tokens) == {"error": "invalid_grant"}


def test_an_entry_names_every_scope_that_withdrawing_ends(agent, clerk, boss):
    agent.sign_in(scope="orders", resource=None)
    agent.sign_in(scope="billing mcp:read")
    issue(clerk, application=Application.objects.get(), scope="retired")
    access = "Pay with your card; Read your orders; retired; MCP tools: Read only"
    for text in (agent.browser.get(PAGE).text, signed_in(boss).get(ADMIN).text, mcp("tokens")):
        assert access in text


def test_withdrawing_tokens_of_no_client_leaves_those_that_were_not_listed(agent, clerk):
    issue(clerk)
    own = {"access_token": issue(clerk, scope="orders", resource=[]).token}
    mcp("revoke", clerk.email, "--all")
    assert not listed(clerk) and opens_orders(own)


@pytest.mark.parametrize("resource", [None, "http://testserver/mcp"])
def test_both_kinds_of_scope_in_one_token_work(agent, resource):
    repeated = {"resource": resource} if resource else {}
    tokens = agent.redeem(agent.code(scope="orders mcp:write", resource=resource), **repeated)
    assert works(tokens) and opens_orders(tokens)
    tokens = agent.refresh(tokens, **repeated)
    assert works(tokens) and opens_orders(tokens) and not opens_orders(tokens, "localhost")
    assert works(tokens, "/staff/mcp") is (resource is None)


def test_mcp_scopes_are_not_offered_for_another_api(agent):
    query = {"scope": "orders mcp:write", "resource": "http://testserver/api/"}
    assert "Read and write" not in agent.ask(**query).text
    tokens = agent.sign_in("read", **query)
    assert tokens["scope"] == "orders" and opens_orders(tokens) and not works(tokens)


def test_a_client_that_skips_consent_is_shown_as_able_to_come_back(agent, clerk, boss):
    agent.sign_in()
    assert "without asking" not in agent.browser.get(PAGE).text
    Application.objects.update(skip_authorization=True)
    assert "without asking" in agent.browser.get(PAGE).text
    assert "without asking" in signed_in(boss).get(ADMIN).text
    assert "without asking" in mcp("revoke", clerk.email, key_of(agent))
    assert "code=" in agent.ask(prompt="none")["Location"]


def test_any_other_client_needs_a_new_consent_after_a_withdrawal(agent, clerk):
    agent.sign_in()
    mcp("revoke", clerk.email, "--all")
    assert "code=" not in agent.ask(prompt="none").get("Location", "")
    assert not Grant.objects.exists()


def test_a_scheme_that_the_site_does_not_allow_is_refused_before_consent(agent):
    form = {k: v for k, v in agent.ask().context["form"].initial.items() if v}
    form["redirect_uri"] = target = "myapp://cb"
    Application.objects.update(redirect_uris=target)
    pages = [
        agent.ask(redirect_uri=None),
        agent.ask(redirect_uri=target),
        agent.ask(redirect_uri=target, code_challenge=None),
        agent.browser.post("/oauth/authorize/", form),
        agent.browser.post("/oauth/authorize/", {**form, "allow": "true"}),
    ]
    assert all(page.status_code == 400 and "cannot go on" in page.text for page in pages)
    assert "this site does not allow" in pages[1].text and not Grant.objects.exists()
    Application.objects.update(redirect_uris=f"{target} {CALLBACK}")
    assert works(agent.sign_in())


def test_keep_opener_covers_every_page_of_an_include(settings, db):
    async def second_factor(request):
        return HttpResponse()

    login = LoginView.as_view(template_name="mcp_tools/login.html")
    nested = include(([path("code/", second_factor, name="code")], "mfa"))
    pages = [path("login/", login, name="login"), path("mfa/", nested)]

    class Routes:
        urlpatterns = [
            path("", include("mcp_tools.oauth.urls")),
            path("accounts/", keep_opener(include(pages))),
            path("plain/", second_factor),
        ]

    settings.ROOT_URLCONF, settings.LOGIN_URL = Routes, "login"
    urls = [reverse("login"), reverse("mfa:code"), "/plain/"]
    policies = [Client().get(url)["Cross-Origin-Opener-Policy"] for url in urls]
    assert policies == ["unsafe-none", "unsafe-none", "same-origin"]
    assert "mcp_tools.W022" not in [problem.id for problem in run_checks(tags=["mcp_tools"])]
