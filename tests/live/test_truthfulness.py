"""What a reply or an audit row says happened, happened."""

import secrets
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.http import raw_call, text_of
from tests.support.sites import FAULTS, ON_POSTGRES, eventually

LOGGING = {
    "version": 1,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["console"]},
}


@pytest.fixture(scope="module")
def other(sites):
    with sites() as other:
        yield other


@pytest.fixture(scope="module")
def site(sites, other):
    databases = {"other": {"URL": other.url, "ATOMIC_REQUESTS": True}}
    with sites(**FAULTS, MORE_DATABASES=databases, MCP_TOOLS={"AUDIT": "off"}) as site:
        site.client = site.serve().client()
        yield site


@pytest.fixture
def text():
    return secrets.token_hex(4)


@pytest.mark.parametrize("using", ["default", "other"])
@pytest.mark.parametrize("raw", [False, True])
def test_a_swallowed_database_error_is_no_success(site, other, text, using, raw):
    assert site.client.call("swallow_error", text=text, using=using, raw=raw)["isError"]
    assert [site.notes(text), other.notes(text), site.notes(f"{text} hook")] == [0, 0, 0]


def test_two_databases_commit_together_and_before_any_hook(site, other, text):
    assert site.client.call("write_twice", text=text, fail=True)["isError"]
    assert [site.notes(text), other.notes(text), site.notes(f"{text} hook")] == [0, 0, 0]
    assert site.client.text("write_twice", text=text) == "saved"
    assert [site.notes(text), other.notes(text), site.notes(f"{text} hook")] == [1, 1, 2]


@pytest.mark.parametrize("dangling", ["default", "other"])
def test_a_failed_commit_leaves_no_write_or_says_which(site, other, text, dangling):
    result = site.client.call("write_twice", text=text, dangling=dangling)
    stays = dangling == "default" and not ON_POSTGRES  # SQLite cannot be asked ahead.
    assert result["isError"] and (site.notes(text), other.notes(text)) == (0, stays)
    assert ("changes to the database 'other' were saved" in text_of(result)) == stays


def test_a_timeout_speaks_only_for_the_databases_in_the_transaction(sites, site, other):
    def stall(client, gate):
        said = text_of(gate.in_time(client).call("write_elsewhere_and_stall", gate=gate.name))
        return said, other.notes(gate.name)

    said, notes = stall(site.client, site.gate())
    assert "It changed nothing." in said and notes == 0
    with sites(**FAULTS, MORE_DATABASES={"other": {"URL": other.url}}) as loose:
        said, notes = stall(loose.serve().client(), loose.gate())
    assert "may have made changes to the database 'other'" in said and notes == 1


def test_a_site_with_an_empty_default_database_works(sites, other, text):
    databases = {"default": {}, "other": {"URL": other.url}}
    routers = ["tests.site.faults.routers.Elsewhere"]
    with sites(**FAULTS, MORE_DATABASES=databases, DATABASE_ROUTERS=routers) as site:
        client = site.serve().client()
        stream = client.listen(resourceSubscriptions=[f"notes://{text}"])
        assert client.call("write_and_announce", text=text, fail=True)["isError"]
        assert client.text("write_and_announce", text=text) == "saved"
        assert next(stream)["params"]["uri"] == f"notes://{text}"
    assert (other.notes(text), other.outcomes(text)) == (1, ["error", "ok"])


@pytest.mark.parametrize("tool", ["never_return", "never_return_async"])
def test_a_tool_that_never_returns_has_its_row_and_its_stack_logged(sites, entry, tool):
    with sites(**FAULTS, LOGGING=LOGGING) as site:
        server, gate = site.serve(entry=entry), site.gate()
        client = gate.in_time(server.client())
        assert "timed out after 0.3" in text_of(client.call(tool, gate=gate.name))
        assert eventually(lambda: site.outcomes(gate.name)) == ["cancelled"]
        assert f"'{tool}' is past its 0.3 seconds" in server.log and f"in {tool}\n" in server.log
        gate.open()
        eventually(lambda: server.client().call("write_note", text="after"))
        assert site.outcomes(gate.name) == ["cancelled"]


def test_an_async_tool_that_blocks_the_event_loop_has_its_stack_logged(sites, entry):
    with sites(**FAULTS, LOGGING=LOGGING) as site, ThreadPoolExecutor(1) as pool:
        server, gate = site.serve(entry=entry), site.gate()
        call = pool.submit(gate.in_time(server.client()).call, "block_the_loop", gate=gate.name)
        try:
            eventually(lambda: "'block_the_loop' is past its 0.3 seconds" in server.log)
            assert "in block_the_loop\n" in server.log
        finally:
            gate.open()
        assert "timed out after 0.3" in text_of(call.result())


@pytest.mark.parametrize(
    "withdrawal, cause",
    [
        ("UPDATE mcp_tools_accesstoken SET revoked_at = created_at", "no longer valid"),
        ("DELETE FROM mcp_tools_accesstoken", "no longer valid"),
        ("UPDATE desk_member SET is_active = false", "no longer valid"),
        ("UPDATE desk_member SET is_superuser = false", "lacks permission"),
        ("UPDATE mcp_tools_accesstoken SET read_only = true", "read-only"),
        ("disable", "disabled"),
        ("UPDATE mcp_tools_accesstoken SET expires_at = created_at", None),
    ],
)
def test_a_long_call_is_checked_again_before_it_commits(sites, withdrawal, cause):
    with sites(**FAULTS) as site, ThreadPoolExecutor(1) as pool:
        gate = site.gate()
        call = pool.submit(site.serve().client().call, "hold_for_long", gate=gate.name)
        gate.reached()
        if withdrawal == "disable":
            site.manage("mcp", "disable", "hold_for_long")
        else:
            site.sql(withdrawal)
        gate.open()
        assert (cause or "Done.") in text_of(call.result())
        assert site.notes(gate.name) == (cause is None)
        assert site.outcomes(gate.name) == ["denied" if cause else "ok"]


def test_a_slow_tool_may_close_its_own_callers_account(sites):
    with sites(**FAULTS) as site:
        assert site.serve().client("clerk").text("close_account_slowly") == "Done."
        assert site.sql("SELECT email FROM desk_member") == ["boss@example.com"]


def test_a_call_stopped_at_shutdown_has_its_row(sites):
    with sites(**FAULTS) as site, ThreadPoolExecutor(1) as pool:
        server, gate = site.serve(), site.gate()
        call = pool.submit(lambda: server.client().start("hold_for_long", gate=gate.name).final)
        gate.reached()
        server.process.terminate()
        server.process.wait(45)
        assert "shutting down" in call.result()["error"]["message"]
        assert site.outcomes(gate.name) == ["cancelled"]


def test_middleware_that_opens_a_transaction_locks_no_token_and_loses_no_row(sites):
    with sites(**FAULTS, MORE_MIDDLEWARE=["tests.site.faults.middleware.in_a_transaction"]) as site:
        server, gate = site.serve(entry="view"), site.gate()
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(raw_call(server.client("clerk"), "hold_sync", gate=gate.name))
            gate.reached()
            if ON_POSTGRES:  # SQLite lets nobody commit while that transaction reads.
                site.sql("SELECT id FROM mcp_tools_accesstoken FOR UPDATE NOWAIT")
        assert eventually(lambda: site.outcomes(gate.name)) == ["cancelled"]
        assert server.client().start("leave_context").headers["Left"] == "something"
