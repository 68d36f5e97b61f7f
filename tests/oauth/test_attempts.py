"""What the audit log keeps of requests with an OAuth token that has expired."""

from django.utils import timezone
from oauth2_provider.models import AccessToken, RefreshToken

from mcp_tools.calls import limits
from mcp_tools.models import ToolCall
from tests.oauth.flows import Agent, holding


def test_an_expired_token_is_stored_only_if_it_cannot_be_refreshed(clerk, monkeypatch):
    monkeypatch.setattr(limits, "_minute", lambda: 0)
    client = holding(Agent.of(clerk).sign_in())
    AccessToken.objects.update(expires=timezone.now())
    assert client.start("write").status == 401
    assert not ToolCall.objects.exists()
    RefreshToken.objects.all().delete()
    for _ in range(7):
        assert client.start("write").status == 401
    first, *later = ToolCall.objects.order_by("pk")
    assert (first.tool, first.outcome, first.user) == ("write", "denied", clerk)
    assert "cannot be refreshed" in first.detail and len(later) == 4
