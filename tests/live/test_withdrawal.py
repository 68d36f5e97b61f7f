"""Refreshing and withdrawing while other things go on, across real workers."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx2
import pytest

from mcp_tools.calls.pipeline import RECHECK_AFTER
from tests.live.test_oauth import Person
from tests.oauth.conftest import AUTHENTICATORS
from tests.oauth.test_sign_in import CALLBACK, CHALLENGE, VERIFIER
from tests.support.http import SESSION, STATELESS, text_of


class Agent:
    """An OAuth client of the clerk's."""

    def __init__(self, server):
        self.server, self.person = server, Person()
        self.http = httpx2.Client(base_url=server.url, timeout=60, trust_env=False)
        metadata = {"redirect_uris": [CALLBACK], "token_endpoint_auth_method": "none"}
        self.registration = self.http.post("/oauth/register/", json=metadata).json()
        self.client_id = self.registration["client_id"]

    def sign_in(self):
        query = {
            "client_id": self.client_id,
            "response_type": "code",
            "code_challenge": CHALLENGE,
            "code_challenge_method": "S256",
        }
        asyncio.run(self.person.visit(f"{self.server.url}/oauth/authorize/?{urlencode(query)}"))
        code = dict(parse_qsl(urlsplit(self.person.returned_to).query))["code"]
        return self._token("authorization_code", code=code, code_verifier=VERIFIER).json()

    def refresh(self, tokens):
        return self._token("refresh_token", refresh_token=tokens["refresh_token"])

    def holding(self, tokens):
        return self.server.client().but(token=tokens["access_token"])

    def withdraw(self):
        self.server.site.manage("mcp", "revoke", "clerk@example.com", "--", self.client_id)

    def _token(self, grant_type, **form):
        form |= {"client_id": self.client_id, "grant_type": grant_type}
        return self.http.post("/oauth/token/", data=form)


@pytest.fixture(scope="module")
def server(sites):
    # With no periodic recheck and no keep-alives, a stream that is not ended at once times out.
    waits = ["mcp_tools.server.streams.RECHECK_INTERVAL", "mcp_tools.http.responder.SILENCE"]
    with sites(MCP_TOOLS=AUTHENTICATORS, CONSTANTS=dict.fromkeys(waits, 3600)) as site:
        yield site.serve()


def assert_still_hears(server, stream):
    for switch in ("disable", "enable"):
        server.site.manage("mcp", switch, "add_numbers")
        assert next(stream)["method"] == "notifications/tools/list_changed"
    stream.close()


@pytest.mark.parametrize("atomic", [False, True])
def test_simultaneous_refreshes_all_get_tokens_that_work(sites, atomic):
    with sites(MCP_TOOLS=AUTHENTICATORS, DATABASE={"ATOMIC_REQUESTS": atomic}) as site:
        agent = Agent(site.serve())
        unrelated = [agent.sign_in() for _ in range(20)]
        with ThreadPoolExecutor(30) as threads:
            replies = list(threads.map(agent.refresh, unrelated[:1] * 10 + unrelated))
        assert [reply.status_code for reply in replies] == [200] * 30
        assert all(agent.holding(reply.json()).tools() for reply in replies)


def test_no_refresh_outlives_a_withdrawal(server):
    agent = Agent(server)

    def keep_refreshing(tokens):
        while (reply := agent.refresh(tokens)).status_code == 200:
            tokens = reply.json()
        return reply.json(), agent.holding(tokens).send("tools/list").status

    with ThreadPoolExecutor(4) as threads:
        endings = threads.map(keep_refreshing, [agent.sign_in() for _ in range(4)])
        agent.withdraw()
        assert list(endings) == [({"error": "invalid_grant"}, 401)] * 4


@pytest.mark.parametrize("revision", [SESSION, STATELESS])
def test_a_withdrawal_in_another_process_ends_that_clients_streams_only(server, revision):
    agent, other = Agent(server), Agent(server)
    tokens = agent.sign_in()
    stream = agent.holding(tokens).on(revision).listen()
    kept = other.holding(other.sign_in()).on(revision).listen()
    agent.withdraw()
    assert not any("method" in message for message in stream)
    assert_still_hears(server, kept)


def revoke(agent, tokens):
    form = {"client_id": agent.client_id, "token": tokens["refresh_token"]}
    assert agent.http.post("/oauth/revoke/", data=form).status_code == 200


def unregister(agent, tokens):
    headers = {"Authorization": f"Bearer {agent.registration['registration_access_token']}"}
    url = agent.registration["registration_client_uri"]
    assert agent.http.delete(url, headers=headers).status_code == 204


def reuse_late(agent, tokens):
    agent.refresh(tokens)
    spent = "UPDATE oauth2_provider_refreshtoken SET revoked = '2020-01-01' WHERE revoked NOTNULL"
    agent.server.site.sql(spent)
    assert agent.refresh(tokens).status_code == 400


def revoke_in_the_admin(agent, tokens):
    staff, url = Person(), f"{agent.server.url}/admin/oauth2_provider/accesstoken/"
    page = staff.browser.get(url, follow_redirects=True)
    form = staff.fields(page) | {"username": "boss@example.com", "password": "boss"}
    page = staff.browser.post(page.url, data=form, follow_redirects=True)
    (newest,) = agent.server.site.sql("SELECT MAX(id) FROM oauth2_provider_accesstoken")
    form = staff.fields(page) | {"action": "revoke_tokens", "_selected_action": newest}
    assert staff.browser.post(url, data=form).status_code == 302


@pytest.mark.parametrize("end", [revoke, unregister, reuse_late, revoke_in_the_admin])
def test_every_other_end_of_a_token_ends_its_streams_at_once(server, end):
    other, agent = Agent(server), Agent(server)
    kept, tokens = other.holding(other.sign_in()).listen(), agent.sign_in()
    streams = [agent.holding(tokens).on(revision).listen() for revision in (SESSION, STATELESS)]
    end(agent, tokens)
    assert not any("method" in message for stream in streams for message in stream)
    assert_still_hears(server, kept)


def test_a_stream_hears_nothing_that_comes_along_with_its_withdrawal(server):
    token = server.site.manage("mcp", "token", "boss@example.com", "--name", "Brief").strip()
    stream, kept = server.client().but(token=token).listen(), server.client().listen()
    both = """
from django.core.management import call_command
from django.db import transaction
from mcp_tools.models import AccessToken
with transaction.atomic():
    AccessToken.objects.get(name="Brief").revoke()
    call_command("mcp", "disable", "meet_sync")
"""
    server.site.manage("shell", "-c", both)
    assert next(kept)["method"] == "notifications/tools/list_changed"
    assert not any("method" in message for message in stream)
    kept.close()


def test_revoking_one_sign_in_leaves_the_sessions_and_streams_of_another(server):
    agent = Agent(server)
    session = agent.holding(agent.sign_in()).on(SESSION)
    stream = session.listen()
    revoke(agent, agent.sign_in())
    assert_still_hears(server, stream)
    assert session.tools()


@pytest.mark.parametrize("meanwhile, commits", [("refresh", True), ("withdraw", False)])
def test_a_running_call_outlasts_a_refresh_but_not_a_withdrawal(server, meanwhile, commits):
    agent, gate = Agent(server), server.site.gate()
    tokens = agent.sign_in()
    call = agent.holding(tokens).start("hold_sync", gate=gate.name)
    gate.reached()
    if meanwhile == "refresh":
        agent.refresh(agent.refresh(tokens).json())
    else:
        agent.withdraw()
        agent.refresh(agent.sign_in())  # A new consent is none for the call that began before.
    time.sleep(RECHECK_AFTER.total_seconds())
    gate.open()
    assert (text_of(call.final["result"]) == gate.name) is commits
    assert server.site.notes(gate.name) == commits
