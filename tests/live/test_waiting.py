"""What may happen to a stored call between the server that took it and the process that runs it."""

import pytest

from tests.live.test_stored import JOBS, LONG_AGO, begin, tasks
from tests.live.test_withdrawal import Agent
from tests.oauth.conftest import AUTHENTICATORS
from tests.support.http import text_of

# Approves a call, and so runs it, in a process whose code may differ from the server's.
APPROVE = """
import contextlib, sys, django
django.setup()
from django.core.management import CommandError, call_command
from mcp_tools import registry, tool
{deploy}
with contextlib.suppress(CommandError):  # The tests read a failure as the agent does.
    call_command("mcp", "approve", sys.argv[1], "--user", "boss@example.com")
"""
REMOVE = "del registry.tools['guarded_job']"
REPLACE = f"""{REMOVE}
@tool(approval=True)
def guarded_job(gate: str, loudly: bool = True) -> None: ...
"""


@pytest.fixture
def site(sites):
    with sites(
        MORE_APPS=JOBS, MCP_TOOLS={**AUTHENTICATORS, "MAX_STORED_CALLS_PER_USER": 2}
    ) as site:
        site.server = site.serve()
        yield site


def start(client, gate):
    gate.open()
    return client.call("guarded_job", gate=gate.name)["structuredContent"]["call_id"]


def approve(site, call_id, deploy=""):
    (script := site.folder / "approve.py").write_text(APPROVE.format(deploy=deploy))
    site.python(str(script), call_id)
    return site.server.client("clerk").call("check_call", call_id=call_id, wait=30)


@pytest.mark.parametrize(
    "deploy, reason",
    [
        ("call_command('mcp', 'disable', 'guarded_job')", "disabled"),
        (REMOVE, "removed"),
        (REPLACE, "changed"),
    ],
    ids=["disabled", "removed", "changed"],
)
def test_a_tool_that_is_no_longer_the_same_does_not_run(site, deploy, reason):
    call_id = start(site.server.client("clerk"), gate := site.gate())
    result = approve(site, call_id, deploy)
    assert result["isError"] and reason in text_of(result).replace("changed nothing", "")
    assert site.notes(gate.name) == 0


def test_a_withdrawn_credential_means_no_run(site):
    agent = Agent(site.server)
    call_id = start(agent.holding(agent.sign_in()), gate := site.gate())
    agent.withdraw()
    assert "no longer valid" in text_of(approve(site, call_id))
    assert site.notes(gate.name) == 0


def test_a_token_that_was_refreshed_and_has_expired_still_stands(site):
    agent = Agent(site.server)
    call_id = start(agent.holding(tokens := agent.sign_in()), gate := site.gate())
    assert agent.refresh(tokens).status_code == 200
    site.sql(f"UPDATE oauth2_provider_accesstoken SET expires = {LONG_AGO}")
    assert text_of(approve(site, call_id)).startswith("process ")
    assert site.notes(gate.name) == 1


def test_the_cap_holds_across_workers_and_ended_calls_are_erased_then_removed(site):
    one, other = tasks(site.server), tasks(site.serve())
    started = [begin(client, "guarded_job", site.gate()) for client in (one, other)]
    assert "which is the limit" in text_of(one.call("guarded_job", gate="third"))
    held = "SELECT count(*) FROM mcp_tools_storedcall WHERE arguments <> '' OR caller <> ''"
    assert site.sql(held) == [2]
    for task in started:
        other.result("tasks/cancel", task)
    assert site.sql(held) == [0]
    site.sql(f"UPDATE mcp_tools_storedcall SET expires_at = {LONG_AGO}")
    site.manage("mcp", "cleanup")
    assert site.sql("SELECT id FROM mcp_tools_storedcall") == []
