"""An undo that meets another, or an edit, in a second process has one outcome."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.http import text_of
from tests.support.sites import ON_POSTGRES, eventually


@pytest.fixture(scope="module")
def site(sites):
    with sites(MORE_APPS=["tests.site.history", "auditlog"]) as site:
        site.create_tables()
        site.manage("mcp", "enable", "undo_call")
        site.clients = [site.serve().client() for _ in range(2)]
        site.clients[0].text("add_page", title="new")
        yield site


def undo_behind(site, clients, title):
    """Undo a change to "wrong" from each client, while an uncommitted edit has the row."""
    first = site.clients[0]
    first.text("retitle_pages", title="right")
    first.text("retitle_pages", title="wrong")
    (call,) = site.sql("SELECT max(id) FROM mcp_tools_toolcall")
    with ThreadPoolExecutor() as pool:
        gate = site.gate()
        edit = pool.submit(first.text, "retitle_pages", title=title, gate=gate.name)
        gate.reached()
        undos = [pool.submit(client.call, "undo_call", id=call) for client in clients]
        if ON_POSTGRES:
            waiting = f"wait_event_type = 'Lock' AND datname = '{site.name}'"
            query = f"SELECT pid FROM pg_stat_activity WHERE {waiting}"
            eventually(lambda: len(site.sql(query)) == len(clients))
        gate.open()
        assert edit.result() == "Done."
        return [text_of(each.result()) for each in undos]


def test_of_two_undos_one_succeeds(site):
    refused, done = sorted(undo_behind(site, site.clients, "wrong"))
    assert "has been undone already" in refused and "Updated 1 page" in done
    assert site.sql("SELECT title FROM history_page") == ["right"]
    history = site.sql("SELECT title FROM history_historicalpage ORDER BY history_id")
    assert history[-3:] == ["right", "wrong", "wrong"]


def test_an_edit_that_commits_while_an_undo_waits_is_kept(site):
    (refused,) = undo_behind(site, site.clients[1:], "edited")
    assert 'is now "edited"' in refused
    assert site.sql("SELECT title FROM history_page") == ["edited"]
