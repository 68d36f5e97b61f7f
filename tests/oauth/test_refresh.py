from datetime import timedelta

import pytest
from django.db.models import F
from oauth2_provider.models import AccessToken, RefreshToken

from tests.oauth.flows import Agent, works

REFUSED = {"error": "invalid_grant"}


@pytest.fixture
def agent(clerk):
    return Agent.of(clerk)


def let_pass(seconds):
    earlier = timedelta(seconds=seconds)
    RefreshToken.objects.update(revoked=F("revoked") - earlier, created=F("created") - earlier)


def test_each_of_several_refreshes_within_the_window_gets_tokens_that_work(agent):
    first = agent.sign_in("read")
    pairs = [agent.refresh(first), agent.refresh(first)]
    pairs[0] = agent.refresh(pairs[0])
    let_pass(20)
    pairs.append(agent.refresh(first))
    assert all(works(pair) and pair["scope"] == "mcp:read" for pair in pairs)
    assert not any(works(pair, "/staff/mcp") for pair in pairs)
    assert all(works(agent.refresh(pair)) for pair in pairs)


def test_reuse_after_the_window_ends_the_family_and_reuse_does_not_lengthen_it(agent):
    first, other = agent.sign_in(), agent.sign_in()
    pairs = [agent.refresh(first)]
    let_pass(20)
    pairs.append(agent.refresh(first))
    let_pass(11)
    assert agent.refresh(first) == REFUSED
    assert not any(map(works, pairs)) and all(agent.refresh(pair) == REFUSED for pair in pairs)
    assert works(other)


def test_the_window_is_not_for_another_client(agent, clerk):
    first = agent.sign_in()
    agent.refresh(first)
    assert Agent.of(clerk).refresh(first) == REFUSED


@pytest.mark.parametrize("kind", ["access_token", "refresh_token"])
def test_a_client_that_signs_out_leaves_nothing_to_refresh(agent, client, kind):
    first = agent.sign_in()
    lost, kept = agent.refresh(first), agent.refresh(first)
    client.post("/oauth/revoke/", {"client_id": agent.client_id, "token": kept[kind]})
    assert not works(lost) and not works(kept)
    assert [agent.refresh(pair) for pair in (first, lost, kept)] == [REFUSED] * 3


def test_a_deactivated_user_gets_no_new_token(agent, clerk):
    spent, code = agent.sign_in(), agent.code()
    fresh = agent.refresh(spent)
    clerk.is_active = False
    clerk.save()
    before = AccessToken.objects.count()
    assert agent.refresh(fresh) == agent.refresh(spent) == agent.redeem(code) == REFUSED
    assert AccessToken.objects.count() == before


@pytest.mark.parametrize(
    "scope", ["mcp:read mcp:write", "mcp:read offline_access", "offline_access"]
)
def test_a_refresh_that_asks_for_more_keeps_what_was_granted(agent, scope):
    tokens = agent.refresh(agent.sign_in("read"), scope=scope, successor="ignored")
    assert tokens["scope"] == "mcp:read"
    assert agent.refresh(tokens, scope="mcp:write") == {"error": "invalid_scope"}


def test_a_stored_token_for_no_resource_sends_its_client_to_sign_in_again(agent):
    tokens = agent.sign_in()
    AccessToken.objects.update(resource=[])
    RefreshToken.objects.update(resource=[])
    assert agent.refresh(tokens) == REFUSED
    assert works(agent.refresh(tokens, resource="http://testserver/mcp"))
