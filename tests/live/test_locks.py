"""One caller's slow work holds up nobody else's."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.http import SESSION, text_of
from tests.support.services import PgBouncer, find_program, free_port
from tests.support.sites import DATABASE_URL, FAULTS, ON_POSTGRES, eventually, needs_services


def confirmed(client, tool, **arguments):
    asked = client.call(tool, **arguments)
    answers = {key: {"action": "accept"} for key in asked["inputRequests"]}
    retry = {"requestState": asked["requestState"], "inputResponses": answers}
    return client.result("tools/call", {"name": tool, "arguments": arguments, **retry})


@pytest.mark.skipif(ON_POSTGRES, reason="is about SQLite")
@pytest.mark.parametrize("mode", ["IMMEDIATE", "EXCLUSIVE"])
def test_sqlites_transaction_mode_makes_no_difference(sites, entry, mode):
    # With so long a timeout, a wait in the wrong place is a hang.
    options = {"transaction_mode": mode, "timeout": 3600}
    with sites(DATABASE={"OPTIONS": options}) as site, ThreadPoolExecutor(12) as pool:
        client, gate = site.serve(entry=entry).client(), site.gate()
        client.tools()
        slow = pool.submit(client.text, "write_then_hold", gate=gate.name)
        gate.reached()
        writers = [pool.submit(client.text, "write_note", text="queued") for _ in range(40)]
        assert client.text("add_numbers", a=9182) == "9183"
        gate.open()
        assert all(call.result() for call in (slow, *writers)) and site.notes("queued") == 80
        eventually(lambda: site.outcomes("9182") == ["ok"])


def test_a_slow_commit_hook_holds_no_lock(sites):
    with sites(**FAULTS) as site, ThreadPoolExecutor(1) as pool:
        client, gate = site.serve().client(), site.gate()
        slow = pool.submit(client.text, "write_with_slow_hook", gate=gate.name)
        gate.reached()
        assert client.text("write_note", text="meanwhile")
        gate.open()
        assert slow.result() == "Done."


@pytest.mark.skipif(ON_POSTGRES, reason="is about SQLite")
def test_the_pools_threads_keep_their_sqlite_connections(sites):
    with sites(**FAULTS) as site:
        client = site.serve().client()
        counts = [int(client.text("count_connections")) for _ in range(20)]
        assert counts[-1] - counts[0] < 10


@needs_services
def test_expired_rows_are_swept_outside_a_tools_transaction(sites):
    with sites(**FAULTS) as site, ThreadPoolExecutor(1) as pool:
        site.sql("INSERT INTO mcp_tools_spentstate (nonce, expires_at) VALUES ('old', now())")
        gate = site.gate()
        slow = pool.submit(confirmed, site.serve().client(), "confirm_then_hold", gate=gate.name)
        gate.reached()
        assert text_of(confirmed(site.serve().client(), "delete_notes", text="none")) == "0"
        assert "old" not in site.sql("SELECT nonce FROM mcp_tools_spentstate")
        gate.open()
        assert text_of(slow.result()) == "Done."


@needs_services
@pytest.mark.skipif(not find_program("pgbouncer"), reason="needs PgBouncer")
def test_questions_work_behind_pgbouncer_in_transaction_mode(sites):
    with PgBouncer(DATABASE_URL) as bouncer, sites(DATABASE={"PORT": bouncer.port}) as site:
        client = site.serve().client().on(SESSION)
        for _ in range(5):
            stream, name = client.start("name_note"), secrets.token_hex(4)
            client.answer(next(stream), text=name)
            assert text_of(stream.final["result"]) == name


def test_with_the_cache_down_calls_get_a_503_and_the_log_says_why(sites):
    backend = "django.core.cache.backends.redis.RedisCache"
    cache = {"BACKEND": backend, "LOCATION": f"redis://127.0.0.1:{free_port()}"}
    with sites(CACHES={"default": cache}) as site:
        server = site.serve()
        client = server.client().on(SESSION)
        for reply in (
            client.start("write_note", text="x"),
            client.start("add_numbers", a=1),
            client.send("resources/read", {"uri": "notes://x"}),
        ):
            assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
            assert "cache is down" in reply.refusal[2]
        assert "default cache" in server.log and "Connection refused" in server.log
        assert client.tools() and not site.notes("x")
