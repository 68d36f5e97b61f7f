"""Batches and expect among real processes."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.http import SESSION, text_of
from tests.support.sites import ON_POSTGRES, eventually

APPS = ["tests.site.batches"]


@pytest.fixture(scope="module")
def site(sites):
    with sites(MORE_APPS=APPS) as site:
        site.first, site.second = site.serve(), site.serve()
        yield site


@pytest.fixture
def notes(site):
    """The ids of two notes that say "old"."""
    site.sql("DELETE FROM desk_note")
    site.sql("INSERT INTO desk_note (text) VALUES ('old'), ('old')")
    return site.sql("SELECT id FROM desk_note ORDER BY id")


def texts(site):
    return site.sql("SELECT text FROM desk_note ORDER BY id")


def around(gate, ids, text):
    """Calls that change one note, wait at a gate, and change the other."""
    one, other = ({"name": "change_desk_note", "arguments": {"id": n, "text": text}} for n in ids)
    return [one, {"name": "pause", "arguments": {"gate": gate.name}}, other]


def test_a_killed_batch_leaves_nothing_and_its_key_is_free(site, notes):
    gate, server = site.gate(), site.serve()
    arguments = {"calls": around(gate, notes, "new"), "key": "k"}
    reply = server.client().start("run_batch", **arguments)
    assert next(reply)["params"]["progress"] == 1
    gate.reached()
    server.kill()
    assert texts(site) == ["old", "old"] and site.outcomes(gate.name) == []
    gate.open()
    assert json.loads(site.first.client().text("run_batch", **arguments))["calls"] == 3
    assert texts(site) == ["new", "new"] and site.outcomes(gate.name) == ["ok"]


def test_a_cancelled_batch_leaves_nothing(site, notes):
    gate, client = site.gate(), site.first.client().on(SESSION)
    reply = client.start("run_batch", id="mine", calls=around(gate, notes, "new"))
    gate.reached()
    client.cancel("mine")
    assert eventually(lambda: site.outcomes(gate.name)) == ["cancelled"]
    reply.close()
    assert texts(site) == ["old", "old"]


def test_batches_over_the_same_rows_in_opposite_orders_both_end(site, notes):
    gates = {"up": site.gate(), "down": site.gate()}
    ways = {"up": (site.first, notes), "down": (site.second, notes[::-1])}
    with ThreadPoolExecutor() as pool:
        replies = {}
        for text, (server, ids) in ways.items():
            calls = around(gates[text], ids, text)
            replies[text] = pool.submit(server.client().call, "run_batch", calls=calls)
            if ON_POSTGRES or text == "up":  # On SQLite the second waits for the first to end.
                gates[text].reached()
        for gate in gates.values():
            gate.open()
        results = {text: reply.result() for text, reply in replies.items()}
    saved = [text for text, result in results.items() if not result.get("isError")]
    assert len(saved) == (1 if ON_POSTGRES else 2) and texts(site) == [saved[-1]] * 2
    for text in results.keys() - saved:
        assert "nothing in the batch was saved" in text_of(results[text])
        assert "send the batch again" in text_of(results[text])


def test_two_batches_with_one_key_run_once(site, notes):
    gate, text = site.gate(), secrets.token_hex(4)
    add = {"name": "add_desk_note", "arguments": {"text": text}}
    arguments = {"calls": [add, {"name": "pause", "arguments": {"gate": gate.name}}], "key": text}
    with ThreadPoolExecutor() as pool:
        first = pool.submit(site.first.client().text, "run_batch", **arguments)
        gate.reached()
        second = pool.submit(site.second.client().text, "run_batch", **arguments)
        wait_for_a_blocked_query(site)
        gate.open()
        assert first.result() == second.result() and site.notes(text) == 1


@pytest.mark.parametrize(
    "tool, table, field",
    [("change_desk_note", "desk_note", "text"), ("partial_update_project", "desk_project", "name")],
)
def test_expect_sees_an_edit_that_has_yet_to_commit(site, tool, table, field):
    site.sql(f"DELETE FROM {table}")
    site.sql(f"INSERT INTO {table} (id, {field}) VALUES (900, 'old')")
    gate, change = site.gate(), {"id": 900, "expect": {field: "old"}}
    calls = [
        {"name": tool, "arguments": {**change, field: "first"}},
        {"name": "pause", "arguments": {"gate": gate.name}},
    ]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(site.first.client().text, "run_batch", calls=calls)
        gate.reached()
        second = pool.submit(site.second.client().call, tool, **change, **{field: "second"})
        wait_for_a_blocked_query(site)
        gate.open()
        assert first.result() and '"first"' in text_of(second.result())
    assert site.sql(f"SELECT {field} FROM {table}") == ["first"]


def wait_for_a_blocked_query(site):
    if ON_POSTGRES:
        blocked = f"datname = '{site.name}' AND wait_event_type = 'Lock'"
        eventually(lambda: site.sql(f"SELECT pid FROM pg_stat_activity WHERE {blocked}"))
