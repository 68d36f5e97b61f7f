"""The Tools pages on real servers: the console's stream, and writes beside a busy tool."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import httpx2
import pytest

from tests.support.sites import eventually

TOOLS = "/admin/mcp_tools/toolsetting/"


@pytest.fixture(scope="module")
def site(sites):
    middleware = ["tests.site.stand_ins.sync_tenant", "django.middleware.gzip.GZipMiddleware"]
    with sites(MORE_MIDDLEWARE=middleware, DATABASE={"ATOMIC_REQUESTS": True}) as site:
        yield site


@pytest.fixture(scope="module")
def servers(site):
    return {"asgi": site.serve("uvicorn", "view"), "wsgi": site.serve("wsgi")}


class Staff:
    def __init__(self, server):
        self.site = server.site
        self.http = httpx2.Client(base_url=server.url, timeout=60, trust_env=False)
        self.http.get("/admin/login/")
        self.post("/admin/login/", username="boss@example.com", password="boss")
        self.http.get(TOOLS)

    def page(self, tool, name):
        (key,) = self.site.sql(f"SELECT id FROM mcp_tools_toolsetting WHERE name = '{tool}'")
        return f"{TOOLS}{key}/{name}/"

    def post(self, path, **data):
        return self.http.post(path, data=data, headers=self.headers)

    @property
    def headers(self):
        return {"X-CSRFToken": self.http.cookies["csrftoken"], "Tenant": "acme"}

    @contextmanager
    def run(self, tool, gate):
        """The stream's messages, from the first step on."""
        headers = {**self.headers, "Accept": "application/x-ndjson"}
        with self.http.stream(
            "POST", self.page(tool, "try"), data=form(gate), headers=headers
        ) as reply:
            messages = map(json.loads, reply.iter_lines())
            assert next(each for each in messages if each != {"steps": []}) == {"steps": ["1"]}
            yield messages


def form(gate):
    return {"form_id": gate.name, "argument-gate": gate.name, "understood": "on"}


@pytest.fixture(scope="module")
def staff(servers):
    staff = {kind: Staff(server) for kind, server in servers.items()}
    yield staff
    for each in staff.values():
        each.http.close()


@pytest.mark.parametrize("kind", ["asgi", "wsgi"])
def test_progress_arrives_while_the_tool_runs_inside_the_middleware(site, staff, kind):
    gate = site.gate()
    with staff[kind].run("report_tenant", gate) as messages:
        gate.open()
        assert ">acme</pre>" in list(messages)[-1]["html"]


@pytest.mark.parametrize("tool", ["hold_sync", "hold_async"])
@pytest.mark.parametrize("kind, other", [("asgi", "wsgi"), ("wsgi", "asgi")])
def test_dropping_the_stream_cancels_and_any_worker_can_say_so(site, staff, kind, other, tool):
    gate = site.gate()
    with staff[kind].run(tool, gate):
        pass
    page = staff[other].post(staff[other].page(tool, "try"), **form(gate), stop="yes")
    assert "The call was cancelled." in page.text
    assert eventually(lambda: site.outcomes(gate.name)) == ["cancelled"]
    assert site.notes(gate.name) == 0


def test_one_form_sent_to_two_workers_at_once_runs_once(site, staff):
    gate, other = site.gate(), staff["wsgi"]
    with staff["asgi"].run("hold_sync", gate) as messages, ThreadPoolExecutor() as pool:
        repeat = pool.submit(other.post, other.page("hold_sync", "try"), **form(gate))
        wait([repeat], 0.3)
        gate.open()
        assert "mcp-result" in list(messages)[-1]["html"]
        assert "The run succeeded." in repeat.result().text
    assert site.notes(gate.name) == 1


def test_staff_wait_their_turn_behind_a_tool_that_is_writing(site, servers, staff):
    gate, me = site.gate(), staff["wsgi"]
    site.sql(
        "INSERT INTO mcp_tools_toolsetting (registry, name, title, guidance, confirm, throttle) "
        "VALUES ('default', 'retired', '', '', false, '')"
    )
    (key,) = site.sql("SELECT id FROM mcp_tools_toolsetting WHERE name = 'meet_sync'")
    writes = [
        (me.page("add_numbers", "change"), {"guidance": "Patience."}),
        (me.page("name_note", "switch"), {"switch": "off"}),
        (me.page("draw_picture", "reset"), {"confirmed": "yes"}),
        (me.page("retired", "delete"), {"post": "yes"}),
        (TOOLS, {"action": "pin", "_selected_action": key}),
    ]
    with ThreadPoolExecutor(8) as pool:
        pool.submit(servers["asgi"].client().call, "write_then_hold", gate=gate.name)
        gate.reached()
        replies = [pool.submit(me.post, path, **data) for path, data in writes]
        wait(replies, 0.7)  # One that does not wait has failed by then.
        gate.open()
        assert [reply.result().status_code for reply in replies] == [302] * len(writes)
    assert "Patience." in site.sql("SELECT guidance FROM mcp_tools_toolsetting")
