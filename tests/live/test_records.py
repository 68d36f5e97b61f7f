"""Calls that wait for a person, and staff who write while agents do, on real workers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.live.test_oauth import Person
from tests.support.http import SESSION, text_of
from tests.support.sites import ON_POSTGRES, eventually

TOKENS = "/admin/mcp_tools/accesstoken/"


@pytest.fixture(scope="module")
def site(sites):
    # The worst case for the admin: messages in the session, and little patience from SQLite.
    database = {} if ON_POSTGRES else {"OPTIONS": {"timeout": 0.5}}
    with sites(
        MCP_TOOLS={"SELF_SERVICE_TOKENS": True},
        MESSAGE_STORAGE="django.contrib.messages.storage.session.SessionStorage",
        DATABASE={"ATOMIC_REQUESTS": True, **database},
    ) as site:
        site.make_only_writers_wait()
        site.workers = site.serve(entry="router"), site.serve(entry="view")
        yield site


@pytest.fixture(scope="module")
def staff(site):
    with httpx2.Client(base_url=site.workers[0].url, trust_env=False, timeout=60) as browser:
        browser.form = lambda path: Person.fields(None, browser.get(path))
        signing_in = {"username": "boss@example.com", "password": "boss"}
        browser.post("/admin/login/", data=browser.form("/admin/login/") | signing_in)
        yield browser


def issue(site, staff, name):
    (boss,) = site.sql("SELECT id FROM desk_member WHERE email = 'boss@example.com'")
    return staff.form(f"{TOKENS}add/") | {"user": boss, "name": name}


def rows(site, client):
    query = "SELECT outcome || ': ' || detail FROM mcp_tools_toolcall WHERE client = '{}'"
    return site.sql(query.format(client))


def endings(site, client):
    return eventually(lambda: (found := rows(site, client)) != ["asked: "] and found)


@pytest.mark.parametrize(
    "how, worker, ending",
    [
        ("answered", 0, "ok: "),
        ("cancelled", 0, "cancelled: The client cancelled the call."),
        ("dropped", 1, "cancelled: The client cancelled the call."),
        ("ended", 0, "cancelled: The session has ended."),
    ],
)
def test_a_question_has_one_ending(site, how, worker, ending):
    client = site.workers[worker].client().but(name=how).on(SESSION)
    stream = client.start("name_note", id=77)
    question = next(stream)
    if how == "answered":
        client.but(port=site.workers[1 - worker].port).answer(question, text="named")
        assert "result" in stream.final  # A reply that was lost would go to the next such call.
    elif how == "cancelled":
        client.cancel(77)
    elif how == "dropped":
        stream.close()
    elif how == "ended":
        client.post(b"", method="DELETE")
    assert endings(site, how) == [ending]
    stream.close()


def test_a_question_that_is_ignored_has_one_ending(sites):
    with sites(
        MCP_TOOLS={"ASK_TIMEOUT": 0.2},
        DATABASE={"ATOMIC_REQUESTS": True},
        CONSTANTS={"mcp_tools.calls.rounds.SWEEP_SIZE": 0},  # Or a sweep might end it first.
    ) as site:
        list(site.serve(entry="view").client().but(name="ignored").on(SESSION).start("name_note"))
        ending = "cancelled: The user did not answer within 0.2 seconds."
        assert endings(site, "ignored") == [ending]


def test_replays_at_once_on_two_workers_are_one_call(site):
    clients = [worker.client().but(name="replayed") for worker in site.workers]
    for client in clients:  # So that neither worker is still starting when the other replays.
        client.tools()
    asked = clients[0].call("name_note")
    answer = {"action": "accept", "content": {"text": "once"}}
    retry = {"name": "name_note", "requestState": asked["requestState"]}
    retry["inputResponses"] = dict.fromkeys(asked["inputRequests"], answer)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda client: client.send("tools/call", retry).final, clients * 3))
    assert rows(site, "replayed") == ["ok: "] and site.notes("once") == 1


@pytest.mark.parametrize("page", [f"{TOKENS}add/", "/connected-apps/"])
def test_posts_at_once_issue_one_token(site, staff, page):
    form = issue(site, staff, page) | staff.form(page) | {"access": "read", "days": 30}
    with ThreadPoolExecutor(6) as pool:
        urls = [worker.url + page for worker in site.workers] * 3
        statuses = sorted(pool.map(lambda url: staff.post(url, data=form).status_code, urls))
    assert statuses == [200] + [302 if "admin" in page else 409] * 5
    assert site.sql("SELECT name FROM mcp_tools_accesstoken").count(page) == 1


def test_staff_wait_their_turn_behind_a_slow_tool(site, staff):
    staff.post(f"{TOKENS}add/", data=issue(site, staff, "doomed"))
    (doomed,) = site.sql("SELECT id FROM mcp_tools_accesstoken WHERE name = 'doomed'")
    site.workers[0].client().but(name="doomed").on(SESSION)
    (session,) = site.sql("SELECT id FROM mcp_tools_session WHERE client_name = 'doomed'")
    form = issue(site, staff, "queued")
    posts = {
        f"{TOKENS}add/": form,
        f"{TOKENS}{doomed}/change/": form | {"name": "renamed"},
        f"{TOKENS}{doomed}/revoke/": form,
        "/admin/mcp_tools/session/": form | {"action": "end", "_selected_action": session},
    }
    gate = site.gate()
    with ThreadPoolExecutor(5) as pool:
        slow = pool.submit(site.workers[1].client().call, "write_then_hold", gate=gate.name)
        gate.reached()
        replies = [pool.submit(staff.post, path, data=data) for path, data in posts.items()]
        time.sleep(1)  # Past SQLite's own timeout.
        gate.open()
    assert [reply.result().status_code for reply in replies] == [200, 302, 302, 302]
    assert text_of(slow.result()) == gate.name
    assert site.sql("SELECT name FROM mcp_tools_accesstoken WHERE revoked_at IS NOT NULL") == [
        "renamed"
    ]
    assert session not in site.sql("SELECT id FROM mcp_tools_session")


def test_staff_issue_tokens_beside_busy_agents(site, staff):
    done = threading.Event()

    def call(client):
        while not done.is_set():
            client.call("write_note", text="busy")

    with ThreadPoolExecutor(3) as pool:
        agents = [pool.submit(call, site.workers[0].client()) for _ in range(3)]
        try:
            forms = (issue(site, staff, "busy") for _ in range(8))
            statuses = [staff.post(f"{TOKENS}add/", data=form).status_code for form in forms]
        finally:
            done.set()
    assert statuses == [200] * 8 and not any(agent.exception() for agent in agents)
