"""In both valid layouts, nothing of one tenant's reaches another."""

import json
import subprocess
from urllib.parse import urlsplit

import pytest

from tests.support.http import SESSION, Client, text_of
from tests.support.sites import eventually
from tests.tenants import layouts
from tests.tenants.layouts import browser, client, command, holders, in_tenant

pytestmark = layouts.needs_postgres


@pytest.fixture(scope="module", params=["own", "shared"])
def site(sites, request):
    layout = getattr(layouts, request.param.upper())
    with layouts.prepared(sites, layout, migrate=layout is layouts.OWN) as site:
        site.is_shared = request.param == "shared"
        site.first, site.second = site.serve(entry="view"), site.serve(entry="router")
        yield site


@pytest.fixture
def north(site):
    return client(site.first, "north")


@pytest.fixture
def south(site):
    return client(site.first, "south")


def log_of(site, tenant, text):
    table = f"{'public' if site.is_shared else tenant}.mcp_tools_toolcall"
    mentions = f"arguments::text LIKE '%{text}%'"
    return site.sql(f"SELECT outcome FROM {table} WHERE tenant = '{tenant}' AND {mentions}")


def stored(client, tool, **arguments):
    return json.loads(client.text(tool, **arguments))["call_id"]


def test_a_token_works_only_where_its_user_is(site):
    for server in (site.first, site.second):
        reply = client(server, "south", token_of="north").send("tools/list")
        assert reply.status == (200 if site.is_shared else 401)


@pytest.mark.parametrize("tool", ["write_memo", "write_async"])
def test_a_call_writes_and_is_logged_in_its_tenant_with_or_without_the_router(site, tool):
    for server in (site.first, site.second):
        for tenant in ("north", "south"):
            text = f"{tool}{server.port}{tenant}"
            client(server, tenant).text(tool, text=text)
            assert (holders(site, text), log_of(site, tenant, text)) == ([tenant], ["ok"])


def test_a_wsgi_thread_serves_one_tenant_after_another(site):
    server = site.serve("wsgi")
    for tenant in ("north", "south"):
        client(server, tenant).text("write_async", text=f"wsgi{tenant}")
        assert holders(site, f"wsgi{tenant}") == [tenant]


def test_switches_belong_to_whoever_shares_the_users(site, north, south):
    streams = [client(site.second, each).listen() for each in ("north", "south")]
    command(site, "north", "disable", "write_memo")
    try:
        assert next(streams[0])["method"] == "notifications/tools/list_changed"
        eventually(lambda: "write_memo" not in north.tools())
        for _ in range(3):
            assert ("write_memo" in south.tools()) != site.is_shared
            assert "error" in north.start("write_memo", text="off").final
    finally:
        command(site, "north", "enable", "write_memo")
        eventually(lambda: "write_memo" in client(site.second, "north").tools())
        eventually(lambda: "write_memo" in north.tools())
        for stream in streams:
            stream.close()


def test_each_tenant_has_its_own_limit(site, north, south):
    assert (north.text("read_rarely"), south.text("read_rarely")) == ("north", "south")
    assert "rate limit" in text_of(client(site.second, "north").call("read_rarely"))


def test_a_resources_news_stays_in_its_tenant(site, north, south):
    uris = ["memos://northern", "memos://southern"]
    streams = [
        client(site.second, each).listen(resourceSubscriptions=uris) for each in ("north", "south")
    ]
    north.text("write_async", text="northern")
    assert next(streams[0])["params"]["uri"] == uris[0]
    south.text("write_async", text="southern")
    assert next(streams[1])["params"]["uri"] == uris[1]
    for stream in streams:
        stream.close()


def test_an_answer_counts_only_in_the_tenant_that_asked(site, north, south):
    call = {"name": "write_confirmed", "arguments": {"text": "state"}}
    asked = north.result("tools/call", call)
    replies = {key: {"action": "accept", "content": {}} for key in asked["inputRequests"]}
    retry = {**call, "requestState": asked["requestState"], "inputResponses": replies}
    assert "was altered" in south.send("tools/call", retry).refusal[2]
    assert text_of(north.result("tools/call", retry)) == "north"
    assert holders(site, "state") == ["north"]


@pytest.mark.parametrize("tenant", ["north", "south"])
def test_a_sessions_answer_and_cancellation_reach_it_through_another_worker(site, tenant):
    here = client(site.first, tenant).on(SESSION)
    there, gate = here.but(port=site.second.port), site.gate()
    stream = here.start("write_confirmed", text=f"asked{tenant}")
    assert there.answer(next(stream)).status == 202
    assert text_of(stream.final["result"]) == tenant

    stream = here.start("write_slowly", id=7, text=gate.name, gate=gate.name)
    gate.reached()
    there.cancel(7)
    assert not any("result" in each for each in stream)
    assert eventually(lambda: log_of(site, tenant, gate.name)) == ["cancelled"]
    assert holders(site, gate.name) == []


def test_access_is_checked_again_in_the_calls_own_tenant(site, north):
    assert north.text("close_account") == "north"
    site.sql(f"UPDATE {'public' if site.is_shared else 'north'}.auth_user SET is_active = true")


def test_a_thread_of_the_pool_keeps_no_schema(site):
    script = """
from django.db import connection
from django_tenants.utils import schema_context
from mcp_tools.threads.pool import Pool

pool, look = Pool("one", 1), lambda: print(connection.schema_name)
with schema_context("north"):
    pool.submit(look).result()
pool.submit(lambda: connection.set_schema("south")).result()
pool.submit(look).result()
"""
    assert site.manage("shell", "-v0", "-c", script).split() == ["north", "public"]


def test_a_background_call_runs_and_reports_in_its_tenant(site, north, south):
    gate = site.gate()
    call_id = stored(north, "write_later", text="later", gate=gate.name)
    eventually(lambda: "Progress" in north.text("check_call", call_id=call_id, wait=0))
    assert south.call("check_call", call_id=call_id)["isError"]
    gate.open()
    assert north.text("check_call", call_id=call_id, wait=20) == "north"
    assert holders(site, "later") == ["north"]


def test_a_call_is_seen_and_approved_only_in_its_tenant(site, north):
    north.text("write_memo", text="northern secret")
    call_id = stored(north, "write_approved", text="northern plan")
    for tenant, is_shown in [("north", True), ("south", False)]:
        staff = browser(site.first, tenant)
        pages = [
            staff.get(f"/admin/mcp_tools/approval/{call_id}/change/").text,
            command(site, tenant, "pending"),
            command(site, tenant, "calls", "--json"),
        ]
        assert ["write_approved" in page for page in pages] == [is_shown] * 3
        found = staff.get("/admin/mcp_tools/toolcall/", params={"q": "write_approved"})
        assert ('id="result_list"' in found.text) == is_shown
        assert ("northern secret" in pages[-1]) == is_shown
    refusal = layouts.failure(site, *in_tenant("south", "approve", call_id, "--user=bob"))
    assert "no call" in refusal
    command(site, "north", "approve", call_id, "--user=bob")
    assert north.text("check_call", call_id=call_id, wait=20) == "north"
    assert holders(site, "northern plan") == ["north"]


def test_a_file_link_opens_only_in_its_tenant(site, north):
    [link] = [each["uri"] for each in north.call("export_memos")["content"] if "uri" in each]
    path = urlsplit(link).path
    assert browser(site.first, "north").get(path).text == "north"
    assert browser(site.first, "south").get(path).status_code == 404


def test_an_upload_arrives_and_is_used_only_in_its_tenant(site, north, south):
    ticket = json.loads(north.text("request_upload", name="memo.txt"))
    path, memo = urlsplit(ticket["url"]).path, {"upload": ticket["upload"]}
    assert browser(site.first, "south").put(path, content=b"astray").status_code == 404
    assert browser(site.first, "north").put(path, content=b"uploaded").status_code == 201
    gate = site.gate()
    assert "no such upload" in text_of(south.call("import_memo", memo=memo, gate=gate.name))
    call_id = stored(north, "import_memo", memo=memo, gate=gate.name)
    gate.open()
    assert north.text("check_call", call_id=call_id, wait=30) == "north"
    assert holders(site, "uploaded") == ["north"]


def test_try_it_streams_in_its_tenant(site):
    staff = browser(site.first, "north")
    staff.get("/admin/mcp_tools/toolsetting/")
    table = f"{'public' if site.is_shared else 'north'}.mcp_tools_toolsetting"
    (key,) = site.sql(f"SELECT id FROM {table} WHERE name = 'write_async'")
    staff.post(
        f"/admin/mcp_tools/toolsetting/{key}/try/",
        data={"form_id": "once", "argument-text": "tried", "understood": "on"},
        headers={"Accept": "application/x-ndjson"},
    )
    assert (holders(site, "tried"), log_of(site, "north", "tried")) == (["north"], ["ok"])


def test_the_command_and_stdio_keep_to_the_schema_that_they_are_given(site):
    command(site, "north", "call", "write_memo", '{"text": "typed"}', "--user=ann")
    arguments = in_tenant("north", "serve", "--user=ann")
    with site.start(*arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        params = {"name": "write_async", "arguments": {"text": "piped"}}
        process.stdin.write(json.dumps(Client().envelope("tools/call", params)).encode() + b"\n")
        process.stdin.flush()
        assert text_of(json.loads(process.stdout.readline())["result"]) == "done"
    assert holders(site, "typed") == holders(site, "piped") == ["north"]
    assert log_of(site, "north", "piped") == ["ok"]


def test_a_tenant_that_its_address_does_not_lead_to_is_refused(site):
    script = """
from django.contrib.auth.models import User
from django_tenants.utils import schema_context
from mcp_tools.testing import MCPClient
from tests.tenants.customers.models import Domain
from django.db import transaction

with transaction.atomic(), schema_context("north"):
    Domain.objects.filter(domain="north.localhost").delete()
    print(MCPClient(User.objects.get(username="ann")).call_tool("write_memo", text="lost"))
    transaction.set_rollback(True)
"""
    assert "another tenant than 'north'" in site.manage("shell", "-c", script)


def test_cleanup_reaches_every_tenant_that_has_rows_in_the_schema(site, north):
    north.text("write_memo", text="ancient")
    schema = "public" if site.is_shared else "north"
    aged = "SET started_at = '2020-01-01' WHERE arguments::text LIKE '%ancient%'"
    site.sql(f"UPDATE {schema}.mcp_tools_toolcall {aged}")
    command(site, schema, "cleanup")
    assert log_of(site, "north", "ancient") == []


def test_a_schema_without_our_tables_says_so_and_keeps_its_admin(site):
    reply = client(site.first, "public", token_of="north").send("tools/list")
    assert browser(site.first, "public").get("/admin/").status_code == 200
    if site.is_shared:
        assert reply.status == 200
    else:
        assert "no tables in the schema 'public'" in reply.refusal[2]
        assert "tenant_command" in layouts.failure(site, "-m", "django", "mcp", "list")
