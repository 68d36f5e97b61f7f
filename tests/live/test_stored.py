"""Stored calls among real processes, some of which are killed."""

import os
import secrets
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.live.test_stdio import Pipe
from tests.stored.conftest import TASKS
from tests.support.http import SESSION, STATELESS, text_of
from tests.support.sites import ON_POSTGRES, REDIS_URL, eventually, needs_services

JOBS = ["tests.site.jobs"]
LONG_AGO = "'2020-01-01 00:00:00'"

# Each contender waits for a line, so that all of them decide at the same moment.
DECIDE = """
import sys, django
django.setup()
from mcp_tools.testing import MCPClient
from tests.site.desk.models import Member
client = MCPClient(Member.objects.get(email="boss@example.com"))
print("ready", flush=True)
for line in sys.stdin:
    try:
        getattr(client, sys.argv[1])(line.strip())
        print("won", flush=True)
    except django.core.exceptions.PermissionDenied:
        print("lost", flush=True)
"""


@pytest.fixture(scope="module")
def site(sites):
    # A run that is past its time limit ends itself, however slowly, and is not taken for hung.
    with sites(MORE_APPS=JOBS, CONSTANTS={"mcp_tools.stored.worker.HANG_GRACE": 60}) as site:
        site.server = site.serve()
        yield site


@pytest.fixture(scope="module")
def queued_site(sites):
    backend = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
    options = {} if ON_POSTGRES else {"OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 30}}
    with sites(MORE_APPS=[*JOBS, "django_tasks_db"], TASKS=backend, DATABASE=options) as site:
        site.manage("migrate", "django_tasks_database")
        site.server = site.serve()
        yield site


def tasks(server):
    return server.client("clerk").but(capabilities=TASKS)


def begin(client, tool, gate):
    return {"taskId": client.call(tool, gate=gate.name)["taskId"]}


def reaching(client, task, status):
    def look():
        state = client.result("tasks/get", task)
        return state["status"] == status and state

    return eventually(look)


def fall_silent(site):
    """As if nothing had been heard of any call for a long while."""
    site.sql("DELETE FROM mcp_tools_heartbeat")
    site.sql(f"UPDATE mcp_tools_storedcall SET updated_at = {LONG_AGO}")


@contextmanager
def process(site, *arguments, **pipes):
    with site.start(*arguments, **pipes) as started:
        try:
            yield started
        finally:
            os.killpg(started.pid, signal.SIGKILL)


def db_worker(site):
    options = ["--interval", "0.1", "--no-startup-delay", "--no-reload"]
    return process(site, "-m", "django", "db_worker", *options)


def test_after_a_kill_a_transaction_takes_effect_once_and_any_other_call_fails(site):
    doomed, client = site.serve(), tasks(site.server)
    loose, whole = site.gate(), site.gate()
    loose_task = begin(tasks(doomed), "loose_job", loose)
    loose.reached()
    whole_task = begin(tasks(doomed), "job", whole)
    whole.reached()
    doomed.kill()
    loose.open(), whole.open(), fall_silent(site)
    assert "may have made changes" in reaching(client, loose_task, "failed")["error"]["message"]
    result = reaching(client, whole_task, "completed")["result"]
    assert text_of(result) == f"process {site.server.process.pid}"
    assert (site.notes(whole.name), site.notes(loose.name)) == (1, 1)
    assert (site.outcomes(whole.name), site.outcomes(loose.name)) == (["ok"], ["error"])


def test_stdio_waits_for_its_calls_until_it_is_terminated(site):
    gate, pipes = site.gate(), dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = ["-m", "django", "mcp", "serve", "--user", "boss@example.com"]
    with site.start(*command, **pipes) as server:
        try:
            pipe = Pipe(server, STATELESS)
            pipe.start("loose_job", gate=gate.name)
            assert pipe.read()["result"]["structuredContent"]["status"] == "working"
            server.stdin.close()
            with pytest.raises(subprocess.TimeoutExpired):
                server.wait(1)
            # The first signal may only end the serving.
            eventually(lambda: server.terminate() or server.poll() is not None)
        finally:
            server.kill()
        assert server.returncode == -signal.SIGTERM and b"Traceback" not in server.stderr.read()


def test_a_cancelled_or_overdue_run_is_told_so_and_rolls_back(site):
    client, cancelled, overdue = tasks(site.server), site.gate(), site.gate()
    task = begin(client, "job", cancelled)
    cancelled.reached()
    client.result("tasks/cancel", task)
    assert "changed nothing" in reaching(client, task, "cancelled")["statusMessage"]
    failed = reaching(client, begin(client, "hasty_job", overdue), "failed")
    assert failed["statusMessage"] == "The call timed out after 0.5 seconds. It changed nothing."
    assert (site.notes(cancelled.name), site.notes(overdue.name)) == (0, 0)
    for gate in (cancelled, overdue):
        assert eventually(lambda gate=gate: site.outcomes(gate.name)) == ["cancelled"]


def test_a_listener_hears_of_each_status(site):
    client, gate = tasks(site.server), site.gate()
    task = begin(client, "report", gate)
    eventually(lambda: "Counting (3 of 10)" in client.result("tasks/get", task)["statusMessage"])
    stream = client.listen(taskIds=[task["taskId"], "unknown"])
    assert stream.acknowledgement["params"]["notifications"] == {"taskIds": [task["taskId"]]}
    assert next(stream)["params"]["status"] == "working"
    gate.open()
    (key,) = next(stream)["params"]["inputRequests"]
    yes = {"action": "accept", "content": {"confirm": True}}
    client.result("tasks/update", {**task, "inputResponses": {key: yes}})
    news = next(each for each in stream if each["params"]["status"] != "working")
    assert news["method"] == "notifications/tasks" and text_of(news["params"]["result"]) == "sent"
    stream.close()
    refusal = site.server.client("clerk").listen(taskIds=[task["taskId"]]).refusal
    assert refusal[1] == -32021


def test_a_session_waits_for_the_result_and_is_asked_on_the_way(site):
    client, gate = site.server.client("clerk").on(SESSION), site.gate()
    call_id = client.call("report", gate=gate.name)["structuredContent"]["call_id"]
    gate.open()
    stream = client.start("check_call", call_id=call_id, wait=30)
    client.answer(next(stream), confirm=True)
    assert text_of(stream.final["result"]) == "sent"


def test_of_an_approval_a_rejection_and_a_cancellation_at_once_one_stands(site):
    client, pipes = tasks(site.server), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        process(site, "-c", DECIDE, "approve", **pipes, text=True) as first,
        process(site, "-c", DECIDE, "approve", **pipes, text=True) as second,
        process(site, "-c", DECIDE, "reject", **pipes, text=True) as third,
        ThreadPoolExecutor(1) as thread,
    ):
        deciders = [first, second, third]
        assert [each.stdout.readline() for each in deciders] == ["ready\n"] * 3
        for attempt in range(8):
            (gate := site.gate()).open()
            task = begin(client, "guarded_job", gate)
            racing = thread.submit(client.result, "tasks/cancel", task) if attempt % 2 else None
            for each in deciders[:: -1 if attempt % 4 > 1 else 1]:
                print(task["taskId"], file=each.stdin, flush=True)
            wins = [each.stdout.readline() == "won\n" for each in deciders]
            _ = racing and racing.result()
            end = eventually(lambda task=task: _ended(client, task))
            has_run = end["status"] == "completed" and not end["result"].get("isError")
            assert sum(wins) == 1 or (sum(wins) == 0 and end["status"] == "cancelled")
            assert site.notes(gate.name) == has_run and (any(wins[:2]) or not has_run)
            assert len(site.outcomes(gate.name)) == 1


def _ended(client, task):
    state = client.result("tasks/get", task)
    return state["status"] != "working" and state


def test_a_lost_message_a_repeated_one_and_a_killed_worker_all_give_one_effect(queued_site):
    site, client = queued_site, tasks(queued_site.server)
    lost, repeated, killed = site.gate(), site.gate(), site.gate()
    lost.open(), repeated.open()
    started = [begin(client, "job", lost)]
    site.sql("DELETE FROM django_tasks_database_dbtaskresult")
    started += [begin(client, "job", repeated), begin(client, "job", killed)]
    fall_silent(site)
    client.result("tasks/get", started[1])
    assert site.sql("SELECT count(*) FROM django_tasks_database_dbtaskresult") == [3]
    with db_worker(site):
        killed.reached()
    killed.open(), fall_silent(site)
    with db_worker(site) as worker:
        results = [text_of(reaching(client, task, "completed")["result"]) for task in started]
    assert results[0] == results[2] == f"process {worker.pid}"
    assert [site.notes(gate.name) for gate in (lost, repeated, killed)] == [1, 1, 1]


@needs_services
def test_an_rq_worker_runs_the_call(sites):
    queue = f"agents-{secrets.token_hex(4)}"
    with sites(
        MORE_APPS=[*JOBS, "django_rq", "django_tasks_rq"],
        TASKS={"default": {"BACKEND": "django_tasks_rq.RQBackend", "QUEUES": [queue]}},
        RQ_QUEUES={queue: {"URL": REDIS_URL, "DEFAULT_TIMEOUT": 3600}},
        MCP_TOOLS={"TASK_OPTIONS": {"queue_name": queue}},
    ) as site:
        server, gate = site.serve(), site.gate()
        gate.open()
        task = begin(tasks(server), "job", gate)
        assert site.notes(gate.name) == 0
        # Not --burst: on its way out, RQ may wait a minute for its pub/sub thread.
        with process(site, "-m", "django", "rqworker", queue, "--job-class", "django_tasks_rq.Job"):
            result = reaching(tasks(server), task, "completed")["result"]
        assert text_of(result) != f"process {server.process.pid}" and site.notes(gate.name) == 1
