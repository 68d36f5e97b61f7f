"""What calls changed, where that takes real threads, locks and a second database."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.sites import FAULTS, eventually


@pytest.fixture(scope="module")
def site(sites):
    with sites() as other:
        settings = {
            "MORE_DATABASES": {"other": {"URL": other.url}},
            "DATABASE": {"CONN_MAX_AGE": 60},
        }
        with sites(**FAULTS, **settings) as site:
            site.client = site.serve().client()
            yield site


def changes(site, name):
    """The outcome and the database of each recorded change to a note with that text."""
    return site.sql(
        "SELECT outcome || ' ' || c.database FROM mcp_tools_change c "
        f"JOIN mcp_tools_toolcall t ON t.id = c.call_id WHERE name = '{name}' ORDER BY 1"
    )


def test_each_database_has_what_stands_in_it(site):
    site.client.call("write_twice", text="both")
    site.client.call("write_twice", text="failed", fail=True)
    stalled = site.gate()
    stalled.in_time(site.client).call("write_elsewhere_and_stall", gate=stalled.name)
    assert changes(site, "both") == ["ok default", "ok other"]
    assert eventually(lambda: changes(site, "failed")) == ["error other"]
    assert eventually(lambda: changes(site, stalled.name)) == ["cancelled other"]


def test_what_a_stopped_async_tool_goes_on_to_write_is_recorded(site, entry):
    late, left, client = site.gate(), site.gate(), site.serve(entry=entry).client()
    stream = client.start("write_around_a_gate", gate=left.name)
    left.reached()
    stream.close()
    assert late.in_time(client).call("write_past_a_timeout", gate=late.name)["isError"]
    assert eventually(lambda: site.outcomes(left.name)) == ["cancelled"]
    late.open()
    left.open()
    expected = ["cancelled default"] * 2
    eventually(lambda: changes(site, late.name) == changes(site, left.name) == expected)


def test_calls_at_the_same_time_keep_their_own_changes(site):
    def call(number):
        if number % 2:
            return site.client.call("act_then_write", gate=f"note-{number}")
        return site.client.call("write_and_announce", text=f"note-{number}")

    with ThreadPoolExecutor(6) as pool:
        assert not any(result.get("isError") for result in pool.map(call, range(12)))
    eventually(lambda: all(changes(site, f"note-{number}") for number in range(12)))
    calls = json.loads(site.manage("mcp", "calls", "note-", "--json"))
    assert len(calls) == 12
    for each in calls:
        assert [row["name"] for row in each["changes"]["rows"]] == [*each["arguments"].values()]
