"""The transport's rules, through Django's middleware under WSGI."""

import base64
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mcp_tools.models import Session, ToolCall
from tests.support.http import META, MIDDLE, OLDEST, REVISIONS, SESSION, STATELESS, text_of


@pytest.mark.parametrize(
    "asked, agreed", [(OLDEST, OLDEST), ("2024-11-05", SESSION), (STATELESS, SESSION)]
)
def test_initialize_agrees_or_makes_a_counter_offer(http, asked, agreed):
    assert http.initialize(asked).final["result"]["protocolVersion"] == agreed


def test_the_server_introduces_itself_and_promises_no_stream_under_wsgi(http, configure):
    configure(NAME="Desk", INSTRUCTIONS="Be brief.")
    assert http.result("server/discover") == {
        "resultType": "complete",
        "supportedVersions": sorted(REVISIONS, reverse=True),
        "capabilities": {
            "tools": {},
            "prompts": {},
            "completions": {},
            "resources": {"subscribe": False},
            "extensions": {"io.modelcontextprotocol/tasks": {}},
        },
        "instructions": "Be brief.",
        "ttlMs": 0,
        "cacheScope": "private",
        "_meta": {f"{META}serverInfo": {"name": "Desk", "version": "1.0"}},
    }
    assert http.listen().status == 404 and http.on(SESSION).listen().status == 405
    assert not http.start("draw_picture").is_stream


def test_a_further_registry_has_its_own_route_tools_and_sessions(http):
    staff = http.but(path="/staff/mcp/")
    assert list(staff.tools()) == ["count_members"] and "count_members" not in http.tools()
    assert staff.initialize(SESSION).final["result"]["serverInfo"] == {
        "name": "staff",
        "version": "2.0",
    }
    assert http.on(SESSION).but(path="/staff/mcp").send("ping").status == 404


@pytest.mark.parametrize("revision", REVISIONS)
def test_a_call_on_each_revision(http, revision):
    result = http.on(revision).call("describe_caller")
    caller = json.loads(text_of(result))
    assert (caller["user"], caller["revision"], caller["client"]) == (
        "clerk@example.com",
        revision,
        "tests",
    )
    assert ("resultType" in result) == (revision == STATELESS)


@pytest.mark.parametrize(
    "headers",
    [
        {"Accept": None},
        {"Accept": "text/html"},
        {"Accept": "text/event-stream"},
        {"Content-Type": None},
        {"Content-Type": "Application/JSON; charset=UTF-8"},
        {"MCP-Protocol-Version": None},
        {"MCP-Protocol-Version": OLDEST},
    ],
)
def test_loose_headers_are_served(http, headers):
    ping = {"jsonrpc": "2.0", "id": 0, "method": "ping", "params": None}
    assert http.on(SESSION).post(ping, headers).final == {"jsonrpc": "2.0", "id": 0, "result": {}}


def test_a_byte_order_mark_is_ignored(http):
    assert (
        http.on(SESSION).post(b'\xef\xbb\xbf{"jsonrpc":"2.0","id":1,"method":"ping"}').status == 200
    )


@pytest.mark.parametrize(
    "body, status, code, cause",
    [
        (b"", 400, -32700, "not valid JSON"),
        (b"{", 400, -32700, "line 1"),
        (b'"\xff"', 400, -32700, "not valid JSON"),
        (b'{"id": NaN}', 400, -32700, "not valid JSON"),
        (b"[" * 100_000, 400, -32700, "nested too deeply"),
        (b" " * 3_000_000, 413, -32600, "DATA_UPLOAD_MAX_MEMORY_SIZE"),
        (5, 400, -32600, "must be an object"),
        ([], 400, -32600, "1 to 100"),
        ([1], 400, -32600, "must be an object"),
        ([{"jsonrpc": "2.0", "id": 1, "method": "ping"}] * 101, 400, -32600, "not 101"),
        ({"jsonrpc": "1.0", "id": 1, "method": "ping"}, 400, -32600, "2.0"),
        ({"jsonrpc": "2.0", "id": True, "method": "ping"}, 400, -32600, '"id"'),
        ({"jsonrpc": "2.0", "id": None, "method": "ping"}, 400, -32600, '"id"'),
        ({"jsonrpc": "2.0", "id": 1}, 400, -32600, '"method"'),
        ({"jsonrpc": "2.0", "id": 1, "method": "ping", "params": 1}, 400, -32600, '"params"'),
        ({"jsonrpc": "2.0", "id": 1, "method": "tools/call"}, 400, -32602, '"name"'),
        ({"jsonrpc": "2.0", "id": 1, "method": "nope"}, 200, -32601, "'nope'"),
        ({"jsonrpc": "2.0", "id": "stray", "result": {}}, 400, -32600, "No question"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_a_json_rpc_error_that_names_the_cause(http, body, status, code, cause):
    refusal = http.on(OLDEST).post(body).refusal
    assert refusal[:2] == (status, code) and cause in refusal[2]


def test_other_media_types_and_methods_are_refused(http):
    assert http.send("tools/list", headers={"Content-Type": "application/xml"}).status == 415
    reply = http.post(b"", method="PUT")
    assert (reply.status, reply.headers["Allow"]) == (405, "POST, DELETE, OPTIONS")
    assert http.post(b"", method="DELETE").status == 405


def test_only_the_oldest_revision_takes_batches(http):
    client = http.on(OLDEST)
    note = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    call = client.envelope("tools/call", {"name": "add_numbers", "arguments": {"a": 1}}, id="sum")
    first, second, third = client.post([call, note, 7, client.envelope("nope", id="no")]).final
    assert (first["id"], text_of(first["result"])) == ("sum", "2")
    assert [(each["id"], each["error"]["code"]) for each in (second, third)] == [
        (None, -32600),
        ("no", -32601),
    ]
    assert client.post([note]).status == 202
    assert http.on(SESSION).post([call]).status == http.post([call]).status == 400


@pytest.mark.parametrize(
    "meta, headers, code",
    [
        ({f"{META}clientCapabilities": None}, {}, -32602),
        ({f"{META}protocolVersion": None}, {}, -32602),
        ({f"{META}logLevel": "loud"}, {}, -32602),
        ({f"{META}protocolVersion": "2099"}, {"MCP-Protocol-Version": "2099"}, -32022),
        ({f"{META}protocolVersion": SESSION}, {}, -32020),
        ({}, {"MCP-Protocol-Version": None}, -32020),
        ({}, {"Mcp-Method": None}, -32020),
        ({}, {"Mcp-Method": "Tools/Call"}, -32020),
        ({}, {"Mcp-Name": "write_note"}, -32020),
        ({}, {"Mcp-Param-Region": None}, -32020),
        ({}, {"Mcp-Param-Region": "=?base64?!?="}, -32020),
        ({}, {"Mcp-Param-Region": "Évora"}, -32020),
        ({}, {"Mcp-Param-Seats": "3"}, -32020),
    ],
)
def test_a_stateless_request_must_agree_with_its_headers(http, meta, headers, code):
    params = {"name": "echo_booking", "arguments": {"region": "Évora", "seats": 2}}
    encoded = base64.b64encode("Évora".encode()).decode()
    good = {"Mcp-Param-Region": f"=?base64?{encoded}?=", "Mcp-Param-Seats": "2.0"}
    assert "result" in http.send("tools/call", params, good).final
    assert http.send("tools/call", {**params, "_meta": meta}, good | headers).refusal[:2] == (
        400,
        code,
    )


def test_hosts_and_origins_are_checked(http, configure, settings):
    def status(**headers):
        return http.send("tools/list", headers=headers).status

    assert status(Origin="http://testserver") == 200
    assert status(Origin="https://app.example") == status(Origin="null") == 403
    configure(ALLOWED_ORIGINS=["https://App.example/"])
    asked = {"Origin": "https://app.example", "Access-Control-Request-Headers": "mcp-param-x"}
    preflight = http.but(token=None).post(b"", asked, "OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (
        204,
        "mcp-param-x",
    )
    refused = http.but(token=None).send("tools/list", headers={"Origin": "https://app.example"})
    assert (refused.status, refused.headers["Access-Control-Allow-Origin"]) == (
        401,
        "https://app.example",
    )
    settings.ALLOWED_HOSTS = ["*"]
    assert status(Origin="http://rebound.example", Host="rebound.example") == 403


@pytest.mark.parametrize("odd", ["a\0b", "half \ud83d", "x" * 100_000], ids=["nul", "half", "long"])
def test_odd_text_breaks_no_write(http, odd):
    client = http.but(name=odd, capabilities={odd: {odd: odd}}).on(SESSION)
    assert client.call("add_numbers", **{odd: odd})["isError"]
    assert client.send("tools/call", {"name": odd}, id=odd).refusal[1] == -32602
    assert client.cancel(odd).status == 202
    assert (Session.objects.count(), ToolCall.objects.count()) == (1, 2)


def test_a_whole_emoji_survives_and_half_of_one_is_marked(http):
    text = http.text("draw_picture", caption="😀 \\ud83d \ud83d")
    assert text == "😀 \\ud83d \ufffd"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=5,
)
METHODS = [
    *("initialize", "logging/setLevel", "notifications/cancelled", "completion/complete"),
    *("tools/call", "tools/list", "prompts/get", "resources/read", "resources/unsubscribe"),
]
PLAUSIBLE = {
    "name": st.sampled_from(["add_numbers", "echo_booking", "name_note", "tidy_up"]),
    "uri": st.sampled_from(["notes://a", "notes://%00"]),
    "arguments": st.dictionaries(st.sampled_from(["a", "day", "extras", "pin", "seats"]), JSON),
    "ref": st.just({"type": "ref/resource", "uri": "notes://{text}"}),
    "argument": st.fixed_dictionaries({"name": st.just("text"), "value": JSON}),
    "protocolVersion": st.sampled_from(REVISIONS),
    **dict.fromkeys(["requestState", "inputResponses", "level", "requestId", "context"], JSON),
    **dict.fromkeys(["capabilities", "clientInfo", "cursor"], JSON),
}
META_KEYS = [
    "progressToken",
    *(META + key for key in ("clientInfo", "clientCapabilities", "logLevel")),
]
HEADERS = ["Accept", "Authorization", "Content-Type", "Origin", "MCP-Protocol-Version"]
HEADERS += ["Mcp-Session-Id", "Mcp-Name", "Mcp-Param-Seats"]


@settings(
    max_examples=400,
    suppress_health_check=list(HealthCheck),
)
@given(
    revision=st.sampled_from([OLDEST, STATELESS]),
    method=st.sampled_from(METHODS),
    params=st.fixed_dictionaries({}, optional={k: v | v | JSON for k, v in PLAUSIBLE.items()}),
    meta=st.dictionaries(st.sampled_from(META_KEYS), JSON, max_size=1),
    headers=st.just({})
    | st.dictionaries(
        st.sampled_from(HEADERS), st.text(st.characters(min_codepoint=32, max_codepoint=255))
    ),
    whole=JSON,
)
def test_arbitrary_json_and_headers_never_crash(
    http, caplog, revision, method, params, meta, headers, whole
):
    client = http.on(revision)
    target = params.get("uri" if method == "resources/read" else "name")
    headers = {"Mcp-Name": target if isinstance(target, str) else None, **headers}
    for reply in (client.send(method, {**params, "_meta": meta}, headers), client.post(whole)):
        assert reply.status < 500
        assert reply.status == 202 or reply.final
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(
    "revision, has_id", [(OLDEST, True), (MIDDLE, True), (SESSION, False), (STATELESS, False)]
)
def test_an_unknown_id_is_null_only_where_the_revision_allows(http, revision, has_id):
    assert ("id" in http.on(revision).post(b"{").final) == has_id
