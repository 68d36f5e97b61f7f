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
        self.client_id = self.http.post("/oauth/register/", json=metadata).json()["client_id"]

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
    with sites(MCP_TOOLS=AUTHENTICATORS) as site:
        yield site.serve()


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
    # The periodic recheck would end it too, but only after this change had been relayed.
    server.site.manage("mcp", "disable" if revision == SESSION else "enable", "meet_sync")
    assert next(kept)["method"] == "notifications/tools/list_changed"
    assert not any("method" in message for message in stream)
    kept.close()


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
