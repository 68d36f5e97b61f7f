"""Recording beside the site's own transactions: no lock of its own, and no wrong old value."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from django.db import connection, connections, transaction
from django.db.models import F

from mcp_tools.changes.data import as_lines
from tests.changes.models import Box, Shelf, Van
from tests.support.services import MariaDB, find_program
from tests.support.sites import eventually

pytestmark = [
    pytest.mark.skipif(connection.vendor == "sqlite", reason="needs PostgreSQL or MariaDB"),
    pytest.mark.usefixtures("tables"),
    pytest.mark.django_db(transaction=True),
]
on_postgres = pytest.mark.skipif(connection.vendor != "postgresql", reason="needs PostgreSQL")
on_mariadb = pytest.mark.skipif(connection.vendor != "mysql", reason="needs MariaDB")

SHARE = "FOR KEY SHARE" if connection.vendor == "postgresql" else "LOCK IN SHARE MODE"
WAITING = {
    "postgresql": "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' "
    "AND datname = current_database()",
    "mysql": "SELECT variable_value FROM information_schema.global_status "
    "WHERE variable_name = 'innodb_row_lock_current_waits'",
}


def sql(statement, on=connection):
    with on.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


@contextmanager
def person(*statements):
    """Someone else's transaction, which commits at the end."""
    other = connection.copy()
    other.inc_thread_sharing()
    try:
        other.set_autocommit(False)
        for statement in statements:
            sql(statement, other)
        yield other
        other.commit()
    finally:
        other.close()


@contextmanager
def meanwhile(work):
    """Run it in a thread, and go on once it waits for a lock, or else has ended."""

    def body():
        try:
            return work()
        finally:
            connections.close_all()

    waiting = int(sql(WAITING[connection.vendor]))
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(body)
        eventually(lambda: future.done() or int(sql(WAITING[connection.vendor])) > waiting)
        yield future


@pytest.fixture
def shelves():
    Shelf.objects.bulk_create(Shelf(id=n, code=n, stock=n) for n in (1, 2, 3))


def race(work, first, *then):
    """The person runs `first`, and the rest once `work` waits. Neither may fail."""
    with person(first) as other, meanwhile(work) as agent:
        try:
            for statement in then:
                sql(statement, other)
            other.commit()
        finally:
            other.rollback()
    return agent.result()


def restock(pk):
    return f"UPDATE changes_shelf SET stock = 10 WHERE id = {pk}"


def add_one(rows):
    return lambda: rows.update(stock=F("stock") + 1)


@pytest.mark.parametrize("atomic", [True, False])
def test_one_rows_old_value_is_what_a_concurrent_write_left(run, shelves, atomic):
    changes = race(lambda: run(add_one(Shelf.objects.filter(pk=2)), atomic=atomic), restock(2))
    assert changes["complete"] and as_lines(changes)[1] == "  stock: 10 → 11"


@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.parametrize("verb", ["update", "delete", "upsert"])
def test_a_row_that_changes_under_a_write_to_many_is_only_counted(run, atomic, verb):
    shelf = Shelf.objects.create()
    Box.objects.bulk_create(Box(id=n, shelf=shelf, note="old") for n in (1, 2, 3))

    def write() -> None:
        if verb == "upsert":
            upsert([Box(id=n, shelf=shelf, note="new") for n in (1, 2, 3)], "note")
        else:
            Box.objects.update(note="new") if verb == "update" else Box.objects.all().delete()

    edit = "UPDATE changes_box SET note = 'theirs' WHERE id = 2"
    changes = race(lambda: run(write, atomic=atomic), edit)
    assert sorted(row["pk"] for row in changes["rows"]) == ["1", "3"]
    assert changes["unlisted"] == [{"model": "changes.Box", "count": 1}]


def test_a_row_that_changes_between_two_of_a_calls_commits_makes_it_incomplete(run, shelves):
    def write() -> None:
        add_one(Shelf.objects.filter(pk=1))()
        with person(restock(1)):
            pass
        add_one(Shelf.objects.filter(pk=1))()

    assert run(write, atomic=False)["unlisted"] == [{"model": "changes.Shelf", "count": 1}]


def upsert(objects, field):
    target = ["id"] if connection.features.supports_update_conflicts_with_target else None
    type(objects[0]).objects.bulk_create(
        objects, update_conflicts=True, update_fields=[field], unique_fields=target
    )


@pytest.mark.parametrize("overwrites", [True, False])
def test_a_row_that_someone_else_added_is_not_said_to_be_created(run, overwrites):
    def write() -> None:
        if overwrites:
            upsert([Van(id=1, name="Mine"), Van(id=2)], "name")
        else:
            Van.objects.bulk_create([Van(id=1), Van(id=2)], ignore_conflicts=True)

    theirs = "INSERT INTO changes_van (id, name, state, log) VALUES (1, 'Theirs', 1, '')"
    changes = race(lambda: run(write), theirs)
    assert "1" not in [row["pk"] for row in changes["rows"]] and not changes["complete"]


def test_a_row_that_someone_else_took_away_is_not_said_to_be_changed(run, shelves):
    changes = race(lambda: run(add_one(Shelf.objects.filter(stock__lt=5))), restock(2))
    assert changes["complete"] and sorted(row["pk"] for row in changes["rows"]) == ["1", "3"]


def test_rows_that_were_only_locked_before_are_listed(run, shelves):
    def write() -> None:
        list(Shelf.objects.select_for_update())
        for _ in range(2):
            with transaction.atomic():
                add_one(Shelf.objects.all())()

    changes = race(lambda: run(write), f"SELECT id FROM changes_shelf WHERE id = 2 {SHARE}")
    assert changes["complete"] and "  stock: 2 → 4" in as_lines(changes)


@on_postgres
def test_a_row_that_a_new_foreign_key_points_to_is_listed(run, shelves):
    with person(f"SELECT id FROM changes_shelf WHERE id = 2 {SHARE}"):
        assert run(add_one(Shelf.objects.all()))["complete"]


@pytest.mark.parametrize(
    "write",
    [
        lambda: add_one(Shelf.objects.order_by("-pk"))(),
        lambda: add_one(Shelf.objects.filter(box__note=""))(),
        lambda: add_one(Shelf.objects.filter(pk=1, pk__in=Box.objects.values("shelf")))(),
        lambda: add_one(Shelf.objects.filter(pk__in=Shelf.objects.select_for_update()))(),
        lambda: Box.objects.filter(shelf__stock=1).delete(),
        lambda: Box.objects.filter(pk=1, shelf__stock=1).delete(),
    ],
    ids=["ordered", "join", "subquery", "locking subquery", "joined delete", "one joined delete"],
)
def test_a_write_runs_as_it_was_written_and_no_row_is_locked_before_it(run, shelves, write):
    Box.objects.create(id=1, shelf_id=1)
    writes = []

    def look(execute, statement, *rest):
        if statement.startswith(("UPDATE", "DELETE")) and "changes_" in statement:
            writes.append(statement)
            with person(
                *(f"SELECT id FROM changes_{t} FOR UPDATE NOWAIT" for t in ("shelf", "box"))
            ):
                pass
        return execute(statement, *rest)

    with connection.execute_wrapper(look):
        with transaction.atomic():
            write()
            transaction.set_rollback(True)
        run(lambda: write() and None)
    assert len(writes) == 2 and writes[0] == writes[1]


@on_mariadb
def test_an_ordered_update_does_not_deadlock(run, shelves):
    race(
        lambda: run(add_one(Shelf.objects.filter(pk__lte=3).order_by("-pk"))),
        restock(3),
        restock(1),
    )
    assert [each.stock for each in Shelf.objects.order_by("pk")] == [11, 3, 11]


def test_a_delete_through_a_join_does_not_deadlock(run, shelves):
    Box.objects.create(shelf_id=1)
    lock = f"SELECT id FROM changes_shelf WHERE id = 1 {SHARE}"
    race(lambda: run(lambda: Box.objects.filter(shelf__code=1).delete()[0]), lock, restock(1))
    assert not Box.objects.exists()


def test_a_change_of_a_unique_value_does_not_deadlock(run, shelves):
    lock = f"SELECT id FROM changes_shelf WHERE id = 1 {SHARE}"
    then = [restock(1)] if connection.vendor == "postgresql" else []  # MariaDB's would anyway.
    race(lambda: run(lambda: Shelf.objects.filter(pk=1).update(code="new")), lock, *then)
    assert Shelf.objects.get(pk=1).code == "new"


def test_the_sites_own_update_of_the_same_rows_does_not_deadlock(run):
    Van.objects.bulk_create(Van(id=n + 1) for n in range(3_000))
    sql("UPDATE changes_van SET name = 'An edit moves a row to the end' WHERE id % 10 = 1")
    if connection.vendor == "postgresql":
        sql("ANALYZE changes_van")

    def drive():
        return Van.objects.filter(pk__lte=900).update(state=F("state") + 1)

    with person("SELECT id FROM changes_van WHERE id = 452 FOR UPDATE") as third:  # noqa: SIM117
        with meanwhile(drive) as site, meanwhile(lambda: run(drive)) as agent:
            third.commit()
    changes = agent.result()
    assert site.result() == Van.objects.filter(state=3).count() == 900
    assert all(row["fields"][0]["old"] == 2 for row in changes["rows"])


@on_postgres
def test_writes_take_no_subtransactions(run, shelves):
    def save() -> None:
        for stock in range(200):
            Shelf(id=1000 + stock, code=stock + 10).save()
            if stock % 20 == 0:
                Shelf.objects.filter(pk__gt=1000 + stock - 2).update(stock=stock)

    assert run(save)["complete"]
    assert sql("SELECT count(DISTINCT xmin::text) FROM changes_shelf WHERE id >= 1000") == 1


@on_postgres
@pytest.mark.skipif(not find_program("mariadbd"), reason="needs MariaDB")
def test_all_of_this_holds_on_mariadb():
    files = [f"tests/changes/test_{name}.py" for name in ("concurrency", "exact", "property")]
    with MariaDB() as server:
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
        env = {**os.environ, "DATABASE_URL": server.url, "PYTEST_ADDOPTS": ""}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-5_000:]
