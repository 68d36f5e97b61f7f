"""Nothing is lost, or left behind, when things go wrong."""

import itertools
import json
import os
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import pytest

from tests.support.http import SESSION, STATELESS, text_of
from tests.support.services import Postgres, Redis
from tests.support.sites import ON_POSTGRES, Sites, eventually, needs_services, redis_bus

UNLIMITED = {"THROTTLE": None}


class Load:
    """Writers that note which of their writes were acknowledged."""

    def __init__(self, client, pause=0.02):
        self.client, self.pause = client, pause
        self.acknowledged, self.refusals = [], []
        self._names, self._stop = itertools.count(), threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(4)
        self._writers = [self._pool.submit(self._write) for _ in range(4)]
        self.keeps_going()
        return self

    def __exit__(self, *error):
        self._stop.set()
        self._pool.shutdown()
        for writer in self._writers:
            writer.result()

    def keeps_going(self):
        target = len(self.acknowledged) + 10
        eventually(lambda: len(self.acknowledged) >= target)

    def check(self, site):
        notes = Counter(text for text in site.sql("SELECT text FROM desk_note"))
        rows = site.sql(
            "SELECT arguments FROM mcp_tools_toolcall WHERE tool = 'write_note' AND outcome = 'ok'"
        )
        audited = [(json.loads(row) if isinstance(row, str) else row)["text"] for row in rows]
        assert set(notes.values()) == {2}  # Whole, and once.
        assert sorted(audited) == sorted(notes) and set(self.acknowledged) <= set(notes)

    def _write(self):
        for _ in range(3000):
            if self._stop.wait(0.005):
                return
            text = f"load-{next(self._names)}"
            with suppress(OSError, HTTPException, ValueError, IndexError):  # The worker is gone.
                message = self.client.start("write_note", text=text, pause=self.pause).final
                if "error" in message or message["result"].get("isError"):
                    self.refusals.append(
                        message.get("error", {}).get("message") or text_of(message["result"])
                    )
                else:
                    self.acknowledged.append(text)


def test_sixteen_parallel_writers_all_succeed_on_stock_settings(sites, entry):
    with sites() as site:
        clients = [site.serve(entry=entry).client(), site.serve(entry=entry).client()] * 8

        def write(client):  # Together they outlast SQLite's five-second busy timeout.
            return [client.call("write_note", text="x", pause=pause) for pause in (0.35, 0, 0)]

        with ThreadPoolExecutor(16) as pool:
            results = [result for results in pool.map(write, clients) for result in results]
        assert not [result for result in results if result.get("isError")]
        assert site.notes("x") == 96 and site.outcomes("x") == ["ok"] * 48


def test_killing_a_worker_loses_no_acknowledged_write(sites):
    with sites(MCP_TOOLS=UNLIMITED) as site:
        doomed, survivor = site.serve(), site.serve()
        client = doomed.client().on(SESSION)
        with Load(client) as load:
            doomed.kill()
            load.client = client.but(port=survivor.port)
            load.keeps_going()
        load.check(site)
        assert load.refusals == []


@pytest.mark.parametrize("program", ["uvicorn", "daphne"])
def test_sigterm_ends_streams_and_calls_and_leaves_nothing_half_done(sites, program, entry):
    with sites(MCP_TOOLS=UNLIMITED) as site:
        server, gate = site.serve(program, entry), site.gate()
        client = server.client()
        session = client.on(SESSION)
        streams = [client.listen(), session.listen(), session.start("name_note")]
        streams += [
            c.start(tool, gate=gate.name)
            for c in (client, session)
            for tool in ("hold_sync", "hold_async")
        ]
        with Load(client) as load:
            server.process.terminate()
            server.process.wait(45)  # The gate never opens, so a server that waited would hang.
        load.check(site)
        assert not site.notes(gate.name)
        if program == "uvicorn":
            assert (
                "result" in streams[0].final
                and "shutting down" in streams[3].final["error"]["message"]
            )


@needs_services
def test_calls_fail_clearly_while_postgres_is_down_and_then_recover(tmp_path_factory, entry):
    with (
        Postgres() as postgres,
        Sites(tmp_path_factory, postgres.url) as sites,
        sites(
            MCP_TOOLS=UNLIMITED,
            DATABASE={"CONN_MAX_AGE": 600 if entry == "router" else 0},
            # A recheck that fell in the outage would end the stream.
            CONSTANTS={"mcp_tools.server.streams.RECHECK_INTERVAL": 3600},
        ) as site,
    ):
        site.manage("mcp", "disable", "add_numbers")
        client = site.serve(entry=entry).client()
        stream = client.listen()
        with Load(client) as load:
            postgres.stop()
            for _ in range(40):
                assert "error" in client.start("add_numbers", a=1).final
            down = client.send("tools/list")
            eventually(lambda: load.refusals)
            postgres.start()
            load.keeps_going()
        assert (down.status, down.headers["Retry-After"]) == (503, "1")
        assert [refusal for refusal in load.refusals if "A database error" not in refusal] == []
        load.check(site)
        site.manage("mcp", "enable", "add_numbers")
        assert next(stream)["method"] == "notifications/tools/list_changed"


@needs_services
@pytest.mark.parametrize("layer", ["core.RedisChannelLayer", "pubsub.RedisPubSubChannelLayer"])
def test_listeners_get_later_changes_after_redis_restarts(sites, layer):
    with (
        Redis() as redis,
        sites(
            MCP_TOOLS={**UNLIMITED, "BUS": "channels"},
            **redis_bus(redis.url, f"channels_redis.{layer}"),
        ) as site,
    ):
        listener, client = site.serve().client(), site.serve().client()
        stream = listener.listen(resourceSubscriptions=["notes://before", "notes://after"])
        client.text("announce_note", text="before")
        assert next(stream)["params"]["uri"] == "notes://before"
        with Load(client) as load:
            redis.stop()
            assert client.text("announce_note", text="during") == "Done."
            redis.start()
            load.keeps_going()
        with ThreadPoolExecutor(1) as pool:
            heard = pool.submit(next, stream)
            eventually(lambda: client.text("announce_note", text="after") and heard.done())
        assert heard.result()["params"]["uri"] == "notes://after" and load.refusals == []


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_clients_that_vanish_leave_nothing_behind(sites, entry):
    with sites() as site:
        server, gate = site.serve(entry=entry), site.gate()
        client = server.client()
        session = client.on(SESSION)

        def holdings():
            held, sockets = json.loads(client.text("count_holdings")), 0
            for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
                with suppress(FileNotFoundError):
                    sockets += os.readlink(link).startswith("socket")
            return Counter(held, sockets=sockets)

        idle = holdings() | holdings() | holdings()
        for _ in range(5):
            with socket.create_connection(("127.0.0.1", server.port)) as half:
                half.sendall(
                    b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"
                )
            streams = [client.on(revision).listen() for revision in (SESSION, STATELESS)]
            streams += [client.start(tool, gate=gate.name) for tool in ("hold_sync", "hold_async")]
            for stream in (*streams, session.start("name_note")):
                stream.close()
        eventually(lambda: holdings() <= idle)
        eventually(lambda: not site.sql("SELECT key FROM mcp_tools_pushedquestion"))
        assert not ON_POSTGRES or eventually(lambda: site.connections() == 0)
        assert "Traceback" not in server.log and "never retrieved" not in server.log


def test_a_slow_writer_holds_up_no_reader_and_no_audit_row_is_lost(sites, entry):
    with sites() as site, ThreadPoolExecutor(1) as pool:
        client, gate = site.serve(entry=entry).client(), site.gate()
        client.tools()
        writer = pool.submit(client.text, "write_then_hold", gate=gate.name)
        gate.reached()
        assert [client.text("add_numbers", a=9182) for _ in range(6)] == ["9183"] * 6
        gate.open()
        assert writer.result() == gate.name
        eventually(lambda: site.outcomes("9182") == ["ok"] * 6)


def test_a_command_does_not_exit_ahead_of_its_audit_row(sites):
    patient = {"mcp_tools.database.sqlite.BACKLOG_GRACE": 60}
    with sites(CONSTANTS=patient) as site, ThreadPoolExecutor(1) as pool:
        gate = site.gate()
        pool.submit(site.serve().client().text, "write_then_hold", gate=gate.name)
        gate.reached()
        call = ["-m", "django", "mcp", "call", "add_numbers", '{"a": 9182}']
        with site.start(*call, stdout=subprocess.PIPE) as command:
            assert command.stdout.readline() == b"9183\n"
            gate.open()
        assert site.outcomes("9182") == ["ok"]
