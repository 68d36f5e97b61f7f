"""On SQLite, audit rows that wait for the lock are written together."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, connections, transaction
from django.db.models.signals import post_save

from mcp_tools.models import ToolCall, sqlite
from tests.support.sites import ON_POSTGRES, eventually

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.skipif(ON_POSTGRES, reason="is about SQLite"),
]


@pytest.fixture
def commits(monkeypatch):
    """For each commit, on any thread, an entry that is added once it has succeeded."""
    made, backend = [], type(connections["default"])
    commit = backend.commit
    monkeypatch.setattr(backend, "commit", lambda self: (commit(self), made.append(1)))
    return made


def insert_behind_a_writer(rows):
    with sqlite.writing(ToolCall), ThreadPoolExecutor(len(rows)) as pool:
        connection.cursor().execute("SELECT 1")  # Takes the lock.
        list(pool.map(sqlite.insert_without_waiting, rows))


def test_waiting_rows_share_one_commit(commits):
    insert_behind_a_writer([ToolCall(tool=str(n)) for n in range(8)])
    eventually(lambda: len(commits) >= 2)  # The writer's, and theirs.
    assert sorted(ToolCall.objects.values_list("tool", flat=True)) == list("01234567")
    assert len(commits) == 2


def test_a_row_that_cannot_be_written_takes_no_other_with_it(commits, caplog):
    insert_behind_a_writer([ToolCall(tool="a"), ToolCall(tool=None), ToolCall(tool="b")])
    eventually(lambda: len(commits) == 3 and "Could not write the row" in caplog.text)
    assert sorted(ToolCall.objects.values_list("tool", flat=True)) == ["a", "b"]


def test_a_hook_that_fails_after_the_commit_does_not_double_the_rows(caplog):
    def add_hook(**kwargs):
        transaction.on_commit(lambda: 1 / 0)

    post_save.connect(add_hook, ToolCall)
    try:
        insert_behind_a_writer([ToolCall(tool="a"), ToolCall(tool="b")])
        eventually(lambda: "A hook failed" in caplog.text)
    finally:
        post_save.disconnect(add_hook, ToolCall)
    assert ToolCall.objects.count() == 2
