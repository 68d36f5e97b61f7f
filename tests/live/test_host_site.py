"""Nothing that agents do may take the site's other pages down."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.http import SESSION, raw_call, text_of
from tests.support.sites import FAULTS, eventually, needs_services


def page_status(server):
    """That of a page which needs the database."""
    browser = server.client().but(path="/admin/", headers={"Cookie": f"sessionid={'x' * 32}"})
    reply = browser.post(b"", method="GET")
    reply.close()
    return reply.status


@needs_services
def test_streamed_calls_through_the_view_give_their_connections_back(sites):
    with sites(
        DATABASE={"OPTIONS": {"pool": {"min_size": 1, "max_size": 4, "timeout": 20}}},
        NO_COLLECTOR=True,
    ) as site:
        server = site.serve(entry="view")
        client = server.client()
        for tool in ("hold_sync", "hold_async") * 5:
            reply = client.start(tool, gate=(gate := site.gate()).name)
            next(reply)
            gate.open()
            assert text_of(reply.final["result"]) == gate.name
        for tool in ("hurry_sync", "hurry_async") * 3:
            assert "timed out" in text_of(client.call(tool, gate="never"))
        # Gone before, while and after the reply is on its way out through the middleware.
        for step, tool in enumerate(("hold_sync", "hold_async") * 40):
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                connection.sendall(raw_call(client, tool, gate="never"))
                time.sleep(0.015 + step * 0.0003)
        assert page_status(server) == 302
        eventually(lambda: text_of(client.call("add_numbers", a=1)) == "2")  # Once a slot is free.
        assert "Traceback" not in server.log


def test_requests_whose_clients_left_mid_stream_are_freed(sites, entry):
    with sites(**FAULTS) as site:
        client = site.serve(entry=entry).client()
        for tool in ("hold_sync", "hold_async") * 8:
            stream = client.start(tool, gate="never")
            next(stream)
            stream.close()
        eventually(lambda: int(client.text("count_requests")) < 4)


def test_under_gevent_tools_and_pages_run_side_by_side(sites):
    with sites(**FAULTS) as site, ThreadPoolExecutor(12) as pool:
        server, gate = site.serve("gevent", fork=False), site.gate()
        client = server.client()
        held = [
            pool.submit(client.text, tool, gate=gate.name)
            for tool in ("hold_sync", "hold_async") * 4
        ]
        gate.reached()
        assert set(pool.map(lambda _: page_status(server), range(40))) == {302}
        assert client.text("add_numbers", a=1) == "2"
        gate.open()
        assert [call.result() for call in held] == [gate.name] * 8 and site.notes(gate.name) == 8
        assert "timed out" in text_of(client.call("hurry_async", gate="never"))
        stuck = pool.submit(client.call, "never_return", gate=(gate := site.gate()).name)
        assert eventually(lambda: site.outcomes(gate.name)) == ["cancelled"]
        gate.open()
        assert "timed out" in text_of(stuck.result()) and "Traceback" not in server.log


def test_under_wsgi_a_sync_tool_has_no_event_loop_and_can_still_be_cancelled(sites):
    with sites(**FAULTS) as site, ThreadPoolExecutor(1) as pool:
        client, gate = site.serve("wsgi").client().on(SESSION), site.gate()
        assert client.text("find_event_loop") == "[]"
        held = pool.submit(client.start, "hold_sync", id="job", gate=gate.name)
        gate.reached()
        client.but(port=site.serve().port).cancel("job")
        assert "cancelled" in held.result().refusal[2] and not site.notes(gate.name)


def test_a_worker_that_has_served_its_share_ends_its_streams_and_finishes_its_calls(sites, entry):
    with sites() as site:
        server = site.serve(entry=entry, options="--limit-max-requests 3")
        client, gate = server.client(), site.gate()
        streams = [client.listen(), client.on(SESSION).listen()]
        running = client.start("hold_sync", gate=gate.name)
        client.tools(), client.tools()
        assert "result" in streams[0].final and list(streams[1]) == []
        gate.open()
        assert text_of(running.final["result"]) == gate.name
        assert server.process.wait(45) == 0


def test_open_questions_are_capped_for_each_user(sites, entry):
    with sites(MCP_TOOLS={"MAX_STREAMS_PER_USER": 2}) as site:
        server = site.serve(entry=entry)
        client = server.client().on(SESSION)
        waiting = [(stream := client.start("name_note"), next(stream)) for _ in range(2)]
        assert "already have 2 questions open" in text_of(client.call("name_note"))
        assert "id" in next(server.client("clerk").on(SESSION).start("name_note"))
        client.answer(waiting[0][1], text="done")
        assert text_of(waiting[0][0].final["result"]) == "done"
        assert "method" in next(client.start("name_note"))


def test_a_full_server_refuses_strangers_and_finishes_what_it_has_begun(sites):
    limits = {"THREADS": 1, "MAX_QUEUED_CALLS": 0}
    with sites(**FAULTS, MCP_TOOLS=limits) as site, ThreadPoolExecutor(1) as pool:
        server, gate, acted = site.serve(), site.gate(), site.gate()
        client = server.client()
        held = client.start("hold_sync", gate=gate.name)
        assert client.start("describe_caller").status == 503
        assert client.but(token="mcp_wrong").start("describe_caller").status == 401
        assert "Unknown tool" in server.client("clerk").start("delete_notes").refusal[2]
        begun = pool.submit(client.text, "act_then_write", gate=acted.name)
        acted.reached()
        gate.open()
        assert begun.result() == acted.name and "result" in held.final
        assert site.notes(acted.name) == 1


def test_an_abandoned_async_call_keeps_its_slot_while_its_thread_runs(sites, entry):
    with sites(**FAULTS, MCP_TOOLS={"MAX_CALLS_PER_USER": 1}) as site:
        client, gate = site.serve(entry=entry).client(), site.gate()
        stream = client.start("block_a_thread", gate=gate.name)
        gate.reached()
        stream.close()
        assert eventually(lambda: site.outcomes(gate.name)) == ["cancelled"]
        assert "already have 1 calls running" in text_of(client.call("add_numbers", a=1))
        gate.open()
        eventually(lambda: text_of(client.call("add_numbers", a=1)) == "2")


def test_a_task_that_a_tool_leaves_running_can_still_query(sites, entry):
    with sites(**FAULTS) as site:
        gate = site.gate()
        assert site.serve(entry=entry).client().text("leave_a_task", gate=gate.name) == "Done."
        gate.open()
        eventually(lambda: site.notes(gate.name))


def test_the_router_sends_the_signals_on_which_libraries_clear_their_threads(sites):
    with sites(**FAULTS) as site:
        client = site.serve().client()
        for tool in ("list_thread_locals", "list_thread_locals_async") * 6:
            assert client.text(tool) == '["has_started"]'


@pytest.mark.parametrize("program", ["uvicorn", "wsgi"])
def test_a_decorator_around_an_endpoint_is_never_skipped(sites, program):
    with sites(ROOT_URLCONF="tests.site.faults.urls") as site:
        client = site.serve(program, "router").client().but(path="/g")
        assert client.start("report_key").status == 403
        client = client.but(headers={"Key": "brass"}).on(SESSION)
        assert client.text("report_key").startswith("brass")
        if program == "uvicorn":
            asking = client.start("report_key", ask=True)
            client.answer(next(asking))
            assert text_of(asking.final["result"]) == "brass SiteRequest"
