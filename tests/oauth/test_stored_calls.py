"""A stored call outlives the access token that made it, but not the user's consent."""

import pytest
from django.utils import timezone
from oauth2_provider.models import AccessToken, RefreshToken

from mcp_tools.testing import MCPClient
from tests.oauth.flows import Agent, holding
from tests.stored.conftest import notes, write
from tests.support.http import text_of


@pytest.fixture
def waiting(declare, clerk):
    declare(write, background=True)
    agent = Agent.of(clerk)
    tokens = agent.sign_in()
    return agent, tokens, holding(tokens).call("write", text="a")["structuredContent"]["call_id"]


def test_a_token_that_was_refreshed_and_has_expired_still_stands(waiting, clerk):
    agent, tokens, call_id = waiting
    agent.refresh(agent.refresh(tokens))
    AccessToken.objects.update(expires=timezone.now())
    assert not MCPClient(clerk).finish(call_id).is_error and notes() == ["a"]


def test_a_token_that_was_revoked_does_not_though_the_client_signs_in_again(waiting, clerk):
    agent, _, call_id = waiting
    RefreshToken.objects.get().revoke()
    agent.sign_in()
    assert "no longer valid" in text_of(MCPClient(clerk).finish(call_id)) and notes() == []


def test_a_token_that_may_now_only_read_does_not(waiting, clerk):
    AccessToken.objects.update(scope="mcp:read")
    assert "mcp:write" in text_of(MCPClient(clerk).finish(waiting[2])) and notes() == []
