"""Two processes with nothing in common but the database and the bus."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.http import MIDDLE, OLDEST, SESSION, STATELESS, text_of
from tests.support.sites import eventually, needs_services, redis_bus

CHANNELS = {"MCP_TOOLS": {"BUS": "channels"}}
# Rechecks would hide a bus that delivers nothing, so they are put out of reach.
RECHECKS = "mcp_tools.sessions.RECHECK_INTERVAL"
NO_RECHECKS = {RECHECKS: 3600}


@pytest.fixture(scope="module", params=["database", pytest.param("channels", marks=needs_services)])
def site(request, sites):
    bus = {**CHANNELS, **redis_bus()} if request.param == "channels" else {}
    with sites(**bus, CONSTANTS=NO_RECHECKS) as site:
        site.workers = site.serve("daphne", "view"), site.serve("uvicorn", "router", fork=False)
        yield site


@pytest.fixture(params=[1, -1], ids=["view first", "router first"])
def workers(request, site):
    return site.workers[:: request.param]


@pytest.mark.parametrize("revision", [MIDDLE, SESSION])
def test_a_question_from_one_is_answered_through_the_other(site, workers, revision):
    client, name = workers[0].client().on(revision), secrets.token_hex(4)
    elsewhere, stream = client.but(port=workers[1].port), client.start("name_note")
    question = next(stream)
    assert workers[1].client().on(revision).answer(question, text="intruder").status == 400
    assert elsewhere.answer(question, text="x" * 41).status == 202
    again = next(stream)
    assert "at most 40 characters" in again["params"]["message"]
    assert elsewhere.answer(again, text=name).status == 202
    assert text_of(stream.final["result"]) == name
    assert [site.notes(text) for text in (name, "draft", "intruder")] == [1, 0, 0]
    assert elsewhere.answer(again, text=name).status == 400


def test_ending_a_session_ends_its_open_question(workers):
    client = workers[0].client().on(SESSION)
    stream = client.start("name_note")
    next(stream)
    client.but(port=workers[1].port).post(b"", method="DELETE")
    assert "session has ended" in str(stream.final)


def test_of_many_replays_at_once_exactly_one_runs(site, workers):
    name, asked = secrets.token_hex(4), workers[0].client().call("name_note")
    answers = {
        key: {"action": "accept", "content": {"text": name}} for key in asked["inputRequests"]
    }
    retry = {"name": "name_note", "requestState": asked["requestState"], "inputResponses": answers}
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda w: w.client().send("tools/call", retry).final, workers * 3))
    assert sum("result" in reply for reply in replies) == site.notes(name) == 1


@pytest.mark.parametrize("tool", ["hold_sync", "hold_async"])
@pytest.mark.parametrize(
    "revision, how, outcome",
    [(STATELESS, "close", "cancelled"), (OLDEST, "notify", "cancelled"), (SESSION, "close", "ok")],
)
def test_cancellation_follows_the_revision(site, workers, tool, revision, how, outcome):
    client, gate = workers[0].client().on(revision), site.gate()
    stream = client.start(tool, id="job", gate=gate.name)
    next(stream)
    if how == "notify":
        assert client.but(port=workers[1].port).cancel("job").status == 202
        assert list(stream) == []
    stream.close()
    if outcome == "ok":
        workers[1].client().on(revision).cancel("job")  # Another session's request of that id.
        client.result("ping")
        gate.open()
    assert eventually(lambda: site.outcomes(gate.name)) == [outcome]
    assert site.notes(gate.name) == (outcome == "ok")


def test_a_cancelled_tool_that_holds_the_write_lock_rolls_back(site, workers):
    client, gate = workers[0].client().on(SESSION), site.gate()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(lambda: list(client.start("write_then_hold", id=7, gate=gate.name)))
        gate.reached()
        client.cancel(7)
    assert reply.result() == [] and not site.notes(gate.name)


def test_a_switch_reaches_listeners_of_both_eras_on_every_worker(site):
    clients = [
        worker.client().on(revision) for worker in site.workers for revision in (SESSION, STATELESS)
    ]
    streams = [client.listen() for client in clients]
    assert all("meet_sync" in client.tools() for client in clients)
    site.manage("mcp", "disable", "meet_sync")
    for client, stream in zip(clients, streams, strict=True):
        assert next(stream)["method"] == "notifications/tools/list_changed"
        assert "meet_sync" not in client.tools()
        stream.close()


def test_only_subscribers_who_may_read_a_resource_hear_of_it(workers):
    stateless = (
        workers[0].client("clerk").listen(resourceSubscriptions=["notes://b", "secrets://b"])
    )
    assert stateless.acknowledgement["params"]["notifications"] == {
        "resourceSubscriptions": ["notes://b"]
    }
    client = workers[0].client("clerk").on(SESSION)
    session, elsewhere = client.listen(), client.but(port=workers[1].port)
    assert elsewhere.send("resources/subscribe", {"uri": "secrets://b"}).refusal[1] == -32002
    for method, text in (("subscribe", "a"), ("subscribe", "b"), ("unsubscribe", "a")):
        elsewhere.result(f"resources/{method}", {"uri": f"notes://{text}"})
    for text in "ab":
        elsewhere.call("announce_note", text=text)
    assert next(stateless)["params"]["uri"] == next(session)["params"]["uri"] == "notes://b"
    stateless.close()
    session.close()


def test_a_sessions_stream_ends_when_replaced_or_when_the_session_does(workers):
    client = workers[0].client().on(SESSION)
    first, second = client.listen(), client.but(port=workers[1].port).listen()
    assert list(first) == []
    client.post(b"", method="DELETE")
    assert list(second) == []


@needs_services
def test_the_database_bus_delivers_a_row_that_commits_late(sites):
    insert = "INSERT INTO mcp_tools_event (topic, payload, expires_at) VALUES (%s, %s, now())"
    payload = '{"method": "notifications/%s/list_changed", "params": {}}'
    with sites() as site, psycopg.connect(site.url) as late:
        stream = site.serve().client().listen(toolsListChanged=True, promptsListChanged=True)
        late.execute(insert, ["registry:default", payload % "prompts"])
        site.manage("mcp", "disable", "meet_sync")
        assert "tools" in next(stream)["method"]
        late.commit()
        assert "prompts" in next(stream)["method"]
        late.close()


def test_a_lost_wake_up_only_delays_an_answer_or_a_cancellation(sites):
    unreachable = {
        "CHANNEL_LAYERS": {"default": {"BACKEND": "channels.layers.InMemoryChannelLayer"}}
    }
    with sites(**CHANNELS, **unreachable, CONSTANTS={RECHECKS: 0.2}) as site:
        client, gate = site.serve().client().on(SESSION), site.gate()
        elsewhere, asking = client.but(port=site.serve().port), client.start("name_note")
        elsewhere.answer(next(asking), text="late")
        assert text_of(asking.final["result"]) == "late"
        held = client.start("hold_async", id=1, gate=gate.name)
        next(held)
        elsewhere.cancel(1)
        assert list(held) == []
