"""Staff decide and cancel stored calls, from the command and in the admin of a real server."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.support.sites import ON_POSTGRES

BOSS = ("--user", "boss@example.com")
CALL_IN_A_TERMINAL = """
import io, sys
from django.core.management import call_command
for line in ("count_as_task", "count_if_wanted", "count_if_wanted --revision=2025-06-18"):
    sys.stdin = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})("y")
    call_command("mcp", "call", *line.split(), "--user=boss@example.com")
"""


@pytest.fixture(scope="module")
def server(sites):
    # With so little patience of SQLite's own, a write that does not wait its turn fails.
    database = {"ATOMIC_REQUESTS": True, **({} if ON_POSTGRES else {"OPTIONS": {"timeout": 1}})}
    with sites(MORE_APPS=["tests.site.office"], DATABASE=database) as site:
        site.make_only_writers_wait()
        site.sql("INSERT INTO desk_note (text) VALUES ('Buy milk')")
        yield site.serve()


@pytest.fixture(scope="module")
def post(server):
    """Posts a form to one of the app's admin pages, as the boss, and gives the page after it."""
    with httpx2.Client(base_url=server.url, trust_env=False, timeout=60) as browser:

        def send(path, **data):
            data["csrfmiddlewaretoken"] = browser.cookies["csrftoken"]
            return browser.post(f"/admin/{path}", data=data, follow_redirects=True).text

        browser.get("/admin/login/")
        send("login/?next=/admin/", username="boss@example.com", password="boss")
        yield lambda path, **data: send(f"mcp_tools/{path}", **data)


def start(server, tool, **arguments):
    return server.client("clerk").call(tool, **arguments)["structuredContent"]["call_id"]


def column(server, name, call_id):
    return server.site.sql(f"SELECT {name} FROM mcp_tools_storedcall WHERE id = '{call_id}'")[0]


def test_approve_runs_the_call_and_says_how_it_ended(server):
    call_id = start(server, "rewrite_notes", text="Buy tea")
    assert "finished:\n  | Rewrote 1." in server.site.manage("mcp", "approve", call_id, *BOSS)
    assert server.site.notes("Buy tea") == 1
    with pytest.raises(AssertionError, match=r"returned an error:\s+\| Out of stock"):
        server.site.manage("mcp", "approve", start(server, "order_paper"), *BOSS)


def test_call_waits_for_a_background_tool_and_asks_its_questions(server):
    printed = server.site.manage("shell", "-v0", "-c", CALL_IN_A_TERMINAL)
    assert printed.splitlines() == ["Counted."] * 3


def test_two_clicks_at_once_wait_behind_a_slow_tool_and_act_once(server, post):
    call_id, gate = start(server, "order_paper"), server.site.gate()
    form = {"decision": "reject", "version": column(server, "version", call_id)}
    with ThreadPoolExecutor(3) as pool:
        slow = pool.submit(server.client().text, "write_then_hold", gate=gate.name)
        gate.reached()
        clicks = [pool.submit(post, f"approval/{call_id}/change/", **form) for _ in range(2)]
        time.sleep(1.5)  # Past the point where SQLite would give up.
        gate.open()
        assert slow.result() and all("Rejected" in click.result() for click in clicks)
    logged = f"SELECT change_message FROM django_admin_log WHERE object_id = '{call_id}'"
    assert server.site.sql(logged) == ["Rejected."]


def test_cancel_stops_a_run_that_is_writing(server, post):
    gate = server.site.gate()
    call_id = start(server, "import_notes", gate=gate.name)
    gate.reached()
    assert "boss@example.com cancelled the call." in post(f"storedcall/{call_id}/cancel/")
    assert column(server, "status", call_id) == "cancelled"
    assert server.site.notes(gate.name) == 0
