"""The view and MCPRouter on real servers."""

import asyncio
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult

from tests.support.docs import block_of
from tests.support.http import META, SESSION, STATELESS, text_of
from tests.support.services import find_program, free_port, wait_for_port
from tests.support.sites import eventually

GZIP = {"MORE_MIDDLEWARE": ["django.middleware.gzip.GZipMiddleware"]}


@pytest.fixture(scope="module")
def site(sites):
    with sites(**GZIP) as site:
        yield site


@pytest.fixture(scope="module")
def server(site, entry):
    return site.serve("daphne", entry)


@pytest.mark.parametrize("mode, revision", [("legacy", SESSION), ("auto", STATELESS)])
def test_the_official_client_works_in_both_eras(server, entry, mode, revision):
    steps = []

    async def answer(context, params):
        return ElicitResult(action="accept", content={"text": "from the SDK"})

    async def note(progress, total, message):
        steps.append(progress)

    async def drive():
        headers = {"Authorization": f"Bearer {server.client().token}"}
        async with httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
            transport = streamable_http_client(f"{server.url}/mcp", http_client=http)
            async with mcp.Client(transport, mode=mode, elicitation_callback=answer) as client:
                assert "add_numbers" in [tool.name for tool in (await client.list_tools()).tools]
                caller = json.loads(text_of(await client.call_tool("describe_caller")))
                assert (caller["revision"], caller["through_middleware"]) == (
                    revision,
                    entry == "view",
                )
                booking = await client.call_tool("echo_booking", {"region": "Évora"})
                assert booking.structured_content["region"] == "Évora"
                assert text_of(await client.call_tool("name_note")) == "from the SDK"
                await client.call_tool("draw_picture", progress_callback=note)
                assert (await client.read_resource("notes://draft")).contents[0].text == "0"

    asyncio.run(drive())
    assert steps == [1]


@pytest.mark.parametrize("tool", ["meet_sync", "meet_async"])
def test_eight_blocking_tools_run_side_by_side(server, tool):
    with ThreadPoolExecutor(8) as pool:
        places = pool.map(lambda _: int(server.client().text(tool)), range(8))
    assert sorted(places) == list(range(8))


@pytest.mark.parametrize("tool", ["hold_sync", "hold_async"])
def test_progress_arrives_uncompressed_while_the_tool_runs(site, server, tool):
    gate = site.gate()
    reply = server.client().but(headers={"Accept-Encoding": "gzip"}).start(tool, gate=gate.name)
    assert next(reply)["params"] == {"progressToken": "step", "progress": 1}
    gate.open()
    assert text_of(reply.final["result"]) == gate.name


def test_a_reply_is_json_unless_the_tool_emits_or_declares_a_stream(server):
    client = server.client()
    assert not client.start("add_numbers", a=1).is_stream
    assert not client.but(headers={"Accept": "application/json"}).start("draw_picture").is_stream
    assert client.send("tools/call", {"name": "stream_tenant"}).is_stream
    assert client.but(token=None).send("tools/call", {"name": "stream_tenant"}).status == 401


def test_the_reply_to_a_silent_tool_is_a_stream_that_is_kept_alive(sites, entry):
    with sites(**GZIP, CONSTANTS={"mcp_tools.http.responder.SILENCE": 0.1}) as site:
        client, gate = site.serve("daphne", entry).client(), site.gate()
        silent = client.send("tools/call", {"name": "hold_sync", "arguments": {"gate": gate.name}})
        lines = [next(silent.lines) for _ in range(3)]
        assert lines == [b": keep-alive\n", b"\n", b": keep-alive\n"]
        gate.open()
        assert text_of(silent.final["result"]) == gate.name


def test_log_levels_follow_the_revision(server):
    def logged(client, **meta):
        params = {"name": "flood_client", "arguments": {"count": 1}, "_meta": meta}
        return len(list(client.send("tools/call", params))) - 1

    stateless, session = server.client(), server.client().on(SESSION)
    assert [
        logged(stateless, **{f"{META}logLevel": level}) for level in (None, "error", "alert")
    ] == [0, 1, 0]
    assert logged(session) == 1
    session.result("logging/setLevel", {"level": "critical"})
    assert logged(session) == 0


def test_a_flood_is_bounded_says_so_and_keeps_the_last_progress(server):
    *sent, last = server.client().on(SESSION).start("flood_client", count=20_000)
    logs = [message["params"]["data"] for message in sent if "data" in message["params"]]
    assert len(json.dumps(sent)) < 4_500_000 and "logged too much" in logs[-1]
    assert (sent[-1]["params"]["progress"], text_of(last["result"])) == (20_000, "20000")


@pytest.mark.parametrize("tool", ["hurry_sync", "hurry_async"])
def test_a_timeout_answers_at_once_and_leaves_no_write(site, server, tool):
    gate = site.gate()
    options = {"heed": False} if tool == "hurry_sync" else {}
    assert "timed out after 0.3 seconds" in text_of(
        server.client().call(tool, gate=gate.name, **options)
    )
    gate.open()
    assert eventually(lambda: site.outcomes(gate.name)) == ["cancelled"] and not site.notes(
        gate.name
    )


@pytest.mark.skipif(not find_program("nginx"), reason="needs nginx")
def test_a_stream_passes_through_the_documented_nginx_configuration(site, server):
    port, gate = free_port(), site.gate()
    location = block_of("docs/deployment.md", "nginx").replace(
        "127.0.0.1:8000", f"127.0.0.1:{server.port}"
    )
    temporary = "".join(
        f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (site.folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; error_log stderr; events {} "
        f"http {{ access_log off; {temporary} server {{ listen 127.0.0.1:{port}; {location} }} }}"
    )
    with subprocess.Popen(
        [find_program("nginx"), "-p", site.folder, "-c", "nginx.conf", "-e", "stderr"]
    ) as nginx:
        try:
            assert wait_for_port(port, nginx)
            reply = server.client().but(port=port).start("hold_sync", gate=gate.name)
            assert next(reply)["method"] == "notifications/progress"
            gate.open()
            assert text_of(reply.final["result"]) == gate.name
        finally:
            nginx.terminate()


@pytest.mark.parametrize("middleware", ["sync_tenant", "HookTenant"])
def test_tenant_middleware_holds_for_the_whole_call(sites, middleware, entry):
    with sites(MORE_MIDDLEWARE=[f"tests.site.stand_ins.{middleware}"]) as site:
        client, gate = (
            site.serve(entry=entry).client().but(headers={"Tenant": "red"}).on(SESSION),
            site.gate(),
        )
        assert text_of(client.start("report_tenant").final["result"]) == "red"
        streamed = client.start("stream_tenant", gate=gate.name)
        assert next(streamed)["method"] == "notifications/progress"
        gate.open()
        assert text_of(streamed.final["result"]) == "red"
        asking = client.start("report_tenant", ask=True)
        client.answer(next(message for message in asking if "id" in message))
        assert text_of(asking.final["result"]) == "red"
        (second := site.gate()).open()
        assert text_of(client.start("hold_async", gate=second.name).final["result"]) == second.name


def test_wsgi_serves_json_and_shares_sessions(site, server):
    wsgi = site.serve("wsgi")
    client = server.client().on(SESSION).but(port=wsgi.port)
    reply = client.start("draw_picture")
    assert not reply.is_stream and "result" in reply.final
    refusal = client.call("name_note")
    assert client.listen().status == 405 and refusal["isError"]
    assert "must run under ASGI" in text_of(refusal)
    assert wsgi.client().call("name_note")["resultType"] == "input_required"
    assert client.post(b"", {"Transfer-Encoding": "chunked"}).status == 411
    wsgi.kill()


def test_the_router_passes_on_what_needs_the_middleware(sites):
    authenticators = [
        "mcp_tools.auth.TokenAuthentication",
        "rest_framework.authentication.SessionAuthentication",
    ]
    with sites(
        MCP_TOOLS={"AUTHENTICATION_CLASSES": authenticators},
        SECURE_SSL_REDIRECT=True,
        SECURE_PROXY_SSL_HEADER=["HTTP_SECURE", "yes"],
    ) as site:
        plain = site.serve().client()
        secure, cookie = (
            plain.but(headers={"Secure": "yes", **more}) for more in ({}, {"Cookie": "a=b"})
        )
        assert plain.send("tools/list").status == 301
        assert [
            json.loads(c.text("describe_caller"))["through_middleware"] for c in (secure, cookie)
        ] == [False, True]
        assert secure.but(path="/admin/").post(b"", method="GET").status == 302
        assert (
            "ALLOWED_HOSTS"
            in secure.send("tools/list", headers={"Host": "other.example"}).refusal[2]
        )


def test_uvicorn_refuses_an_oversized_body_before_reading_it(site):
    server = site.serve()
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(
            b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    server.kill()
