from concurrent.futures import ThreadPoolExecutor, as_completed, wait

import pytest

from tests.support.http import SESSION, STATELESS, text_of
from tests.support.sites import ON_POSTGRES, eventually, needs_services


def test_streams_are_capped_and_end_when_their_token_is_revoked(sites, entry):
    quick = {"mcp_tools.server.streams.RECHECK_INTERVAL": 0.2}
    with sites(MCP_TOOLS={"MAX_STREAMS_PER_USER": 2, "ASK_TIMEOUT": 1}, CONSTANTS=quick) as site:
        server = site.serve(entry=entry)
        client = server.client()
        first, second, third = client.listen(), client.on(SESSION).listen(), client.listen()
        assert (third.status, third.headers["Retry-After"]) == (429, "1")
        assert server.client("clerk").listen().status == 200
        first.close()
        again = eventually(lambda: (stream := client.listen()).status == 200 and stream)

        question, withdrawn, last = client.on(SESSION).start("name_note")
        assert withdrawn["params"] == {"requestId": question["id"]}
        assert text_of(last["result"]) == "The user did not answer within 1 seconds."

        site.sql("UPDATE mcp_tools_accesstoken SET revoked_at = created_at")
        assert "revoked" in again.final["error"]["message"] and list(second) == []


def test_one_user_cannot_take_every_thread_and_a_full_server_says_when_to_retry(sites):
    with sites(MCP_TOOLS={"THREADS": 3, "MAX_QUEUED_CALLS": 1, "MAX_CALLS_PER_USER": 2}) as site:
        server, gate = site.serve(), site.gate()
        boss, clerk = server.client().on(SESSION), server.client("clerk").on(SESSION)
        held = [boss.start("hold_sync", id=id, gate=gate.name) for id in (1, 2)]
        assert "already have 2 calls running" in text_of(boss.call("describe_caller"))
        held.append(clerk.start("hold_sync", gate=gate.name))
        with ThreadPoolExecutor(2) as pool:
            attempts = as_completed(pool.submit(clerk.start, "describe_caller") for _ in range(2))
            refused = next(attempts).result()
            assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
            assert boss.tools() and boss.cancel(1).status == 202
            assert "clerk" in text_of(next(attempts).result().final["result"])
        gate.open()
        assert ["result" in stream.final for stream in held] == [False, True, True]


@needs_services
@pytest.mark.parametrize("age", [0, 600])
def test_idle_streams_and_waiting_questions_hold_no_connections(sites, entry, age):
    with sites(
        MCP_TOOLS={"MAX_STREAMS_PER_USER": 200, "THREADS": 3, "MAX_CALLS_PER_USER": 2},
        DATABASE={"CONN_MAX_AGE": age if entry == "router" else 0},
    ) as site:
        client = site.serve(entry=entry).client()
        streams = [client.on(revision).listen() for revision in (SESSION, STATELESS) * 100]
        session = client.on(SESSION)
        waiting = [(stream := session.start("name_note"), next(stream)) for _ in range(50)]
        assert all(stream.status == 200 for stream in streams)
        # With an age, each thread that was ever needed keeps its own: at most THREADS + 5.
        eventually(lambda: site.connections() <= (8 if age else 2))
        for stream, question in waiting:
            session.answer(question, text="done")
            assert text_of(stream.final["result"]) == "done"


def limit(site, tool, rate):
    rule = f"ToolSetting.objects.create(name={tool!r}, throttle={rate!r})"
    site.manage("shell", "-c", f"from mcp_tools.models import ToolSetting; {rule}")


def test_workers_with_caches_of_their_own_allow_exactly_a_tools_rate(sites):
    with sites() as site:
        limit(site, "add_numbers", "7/day")
        clients = [site.serve(entry=entry).client() for entry in ("router", "view")]
        with ThreadPoolExecutor(8) as pool:
            texts = list(
                pool.map(lambda each: text_of(each.call("add_numbers", a=1)), clients * 12)
            )
        assert (texts.count("2"), sum("used up" in text for text in texts)) == (7, 17)


def test_a_rollback_by_the_sites_middleware_gives_no_call_back(sites):
    one_connection = {"OPTIONS": {"pool": {"min_size": 1, "max_size": 1}}} if ON_POSTGRES else {}
    middleware = ["tests.site.faults.middleware.rolling_back"]
    with sites(MORE_MIDDLEWARE=middleware, DATABASE=one_connection) as site:
        limit(site, "describe_caller", "2/day")
        first, second = (site.serve("wsgi").client() for _ in range(2))
        for count in (1, 2):
            assert first.text("describe_caller")
            eventually(lambda n=count: site.sql("SELECT count FROM mcp_tools_ratecount") == [n])
        for client in (first, second):
            assert "used up" in text_of(client.call("describe_caller"))


def test_a_slow_writer_delays_a_limited_call_and_changes_no_answer(sites):
    with sites(DATABASE={} if ON_POSTGRES else {"OPTIONS": {"timeout": 0.2}}) as site:
        site.make_only_writers_wait()
        limit(site, "add_numbers", "1/day")
        server, gate = site.serve(), site.gate()
        boss, clerk = server.client(), server.client("clerk")
        assert boss.text("add_numbers", a=1) == "2"
        with ThreadPoolExecutor(3) as pool:
            slow = pool.submit(boss.text, "write_then_hold", gate=gate.name)
            gate.reached()
            waiting = [pool.submit(clerk.call, "add_numbers", a=1) for _ in range(2)]
            assert "used up" in text_of(boss.call("add_numbers", a=1))
            wait(waiting, timeout=0.5)  # Past the time for which SQLite itself would wait.
            gate.open()
            first, second = sorted(text_of(each.result()) for each in waiting)
        assert slow.result() and first == "2" and "used up" in second
