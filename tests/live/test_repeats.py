"""A write whose reply was lost, and the call that repeats it, among real processes."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection

import pytest
from django.db import connection

from tests.live.test_stdio import serving
from tests.stored.conftest import TASKS
from tests.support.http import SESSION, STATELESS, OverSocket, text_of
from tests.support.sites import eventually

APPS = {"MORE_APPS": ["tests.site.repeats"]}
NOTICE = "reply to an identical earlier call"
LONG_AGO = "'2020-01-01 00:00:00'"


@dataclass
class Impatient(OverSocket):
    """It gives the open connection, and reads nothing."""

    def transmit(self, method, body, headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(method, self.path, body, headers)
        return connection


@pytest.fixture(scope="module")
def site(sites):
    # A background call's client is still waiting when it leaves, however late that is.
    with sites(**APPS, CONSTANTS={"mcp_tools.server.tasks.FIRST_WAIT": 3600}) as site:
        site.workers = {entry: site.serve(entry=entry) for entry in ("router", "view")}
        yield site


@pytest.fixture
def client(site):
    return site.workers["router"].client().on(SESSION)


@pytest.fixture
def gate(site):
    yield (gate := site.gate())
    gate.open()
    eventually(lambda: not marks(site))
    site.sql("DELETE FROM mcp_tools_lostreply")


def marks(site):
    rows = site.sql("SELECT id FROM mcp_tools_lostreply WHERE is_running")
    return rows or list(site.folder.glob("db.sqlite3-mcp/*"))


def replies(site):
    return site.sql("SELECT reply FROM mcp_tools_lostreply WHERE NOT is_running")


def hang_up(connection):
    """The server has seen it, once that has closed its own end."""
    with closing(connection):
        connection.sock.shutdown(socket.SHUT_WR)
        while connection.sock.recv(65_536):
            pass


def leave(client, gate, tool, params=None, **arguments):
    """Call a tool, and hang up while it is at the gate."""
    params = {"name": tool, "arguments": {"gate": gate.name, **arguments}, **(params or {})}
    connection = Impatient(**vars(client)).send(
        "tools/call", {**params, "_meta": {"progressToken": 1}}
    )
    gate.reached()
    hang_up(connection)


def lose(site, client, gate, tool="add", params=None, **arguments):
    """Leave, and let the call end."""
    leave(client, gate, tool, params, **arguments)
    eventually(lambda: marks(site))
    gate.open()
    eventually(lambda: not marks(site))


def is_replay(result):
    return NOTICE in text_of(result)


def held(site, client, gate, where, tool="add"):
    """The connection of a call that has stopped between rounds, and the gate that it is at."""
    pause = site.gate()
    client = client.but(headers={where: pause.name})
    connection = Impatient(**vars(client)).start(tool, gate=gate.name)
    pause.reached()
    return connection, pause


def waiting(site, client, gate, tool="add"):
    """The connection of a repeat that has found the first call running."""
    connection, pause = held(site, client, gate, "Before-Round-2", tool)
    pause.open()
    return connection


def body_of(connection):
    with closing(connection):
        return connection.getresponse().read().decode()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "revision, tool",
    [
        (SESSION, "add"),
        (SESSION, "add_async"),
        (STATELESS, "add_and_linger"),
        (STATELESS, "add_loosely"),
    ],
)
def test_a_repeat_gets_the_lost_reply_once_from_any_worker(
    site, entry, gate, revision, tool, stream
):
    client = site.workers[entry].client().on(revision)
    other = client.but(port=site.workers["view" if entry == "router" else "router"].port)
    lose(site, client, gate, tool, stream=stream)
    (key,) = site.sql(f"SELECT id FROM desk_note WHERE text = '{gate.name}'")
    assert [each[:7] for each in replies(site)] == ["sealed:"]

    reply, notice = other.call(tool, stream=stream, gate=gate.name)["content"]
    assert reply["text"] == f"note {key}" and NOTICE in notice["text"]
    assert site.notes(gate.name) == 1
    details = "SELECT detail FROM mcp_tools_toolcall ORDER BY id DESC LIMIT 1"
    eventually(lambda: "Nothing was run" in site.sql(details)[0])

    assert not is_replay(other.call(tool, stream=stream, gate=gate.name))
    assert site.notes(gate.name) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_arrives_is_not_kept(site, entry, gate, stream):
    client = site.workers[entry].client().on(SESSION)
    gate.open()
    for _ in range(5):
        reply = client.start("add", gate=gate.name, stream=stream)
        assert not is_replay(next(each for each in reply if "result" in each)["result"])
        reply.close()
    assert site.notes(gate.name) == 5 and not replies(site)


@pytest.mark.parametrize("is_overtaken", [False, True])
def test_a_write_whose_client_leaves_before_it_begins_is_left_to_its_repeat(
    site, client, gate, is_overtaken
):
    gate.open()
    connection, pause = held(site, client, gate, "Before-Round-1")
    hang_up(connection)
    other = client.but(port=site.workers["view"].port)
    if is_overtaken:
        result = other.call("add", gate=gate.name)
    pause.open()
    if not is_overtaken:
        result = other.call("add", gate=gate.name)
    eventually(lambda: len(site.outcomes(gate.name)) == 2)
    assert site.notes(gate.name) == 1 and not is_replay(result)
    assert sorted(site.outcomes(gate.name)) == ["cancelled", "ok"]


def test_a_quick_repeat_waits_for_the_first(site, client, gate):
    leave(client, gate, "add")
    repeat = waiting(site, client, gate)
    gate.open()
    assert NOTICE in body_of(repeat) and site.notes(gate.name) == 1


@pytest.mark.parametrize(
    "revision, arguments", [(STATELESS, {}), (SESSION, {"fail_once": True})], ids=["stop", "error"]
)
def test_a_call_that_rolled_back_leaves_nothing(site, client, gate, revision, arguments):
    client = client.on(revision)
    lose(site, client, gate, **arguments)
    assert not is_replay(client.call("add", gate=gate.name, **arguments))
    assert site.notes(gate.name) == 1


def test_repeats_wait_for_the_first_and_only_one_gets_its_reply(site, client, gate):
    leave(client, gate, "add")
    eventually(lambda: marks(site))
    repeats = [waiting(site, client.but(port=each.port), gate) for each in site.workers.values()]
    gate.open()
    assert sorted(NOTICE in body_of(each) for each in repeats) == [False, True]
    assert site.notes(gate.name) == 2


def test_a_repeat_that_gives_up_waiting_leaves_the_reply_for_the_next(site, client, gate):
    leave(client, gate, "add")
    hang_up(waiting(site, client, gate))
    gate.open()
    assert is_replay(client.call("add", gate=gate.name)) and site.notes(gate.name) == 1


def test_a_repeat_whose_client_has_left_does_not_run_once_another_has_the_reply(site, client, gate):
    leave(client, gate, "add")
    repeat, pause = held(site, client, gate, "Before-Round-2")
    hang_up(repeat)
    gate.open()
    assert is_replay(client.call("add", gate=gate.name))
    pause.open()
    eventually(lambda: len(site.outcomes(gate.name)) == 3)
    assert sorted(site.outcomes(gate.name)) == ["cancelled", "ok", "ok"]
    assert site.notes(gate.name) == 1


def test_a_repeat_runs_if_the_first_calls_worker_died(site, client, gate):
    doomed = site.serve()
    leave(client.but(port=doomed.port), gate, "add")
    (mark,) = eventually(lambda: marks(site))
    repeat = waiting(site, client, gate)
    doomed.kill()
    gate.open()
    site.sql(f"UPDATE mcp_tools_lostreply SET expires_at = {LONG_AGO}")
    if not isinstance(mark, str):
        os.utime(mark, (0, 0))
    assert NOTICE not in body_of(repeat) and site.notes(gate.name) == 1
    site.sql("DELETE FROM mcp_tools_lostreply")


def test_only_a_write_by_the_same_credential_cancels_the_reply(site, client, gate):
    lose(site, client, gate)
    token = site.python("-c", ISSUE).strip()
    assert not is_replay(client.but(token=token).on(STATELESS).call("add", gate=gate.name))
    client.text("add_numbers", a=1)
    assert client.call("write_note", text="failed", fail=True)["isError"]
    assert len(replies(site)) == 1
    assert not is_replay(client.call("add", gate=gate.name, stream=False))
    assert not is_replay(client.call("add", gate=gate.name)) and site.notes(gate.name) == 4


ISSUE = """
import django
django.setup()
from mcp_tools.models import AccessToken
from tests.site.desk.models import Member
print(AccessToken.objects.issue(Member.objects.get(email="boss@example.com"), "second")[1])
"""


def test_a_write_cancels_a_call_that_is_still_running(site, client, gate):
    leave(client, gate, "add_and_linger")
    eventually(lambda: marks(site))
    client.text("write_note", text="between")
    gate.open()
    assert not is_replay(client.call("add_and_linger", gate=gate.name))
    assert site.notes(gate.name) == 2


def test_a_reply_that_is_lost_twice_is_kept_again(site, client, gate):
    lose(site, client, gate)
    repeat, pause = held(site, client, gate, "After-Round-1")
    assert not replies(site)
    hang_up(repeat)
    pause.open()
    eventually(lambda: len(site.outcomes(gate.name)) == 2 and replies(site))
    assert text_of(client.call("add", gate=gate.name)).count(NOTICE) == 1
    assert site.notes(gate.name) == 1


def test_daphne_notices_that_a_client_has_left(site, entry, gate):
    client = site.serve("daphne", entry).client().on(SESSION)
    lose(site, client, gate)
    assert is_replay(client.call("add", gate=gate.name))
    assert not is_replay(client.call("add", gate=gate.name))


def test_a_write_costs_one_query_and_a_read_none(http):
    def count(tool, **arguments):
        queries = []

        def note(execute, sql, *rest):
            queries.append(sql)
            return execute(sql, *rest)

        with connection.execute_wrapper(note):
            http.text(tool, **arguments)
        return sum("lostreply" in sql for sql in queries)

    assert (count("write_note", text="one"), count("describe_caller")) == (1, 0)


def test_a_reply_expires(site, client, gate):
    lose(site, client, gate)
    site.sql(f"UPDATE mcp_tools_lostreply SET expires_at = {LONG_AGO}")
    assert not is_replay(client.call("add", gate=gate.name))


def test_a_repeat_passes_the_gate(site, client, gate):
    lose(site, client, gate, "add_if_allowed")
    site.sql("UPDATE desk_member SET is_superuser = false")
    try:
        assert "Unknown tool" in client.start("add_if_allowed", gate=gate.name).refusal[2]
    finally:
        site.sql("UPDATE desk_member SET is_superuser = is_staff")
    assert is_replay(client.call("add_if_allowed", gate=gate.name))
    eventually(lambda: sorted(site.outcomes(gate.name)) == ["denied", "ok", "ok"])


def test_a_repeat_does_not_use_up_the_tools_limit(site, client, gate):
    lose(site, client, gate, "add_rarely")
    results = [client.call("add_rarely", gate=gate.name) for _ in range(3)]
    assert [is_replay(each) for each in results] == [True, False, False]
    assert [bool(each.get("isError")) for each in results] == [False, False, True]


def test_a_cancellation_that_comes_too_late_loses_the_reply(site, client, gate):
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(lambda: client.start("add_and_linger", id="late", gate=gate.name).final)
        gate.reached()
        client.cancel("late")
        gate.open()
        first.result()
    assert is_replay(client.call("add_and_linger", gate=gate.name))


@pytest.mark.parametrize("with_answer", [False, True])
def test_a_call_that_asked_first_is_not_asked_again(site, client, gate, with_answer):
    client = client.on(STATELESS)
    asked = client.call("add_if_confirmed", gate=gate.name)
    yes = {"action": "accept", "content": {"confirm": True}}
    answer = {
        "requestState": asked["requestState"],
        "inputResponses": dict.fromkeys(asked["inputRequests"], yes),
    }
    lose(site, client, gate, "add_if_confirmed", answer)
    params = {"name": "add_if_confirmed", "arguments": {"gate": gate.name}}
    assert is_replay(client.result("tools/call", {**params, **(answer if with_answer else {})}))
    eventually(lambda: site.outcomes(gate.name) == ["ok", "ok"])
    assert site.notes(gate.name) == 1


@pytest.mark.parametrize("has_tasks", [False, True])
def test_a_call_that_waits_for_approval_is_stored_once(site, client, gate, has_tasks):
    lose(site, client, gate, "add_if_approved")
    if has_tasks:
        client = client.on(STATELESS).but(capabilities=TASKS)
    said = str(client.call("add_if_approved", gate=gate.name))
    stored = f"SELECT id FROM mcp_tools_storedcall WHERE masked_arguments LIKE '%{gate.name}%'"
    (call_id,) = site.sql(stored)
    assert call_id in said and NOTICE in said and ("taskId" in said) == has_tasks


def test_a_background_call_gives_its_result_to_the_repeat(site, client, gate):
    leave(client.on(STATELESS), gate, "add_later")
    eventually(lambda: marks(site) or replies(site))
    gate.open()
    eventually(lambda: site.outcomes(gate.name) == ["ok"])
    said = text_of(client.call("add_later", gate=gate.name))
    assert said.startswith("note ") and NOTICE in said and site.notes(gate.name) == 1


def test_a_call_by_name_is_repeated_through_call_write_tool(sites):
    with sites(**APPS, MCP_TOOLS={"LISTING": "search"}) as site:
        client, gate = site.serve().client().on(SESSION), site.gate()
        lose(site, client, gate)
        assert is_replay(client.call("call_write_tool", name="add", arguments={"gate": gate.name}))


def test_anonymous_callers_get_no_reply_of_anothers(sites):
    with sites(**APPS, MCP_TOOLS={"ALLOW_ANONYMOUS": True}) as site:
        client, gate = site.serve().client(None).on(SESSION), site.gate()
        leave(client, gate, "add")
        gate.open()
        eventually(lambda: site.outcomes(gate.name))
        assert not is_replay(client.call("add", gate=gate.name)) and site.notes(gate.name) == 2


def test_a_write_is_replayed_only_if_the_sites_middleware_commits_it(sites):
    with sites(**APPS, MORE_MIDDLEWARE=["tests.site.faults.middleware.in_a_transaction"]) as site:
        client, gate = site.serve(entry="view").client().on(SESSION), site.gate()
        lose(site, client, gate)
        # This waits for the rollback. On SQLite, a transaction of the middleware's cannot.
        site.sql("UPDATE desk_note SET text = text")
        assert not is_replay(client.call("add", gate=gate.name))
        assert site.notes(gate.name) == 1
        eventually(lambda: not marks(site))

        # The client leaves during a commit hook, when the view has long returned.
        leave(client, gate := site.gate(), "add_and_linger")
        eventually(lambda: marks(site))
        repeat = waiting(site, client, gate, "add_and_linger")
        gate.open()
        assert NOTICE in body_of(repeat) and site.notes(gate.name) == 1
        eventually(lambda: not marks(site))

        # It stays through a slow hook, so its next call is a call of its own.
        gate = site.gate()
        patient = Impatient(**vars(client)).start("add_and_linger", gate=gate.name)
        eventually(lambda: marks(site))
        gate.open()
        assert NOTICE not in body_of(patient)
        assert not is_replay(client.call("add_and_linger", gate=gate.name))
        assert site.notes(gate.name) == 2


def test_a_reply_outlives_a_broken_pipe(site, gate):
    with serving(site, STATELESS) as pipe:
        pipe.start("add", gate=gate.name)
        gate.reached()
        with open(os.devnull) as nothing:  # This closes our end of the pipe.
            os.dup2(nothing.fileno(), pipe.process.stdout.fileno())
        gate.open()
        eventually(lambda: replies(site))
    with serving(site, STATELESS) as pipe:
        pipe.start("add", gate=gate.name)
        assert is_replay(pipe.read()["result"]) and site.notes(gate.name) == 1
