from datetime import UTC, datetime

import pytest
from django.core import signing

from mcp_tools.conf import OAUTH_AUTHENTICATION
from mcp_tools.models import ToolCall, ToolSetting
from tests.oauth.conftest import issue
from tests.support.http import SESSION

WELL_KNOWN = "/.well-known/oauth-protected-resource"
METADATA = f'resource_metadata="http://testserver{WELL_KNOWN}/mcp"'
SCOPE = 'scope="mcp:read mcp:write"'


def challenge(reply):
    return reply.status, reply.headers.get("WWW-Authenticate")


def test_a_bare_request_is_pointed_at_its_own_endpoints_metadata(http):
    assert challenge(http.but(token=None).send("tools/list")) == (
        401,
        f"Bearer {SCOPE}, {METADATA}",
    )
    assert http.tools()  # The app's own tokens still work.


@pytest.mark.parametrize(
    "changes",
    [
        {"expires": datetime(2020, 1, 1, tzinfo=UTC)},
        {"resource": []},
        {"resource": ["http://testserver"]},
        {"resource": ["http://testserver/staff/mcp"]},
        {"resource": ["https://testserver/mcp"]},
        {"resource": ["http://elsewhere/mcp"]},
        "revoked",
        "inactive",
        "no user",
    ],
    ids=str,
)
def test_a_token_that_does_not_hold_gets_a_401(http, clerk, changes):
    token = issue(
        None if changes == "no user" else clerk, **changes if isinstance(changes, dict) else {}
    )
    client = http.but(token=token.token)
    if changes == "revoked":
        token.revoke()
    clerk.is_active = changes != "inactive"
    clerk.save()
    expected = f'Bearer error="invalid_token", {SCOPE}, {METADATA}'
    assert challenge(client.send("tools/list")) == (401, expected)


def test_a_token_in_the_query_string_is_refused(http, clerk, configure):
    configure(ALLOW_ANONYMOUS=True)
    reply = http.but(token=None, path=f"/mcp?access_token={issue(clerk).token}").send("tools/list")
    assert challenge(reply) == (401, f"Bearer {SCOPE}, {METADATA}")


@pytest.mark.parametrize("path", ["/mcp", "/mcp/"])
@pytest.mark.parametrize("audience", ["http://testserver/mcp", "HTTP://TestServer:80/mcp/"])
def test_either_slash_is_the_same_resource(http, clerk, path, audience):
    assert http.but(token=issue(clerk, resource=[audience]).token, path=path).tools()


def test_a_missing_scope_is_a_step_up_and_an_apps_denial_is_not(http, clerk):
    reader = http.but(token=issue(clerk, scope="mcp:read").token).on(SESSION)
    step_up = (403, f'Bearer error="insufficient_scope", scope="mcp:read mcp:write", {METADATA}')
    assert "write_note" in reader.tools() and reader.text("add_numbers", a=1) == "2"
    ToolSetting.objects.create(name="write_note", read_only=True)
    ToolSetting.objects.create(name="add_numbers", read_only=False)
    for tool in ("write_note", "add_numbers"):
        assert challenge(reader.start(tool)) == step_up
        assert ToolCall.objects.latest("pk").outcome == "denied"
    assert challenge(reader.start("delete_notes")) == (200, None)


@pytest.mark.parametrize("path", ["/mcp", "/mcp/", "/staff/mcp"])
def test_each_endpoint_has_metadata(client, path):
    document = client.get(WELL_KNOWN + path).json()
    assert (document["resource"], document["authorization_servers"]) == (
        f"http://testserver{path}",
        ["http://testserver"],
    )


@pytest.mark.parametrize("path", ["", "/", "/admin/", "/mcp/more", "//mcp"])
def test_nothing_else_has(client, path):
    assert client.get(WELL_KNOWN + path).status_code == 404
    assert client.get("/.well-known/oauth-authorization-server/other").status_code == 404


def test_an_outside_provider_gets_the_same_metadata_and_challenges(http, client, clerk, configure):
    configure(
        AUTHENTICATION_CLASSES=["tests.site.stand_ins.ClaimsAuthentication"],
        AUTHORIZATION_SERVERS=["https://id.example"],
    )

    def holding(**claims):
        return http.but(token=signing.dumps({"sub": clerk.email, **claims}))

    assert client.get(f"{WELL_KNOWN}/mcp").json()["authorization_servers"] == ["https://id.example"]
    assert METADATA in challenge(http.send("tools/list"))[1]
    assert holding().send("tools/list").status == 403
    assert (
        "insufficient_scope"
        in challenge(holding(scope="mcp:read").start("write_note", text="x"))[1]
    )
    assert not holding(scp=["mcp:write"]).call("write_note", text="x").get("isError")


def test_the_sites_own_jwts_need_no_scope(http, clerk, configure):
    own = "tests.site.stand_ins.ClaimsAuthentication"
    configure(AUTHENTICATION_CLASSES=[own, OAUTH_AUTHENTICATION])
    assert http.but(token=signing.dumps({"sub": clerk.email})).text("write_note", text="x")
