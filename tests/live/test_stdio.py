"""manage.py mcp serve."""

import asyncio
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import mcp
import pytest
from mcp_types import ElicitResult

from tests.support.forks import libraries
from tests.support.http import MIDDLE, OLDEST, REVISIONS, SESSION, STATELESS, Client, text_of
from tests.support.sites import FAULTS, eventually

COMMAND = ["-m", "django", "mcp", "serve", "--user", "boss@example.com"]


@pytest.fixture(scope="module")
def site(sites):
    with sites(**FAULTS, CONSTANTS={"mcp_tools.server.shutdown.GRACE": 30}) as site:
        yield site


class Pipe:
    def __init__(self, process, revision):
        self.process, self.client = process, Client(revision=revision)

    def write(self, message):
        line = message if isinstance(message, bytes) else json.dumps(message).encode()
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def read(self):
        return json.loads(self.process.stdout.readline())

    def send(self, method, params=None, id=None):
        self.write(self.client.envelope(method, params, id))

    def start(self, tool, /, id=None, **arguments):
        params = {"name": tool, "arguments": arguments, "_meta": {"progressToken": "step"}}
        self.send("tools/call", params, id)

    def cancel(self, id):
        params = {"requestId": id}
        self.write({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params})


@contextmanager
def serving(site, revision, *options):
    with (
        (site.folder / "stderr").open("w") as log,
        # Not site.start(), as what the apps print while they load must go elsewhere too.
        libraries().fork(
            [*COMMAND, *options],
            env=site.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as process,
    ):
        try:
            pipe = Pipe(process, revision)
            if revision != STATELESS:
                offers = {"elicitation": {}}
                pipe.send("initialize", {"protocolVersion": revision, "capabilities": offers})
                assert pipe.read()["result"]["protocolVersion"] == revision
            yield pipe
            process.stdin.close()
            pipe.rest = [json.loads(line) for line in process.stdout]
            assert process.wait(45) == 0
        finally:
            process.kill()
    assert "Traceback" not in (site.folder / "stderr").read_text()


@pytest.mark.parametrize("mode, revision", [("legacy", SESSION), ("auto", STATELESS)])
def test_the_official_client_calls_is_asked_and_sees_progress(site, monkeypatch, mode, revision):
    # The client's own ten seconds include the time that the server takes to start.
    monkeypatch.setattr("mcp.client.session.DISCOVER_TIMEOUT_SECONDS", 60)
    steps = []

    async def answer(context, params):
        return ElicitResult(action="accept", content={"text": f"piped {mode}"})

    async def note(progress, total, message):
        steps.append(progress)

    async def drive():
        server = mcp.StdioServerParameters(
            command=sys.executable, args=["-u", *COMMAND], env=site.env
        )
        transport = mcp.stdio_client(server, sys.__stderr__)
        async with mcp.Client(transport, mode=mode, elicitation_callback=answer) as client:
            caller = json.loads(text_of(await client.call_tool("describe_caller")))
            assert (caller["user"], caller["revision"]) == ("boss@example.com", revision)
            assert text_of(await client.call_tool("name_note")) == f"piped {mode}"
            await client.call_tool("draw_picture", progress_callback=note)

    asyncio.run(drive())
    assert steps == [1] and site.notes(f"piped {mode}") == 1


@pytest.mark.parametrize("revision", REVISIONS)
def test_calls_run_side_by_side_can_be_cancelled_and_print_elsewhere(site, revision):
    gate = site.gate()
    with serving(site, revision) as pipe:
        pipe.start("hold_sync", id="job", gate=gate.name)
        assert pipe.read()["method"] == "notifications/progress"
        pipe.start("make_noise")
        assert text_of(pipe.read()["result"]) == "Read ''."
        pipe.cancel("job")
        assert eventually(lambda: site.outcomes(gate.name)) == ["cancelled"]
    assert pipe.rest == [] and site.sql("SELECT count(*) FROM mcp_tools_session") == [0]
    noise = ["Loading the faulty tools.", "By print.", "By descriptor.", "By a child."]
    assert (site.folder / "stderr").read_text().splitlines() == noise


@pytest.mark.parametrize("revision", [MIDDLE, STATELESS])
def test_a_switch_is_announced(site, revision):
    with serving(site, revision) as pipe:
        if revision == STATELESS:
            pipe.send("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
            assert "acknowledged" in pipe.read()["method"]
        else:  # The session's stream says on the bus that it has opened.
            opened = "mcp_tools_event JOIN mcp_tools_session ON topic = 'session:' || digest"
            eventually(lambda: site.sql(f"SELECT topic FROM {opened}"))
        site.manage("mcp", "disable", "meet_sync")
        assert pipe.read()["method"] == "notifications/tools/list_changed"
    assert len(pipe.rest) == (revision == STATELESS)


def test_bad_lines_are_answered_and_the_next_is_served(site):
    with serving(site, OLDEST) as pipe:
        for line, cause in [(b"{", "not valid JSON"), (b" x" * 3_000_000, "at most 2,621,440")]:
            pipe.write(line)
            assert cause in pipe.read()["error"]["message"]
        pipe.write(b"\r")
        pipe.write([pipe.client.envelope("ping", id="a"), pipe.client.envelope("nope", id="b")])
        assert [sorted(each) for each in pipe.read()] == [
            ["id", "jsonrpc", "result"],
            ["error", "id", "jsonrpc"],
        ]


def test_the_end_of_input_answers_what_was_sent_and_withdraws_questions(site):
    with serving(site, SESSION) as pipe:
        pipe.start("name_note")
        question = pipe.read()
        pipe.start("add_numbers", id="sum", a=1)
    assert [text_of(each["result"]) for each in pipe.rest if each.get("id") == "sum"] == ["2"]
    assert {"requestId": question["id"]} in [each.get("params") for each in pipe.rest]


def test_a_further_registry_and_a_user_who_is_deactivated(sites):
    with sites() as site, serving(site, STATELESS, "--registry", "staff") as pipe:
        pipe.start("count_members")
        assert text_of(pipe.read()["result"]) == "2"
        site.sql("UPDATE desk_member SET is_active = false")
        pipe.start("count_members")
        assert "inactive" in pipe.read()["error"]["message"]


def test_a_large_file_is_on_the_clients_own_disk_until_it_expires(site):
    with serving(site, STATELESS) as pipe:
        pipe.start("export_much")
        (link,) = pipe.read()["result"]["content"]
    url = urlsplit(link["uri"])
    path = Path(url.path)
    assert (url.scheme, path.name, path.read_bytes()) == ("file", "b.csv", b"a,b\n" * 50_000)
    assert path.parent.stat().st_mode & 0o077 == 0
    site.sql("UPDATE mcp_tools_storedfile SET expires_at = '2020-01-01'")
    site.manage("mcp", "cleanup")
    assert not path.parent.exists()
