import json
import threading
from contextlib import suppress

import pytest
from asgiref.sync import sync_to_async
from django.core.cache import caches
from django.core.management import call_command
from django.db import DataError, OperationalError, connection, connections, transaction
from django.db.models import F
from django.utils import timezone
from pydantic import SecretStr

from mcp_tools import Context, Hint, ToolError
from mcp_tools.changes import log, recorder
from mcp_tools.changes.data import as_lines
from mcp_tools.changes.log import changes_of
from mcp_tools.changes.recorder import Recorder
from mcp_tools.changes.tables import Table, table_of
from mcp_tools.models import AccessToken, ToolCall
from mcp_tools.models.audit import Change
from tests.changes.models import Box, Fridge, Label, Safe, Shelf, Van

pytestmark = [pytest.mark.usefixtures("tables"), pytest.mark.django_db]
committing = pytest.mark.django_db(transaction=True)
on_postgres = pytest.mark.skipif(connection.vendor != "postgresql", reason="needs PostgreSQL")

NOTHING = {"rows": [], "unlisted": [], "complete": True}


@pytest.fixture
def shelf():
    return Shelf.objects.create(code="A-1", name="Tea")


def rename(name="Coffee"):
    return Shelf.objects.update(name=name)


def sql(statement, *params):
    with connection.cursor() as cursor:
        cursor.execute(statement, params)


def in_thread(work):
    def body():
        try:
            work()
        finally:
            connections.close_all()

    thread = threading.Thread(target=body)
    thread.start()
    thread.join()


def test_a_rehearsal_gives_plain_data_and_leaves_nothing(shelf):
    label = Label.objects.create()
    with Recorder() as outer, Recorder() as recording, transaction.atomic():
        rename("Two\nlines\x1b")
        shelf.labels.add(label)
        changes = recording.changes()
        assert outer.changes() == changes == json.loads(json.dumps(changes))
        transaction.set_rollback(True)
    assert as_lines(changes) == [
        rf'Updated changes.Shelf:{shelf.pk} "Two\nlines\u001b"',
        r'  name: "Tea" → "Two\nlines\u001b"',
        f'  labels: added ["{label.pk}"]',
    ]
    assert changes["complete"] and recording.changes() == NOTHING
    assert not Change.objects.exists()


def test_a_child_and_its_parent_are_one_object(run):
    (created,) = run(lambda: Fridge.objects.create(code="F", name="Dairy").pk)["rows"]
    assert (created["model"], created["action"]) == ("changes.Fridge", "created")
    assert {"code", "degrees"} < {field["name"] for field in created["fields"]}
    (updated,) = run(lambda: Fridge.objects.update(degrees=1))["rows"]
    assert (updated["name"], updated["keywords"]) == ("Dairy", "Dairy\nF")


def test_a_name_that_needs_a_query_is_the_first_text(run, shelf):
    (row,) = run(lambda: Box.objects.create(shelf=shelf, note="Lids").pk)["rows"]
    assert row["name"] == "Lids"


def test_secrets_are_masked_and_still_seen_to_change(registry, mcp, shelf):
    @registry.tool
    def lock(pin: SecretStr) -> None:
        Safe.objects.update(password="hunter3", diary="Dear diary", photo=b"12345")
        Shelf.objects.update(name=f"Open with {pin.get_secret_value()}", extra={"api_key": "k.77"})

    Safe.objects.create(token="skeleton", password="hunter2", diary="Dear me")
    mcp.call_tool("lock", pin="8675309")
    stored = str(list(Change.objects.values()))
    for secret in ("hunter", "skeleton", "Dear ", "8675309", "k.77"):
        assert secret not in stored
    assert as_lines(changes_of(ToolCall.objects.get()))[1:4] == [
        '  password: "********" → "********"',
        '  diary: "********" → "********"',
        '  photo: null → "[5 bytes]"',
    ]


def test_a_secret_is_masked_as_a_key_and_as_a_number(registry, mcp, shelf):
    @registry.tool
    def lock(pin: SecretStr) -> None:
        text = pin.get_secret_value()
        Shelf.objects.update(stock=int(text), extra={text: [int(text), 7]})

    mcp.call_tool("lock", pin="8675309")
    (row,) = changes_of(ToolCall.objects.get())["rows"]
    new = {field["name"]: field["new"] for field in row["fields"]}
    assert (new["stock"], new["extra"]) == ("********", {"********": ["********", 7]})


def test_a_secret_field_that_is_empty_is_shown_so(run):
    Safe.objects.create(token="skeleton", password="hunter2")
    assert as_lines(run(lambda: Safe.objects.update(password="")))[1:] == [
        '  password: "********" → ""'
    ]


def test_a_change_beyond_the_cut_is_recorded_with_a_mark(run, shelf):
    Box.objects.create(shelf=shelf, note="x" * 9000 + "a")
    (row,) = run(lambda: Box.objects.update(note="x" * 9000 + "b"))["rows"]
    assert row["fields"][0]["new"] == f"… [cut: 8,900 characters, the same] {'x' * 100}b"


def test_a_cut_gives_the_whole_length_when_secrets_were_masked(registry, mcp, shelf):
    @registry.tool(atomic=False)
    def lock(pin: SecretStr) -> None:
        text = pin.get_secret_value() * 90
        Box.objects.create(shelf=shelf, note=text)
        raise ToolError(text)

    mcp.call_tool("lock", pin="8675309 x " * 10)
    call = ToolCall.objects.get()
    (row,) = changes_of(call)["rows"]
    (note,) = (field["new"] for field in row["fields"] if field["name"] == "note")
    for text in (call.detail, note):
        assert text.endswith("… [cut: 9,000 characters]") and "8675309" not in text


def test_a_cut_name_gives_its_whole_length(run, shelf):
    (row,) = run(lambda: Box.objects.create(shelf=shelf, note="x" * 9000).pk)["rows"]
    assert row["name"].endswith("x… [cut: 9,000 characters]")


def test_rows_past_the_limit_are_counted(run, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_ROWS", 500)
    Shelf.objects.bulk_create(Shelf(code=n) for n in range(620))
    changes = run(lambda: rename() + Label.objects.create().pk.version)
    assert len(changes["rows"]) == 500 and not changes["complete"]
    assert as_lines(changes)[-2:] == [
        "Not listed: 120 rows (changes.Shelf).",
        "Not listed: 1 row (changes.Label).",
    ]


def test_text_past_the_limit_is_counted(run, shelf, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_CHARACTERS", 2_500)
    Box.objects.bulk_create(Box(shelf=shelf) for _ in range(5))
    changes = run(lambda: Box.objects.update(note="x" * 1_000))
    assert (len(changes["rows"]), changes["unlisted"][0]["count"]) == (3, 2)


def test_a_row_that_is_written_again_takes_no_more_room(run, shelf, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_ROWS", 3)
    changes = run(lambda: [Shelf.objects.update(stock=F("stock") + 1) for _ in range(10)])
    assert as_lines(changes)[1:] == ["  stock: 3 → 13", "  doubled: 6 → 26"]


@pytest.mark.parametrize(
    "write",
    [
        lambda: sql("/* Why */ update changes_shelf set name = %s", "Raw"),
        lambda: Shelf.objects.update(id=F("id") + 1000),
        lambda: Shelf.objects.filter(code="A-1").update(id=F("id") + 1000),
    ],
)
def test_what_cannot_be_itemised_is_counted(run, shelf, write):
    unlisted = [{"model": "changes.Shelf", "count": 1}]
    assert run(write) == {"rows": [], "unlisted": unlisted, "complete": False}


@committing
def test_reads_our_own_tables_and_the_cache_are_not_changes(run, clerk, settings):
    backend = "django.core.cache.backends.db.DatabaseCache"
    settings.CACHES = {**settings.CACHES, "rows": {"BACKEND": backend, "LOCATION": "cached"}}
    call_command("createcachetable")

    def tool() -> None:
        sql("with one as (select 1) select * from one")
        AccessToken.objects.issue(clerk, "new")
        caches["rows"].set("a", 1)

    assert run(tool) == NOTHING
    sql("DROP TABLE cached")


@pytest.mark.parametrize(
    "setting",
    [
        {"RECORD_CHANGES": False},
        {"CHANGES_EXCLUDE": ["changes"]},
        {"CHANGES_EXCLUDE": ["changes.shelf"]},
    ],
)
def test_settings_leave_changes_out(run, shelf, configure, setting):
    label = Label.objects.create()
    configure(**setting)
    assert run(lambda: shelf.labels.add(label) or rename()) == NOTHING


def test_a_read_only_tool_has_no_changes(run, shelf):
    assert run(lambda: rename(), annotations=Hint.READ_ONLY, fails=True) == NOTHING


def test_a_table_that_cannot_be_read_fails_no_call(transactional_db, run, shelf):
    label = Label.objects.create()
    table_of(Label).readable_in.clear()
    with connection.schema_editor() as editor:
        editor.execute("ALTER TABLE changes_label RENAME COLUMN text TO former")
    try:
        changes = run(lambda: Label.objects.filter(pk=label.pk).only("pk").delete()[0] + rename())
    finally:
        with connection.schema_editor() as editor:
            editor.execute("ALTER TABLE changes_label RENAME COLUMN former TO text")
    assert changes["unlisted"] == [{"model": "changes.Label", "count": 1}]
    assert Shelf.objects.get().name == changes["rows"][0]["name"] == "Coffee"


@committing
@pytest.mark.parametrize("atomic", [True, False])
def test_a_read_of_ours_that_fails_is_counted_or_else_fails_the_call(run, atomic):
    one = Van.objects.filter(pk=Van.objects.create().pk)
    assert run(lambda: one.update(name="Bertha"), atomic=atomic)["complete"]
    is_fatal, counted = connection.vendor == "postgresql", [{"model": "changes.Van", "count": 1}]
    sql("ALTER TABLE changes_van RENAME COLUMN log TO former")
    try:
        changes = run(lambda: one.update(name="Olga"), atomic=atomic, fails=is_fatal)
        assert changes["unlisted"] == ([] if is_fatal else counted)
        assert one.values_list("name").get() == ("Bertha" if is_fatal else "Olga",)
        assert run(lambda: one.update(name="Ida"), atomic=atomic)["unlisted"] == counted
    finally:
        sql("ALTER TABLE changes_van RENAME COLUMN former TO log")


@pytest.mark.parametrize("atomic", [True, False])
def test_changes_that_cannot_be_stored_fail_no_call(registry, mcp, shelf, atomic):
    def without_table(execute, statement, *rest):
        return execute(statement.replace("mcp_tools_change", "not_migrated_yet"), *rest)

    registry.tool(lambda: rename(), name="rename", atomic=atomic)
    with connection.execute_wrapper(without_table):
        assert not mcp.call_tool("rename").is_error
    assert (Shelf.objects.get().name, ToolCall.objects.get().outcome) == ("Coffee", "ok")
    call = ToolCall.objects.get()
    assert call.detail == "Its changes could not be recorded." and not changes_of(call)["complete"]


# pg_locks has the waits of the whole server, which other tests are using too.
CANCEL_THOSE_WE_BLOCK = """SELECT pg_cancel_backend(pid) FROM pg_locks
                           WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"""


@on_postgres
@committing
@pytest.mark.parametrize("one_row", [True, False])
@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.parametrize("ending", ["timeout", "cancel"])
def test_a_wait_for_a_locked_row_ends_as_it_would_unrecorded(run, shelf, one_row, atomic, ending):
    rows = Shelf.objects.filter(pk=shelf.pk) if one_row else Shelf.objects.all()
    has_locked, may_end, statements = threading.Event(), threading.Event(), []

    def hold():
        with transaction.atomic(), connection.cursor() as cursor:
            Shelf.objects.select_for_update().get()
            has_locked.set()
            while ending == "cancel" and not cursor.rowcount > 0:
                cursor.execute(CANCEL_THOSE_WE_BLOCK)
            may_end.wait()

    def note(execute, statement, *rest):
        statements.append(statement)
        return execute(statement, *rest)

    other = threading.Thread(target=in_thread, args=[hold])
    other.start()
    has_locked.wait()
    sql("SET lock_timeout = 50" if ending == "timeout" else "SET lock_timeout = 20000")
    try:
        with connection.execute_wrapper(note):
            assert run(lambda: rows.update(name="Mine"), atomic=atomic, fails=True) == NOTHING
    finally:
        may_end.set()
        other.join()
        sql("RESET lock_timeout")
    assert sum("UPDATE" in each and "changes_shelf" in each for each in statements) == 1


def break_the_connection():
    with connection.connection.cursor() as cursor, suppress(connection.Database.Error):
        cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")


@on_postgres
@committing
@pytest.mark.parametrize("before", ["mcp_tools_toolcall", "mcp_tools_change"])
def test_a_call_and_its_changes_outlast_a_broken_connection(run, shelf, before):
    broken = []

    def break_once(execute, statement, *rest):
        if statement.startswith(f'INSERT INTO "{before}"') and not broken:
            broken.append(break_the_connection())
        return execute(statement, *rest)

    with connection.execute_wrapper(break_once):
        changes = run(lambda: rename(), atomic=False)
    assert broken and as_lines(changes)[1:] == ['  name: "Tea" → "Coffee"']


@on_postgres
@committing
def test_a_commit_whose_answer_is_lost_leaves_one_row(run, shelf, monkeypatch):
    def commit_and_break():
        monkeypatch.undo()
        connection.commit()
        break_the_connection()
        raise OperationalError("server closed the connection unexpectedly")

    def tool() -> int:
        monkeypatch.setattr(connections["default"], "commit", commit_and_break)
        return rename()

    assert run(tool, fails=True)["rows"][0]["name"] == "Coffee"
    call = ToolCall.objects.get()
    assert call.outcome == "ok" and call.detail.startswith("It was committed, but")


@committing
def test_changes_are_stored_from_a_thread_that_has_not_connected(shelf):
    call = ToolCall.objects.create(started_at=timezone.now(), duration_ms=1)
    with Recorder() as recording:
        rename()
    changes = recording.changes()
    in_thread(lambda: log.store(call, recording))
    assert changes_of(call) == changes


@pytest.mark.skipif(connection.vendor != "sqlite", reason="needs SQLite")
@committing
def test_a_call_does_not_succeed_once_the_database_has_rolled_it_back(registry, mcp, shelf):
    registry.tool(lambda: rename(), name="rename")
    sql(
        "CREATE TRIGGER disk_full BEFORE INSERT ON mcp_tools_change "
        "BEGIN SELECT RAISE(ROLLBACK, 'full'); END"
    )
    try:
        assert mcp.call_tool("rename").is_error
    finally:
        sql("DROP TRIGGER disk_full")
    assert Shelf.objects.get().name == "Tea"


@on_postgres
def test_a_statement_raises_its_own_error(shelf):
    def divide(rows, by):
        with Recorder(), transaction.atomic():
            rows.filter(stock=F("stock") / by).update(name="Divided")

    for rows in (Shelf.objects.all(), Shelf.objects.filter(pk=shelf.pk)):
        divide(rows, 1)
        with pytest.raises(DataError, match="division by zero"):
            divide(rows, 0)


def test_one_row_is_recorded_by_each_of_two_recorders(shelf):
    with Recorder() as outer, Recorder() as inner:
        assert Shelf.objects.filter(pk=shelf.pk).update(name="Coffee") == 1
    assert outer.changes() == inner.changes()
    assert as_lines(outer.changes())[1:] == ['  name: "Tea" → "Coffee"']


@on_postgres
def test_what_a_trigger_does_to_the_row_afterwards_is_recorded(run, shelf):
    sql(
        "CREATE FUNCTION sold_out() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN UPDATE changes_shelf SET stock = 0; RETURN NULL; END'"
    )
    sql("CREATE TRIGGER sold_out AFTER UPDATE OF name ON changes_shelf EXECUTE FUNCTION sold_out()")
    changes = run(lambda: Shelf.objects.filter(pk=shelf.pk).update(name="Gone"))
    assert "  stock: 3 → 0" in as_lines(changes)


@committing
def test_an_update_works_without_a_column_that_it_does_not_name(run):
    table_of(Van).readable_in.clear()
    one = Van.objects.filter(pk=Van.objects.create().pk)
    sql("ALTER TABLE changes_van RENAME COLUMN log TO former")
    changes = run(lambda: one.update(name="Bertha"))
    assert changes["unlisted"] == [{"model": "changes.Van", "count": 1}]
    assert one.values_list("name").get() == ("Bertha",)
    sql("ALTER TABLE changes_van RENAME COLUMN former TO log")
    assert run(lambda: one.update(name="Olga"))["complete"]


@committing
def test_what_a_commit_hook_writes_is_recorded_too(run, shelf):
    def tool() -> None:
        rename()
        transaction.on_commit(lambda: rename("Cocoa"))

    assert [row["name"] for row in run(tool)["rows"]] == ["Coffee", "Cocoa"]


@committing
def test_a_failing_commit_hook_hides_nothing(run, shelf):
    def tool() -> None:
        with transaction.atomic():
            transaction.on_commit(lambda: 1 / 0)
            rename()

    assert run(tool, atomic=False, fails=True)["rows"][0]["name"] == "Coffee"


@committing
def test_an_async_tool_is_followed_to_other_threads_and_others_are_not(run, shelf):
    def elsewhere():
        Label.objects.create(text="Mine")
        connections.close_all()

    async def tool() -> None:
        await Shelf.objects.aupdate(name="Coffee")
        await sync_to_async(elsewhere, thread_sensitive=False)()
        in_thread(lambda: Label.objects.create(text="Someone else's"))
        raise ToolError("Too late.")

    assert [row["name"] for row in run(tool, atomic=False, fails=True)["rows"]] == [
        "Coffee",
        "Mine",
    ]


@pytest.mark.parametrize(("atomic", "stocks"), [(True, [4]), (False, [4, 5])])
def test_each_round_adds_what_it_left_behind(registry, mcp, shelf, atomic, stocks):
    @registry.tool(atomic=atomic)
    def restock(ctx: Context) -> bool:
        Shelf.objects.update(stock=F("stock") + 1)
        return ctx.ask("Sure?").accepted

    mcp.answers = [True]
    mcp.call_tool("restock")
    assert [change.fields[0]["new"] for change in Change.objects.order_by("pk")] == stocks


def test_a_model_that_is_passed_off_as_made_by_django_is_recorded(run, monkeypatch):
    monkeypatch.setattr(Shelf._meta, "auto_created", True)
    assert Table(Shelf).link is None
    assert "Tea" in "\n".join(as_lines(run(lambda: Shelf.objects.create(name="Tea").pk)))
