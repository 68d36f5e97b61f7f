"""MCPRouter on a site with middleware of its own."""

import json

import pytest

from tests.support.http import SESSION, text_of
from tests.support.sites import eventually

GUARD, SKIPPED = "tests.site.stand_ins.guard", "tests.site.stand_ins.second_guard"


@pytest.fixture(scope="module")
def site(sites):
    with sites(
        MORE_MIDDLEWARE=[GUARD, SKIPPED],
        SKIP_MIDDLEWARE=[SKIPPED],
        CONSTANTS={"mcp_tools.server.streams.RECHECK_INTERVAL": 0.2},
    ) as site:
        yield site


@pytest.fixture(scope="module")
def server(site):
    return site.serve()


@pytest.mark.parametrize("method", ["POST", "GET", "DELETE", "OPTIONS"])
def test_a_guard_answers_before_anyone_is_authenticated(server, method):
    stranger = server.client().but(token=None)
    refused = stranger.post(b"", {"Guard": "refuse"}, method)
    assert (refused.status, list(refused.lines)) == (403, [b"Not from here."])
    moved = stranger.post(b"", {"Guard": "redirect"}, method)
    assert (moved.status, moved.headers["Location"]) == (302, "/sign-in/")
    assert "next=mcp" in moved.headers["Set-Cookie"]


def test_a_failure_on_the_way_out_is_not_reported_as_a_success(server):
    assert server.client().send("tools/list", headers={"Guard": "fail"}).status == 500


def test_skipped_middleware_still_surrounds_tools(server):
    client = server.client().but(headers={"Second-Guard": "refuse"})
    assert client.send("ping", headers={"Guard": "refuse"}).status == 403
    assert client.on(SESSION).result("ping") == {}
    assert "middleware refused" in text_of(client.call("add_numbers", a=1))


def test_the_urls_that_middleware_chooses_decide(server):
    client = server.client().but(headers={"Guard": "reroute"})
    assert client.but(path="/staff/mcp").send("tools/list").status == 404
    assert client.tools() == server.client().but(path="/staff/mcp").tools()
    assert client.but(path="/mcp/").tools() == server.client().tools()


def test_a_large_body_is_served_as_its_sender(server):
    client = server.client().on(SESSION)
    params = {"name": "describe_caller", "_meta": {"padding": "x" * 20_000}}
    assert json.loads(text_of(client.result("tools/call", params)))["user"] == "boss@example.com"


def test_a_stream_ends_once_a_guard_refuses_it(site, server):
    gate = site.gate()
    stream = server.client().but(headers={"Guard": f"until {gate.name}"}).listen()
    assert stream.is_stream
    gate.open()
    assert "403 Forbidden" in stream.final["error"]["message"]


def test_a_dead_token_is_logged(site, server):
    site.sql(
        "UPDATE mcp_tools_accesstoken SET revoked_at = '2020-01-01' "
        "WHERE user_id = (SELECT id FROM desk_member WHERE email LIKE 'clerk%')"
    )
    assert server.client("clerk").send("tools/list").status == 401
    assert eventually(
        lambda: site.sql("SELECT 1 FROM mcp_tools_toolcall WHERE detail LIKE '%revoked%'")
    )
