"""A read keeps nothing."""

import re
from contextlib import suppress

import pytest
from asgiref.sync import sync_to_async
from django.contrib.contenttypes.models import ContentType
from django.core.cache import caches
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.core.mail import send_mail
from django.core.management import call_command
from django.db import IntegrityError, connection, transaction
from django.db.models import F, IntegerField
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from pydantic import BaseModel

from mcp_tools import Hint
from mcp_tools.changes.read_only import counts_views
from mcp_tools.models import AccessToken, ToolCall, ToolSetting
from mcp_tools.testing import MCPClient, MCPError
from tests.site.desk.models import Member, Note, Tag, Ticket
from tests.support.http import text_of

on_postgres = pytest.mark.skipif(connection.vendor != "postgresql", reason="needs PostgreSQL")


class Look(BaseModel):
    seen: bool


def sql(query):
    with connection.cursor() as cursor:
        cursor.execute(query)


def notes():
    return list(Note.objects.order_by("pk").values_list("text", flat=True))


def in_own_block():
    with transaction.atomic():
        Note.objects.update(text="changed")


def create_and_edit():
    note = Note.objects.create(text="new")
    note.text = "edited"
    note.save()


def upsert():
    note = Note(pk=Note.objects.get().pk, text="changed")
    Note.objects.bulk_create(
        [note], update_conflicts=True, update_fields=["text"], unique_fields=["id"]
    )


@pytest.fixture(autouse=True)
def _note(db):
    Note.objects.create(text="old")


@pytest.fixture(params=["sync", "async"])
def read(request, registry, mcp):
    def read(work):
        def look() -> Look:
            work()
            return Look(seen=True)

        async def look_async() -> Look:
            return await sync_to_async(look)()

        name = f"read{len(registry.tools)}"
        function = look if request.param == "sync" else look_async
        registry.tool(function, name=name, annotations=Hint.READ_ONLY)
        return mcp.call_tool(name)

    return read


@pytest.mark.parametrize(
    "work",
    [
        lambda: Note.objects.update(text="changed"),
        lambda: Note.objects.all().delete(),
        in_own_block,
        upsert,
        lambda: sql("UPDATE desk_note SET text = 'changed'"),
        lambda: sql("UPDATE desk_note SET text = 'changed; quite';"),
        lambda: sql("/* quietly */ delete from desk_note"),
        lambda: sql("WITH one AS (SELECT 1) UPDATE desk_note SET text = 'changed'"),
    ],
)
def test_a_change_to_rows_that_were_there_fails(read, work):
    result = read(work)
    assert result.is_error and notes() == ["old"]
    said = text_of(result)
    assert said.startswith("Nothing was kept") and "desk.Note" in said and "BOOKKEEPING" not in said
    assert ToolCall.objects.get().detail.startswith(f"{said} If that is only bookkeeping")


@pytest.mark.parametrize(
    "work",
    [
        create_and_edit,
        lambda: Note.objects.get_or_create(text="new"),
        lambda: sql("INSERT INTO desk_note (text) VALUES ('new')"),
    ],
)
def test_new_rows_are_undone_and_the_result_says_so(read, work):
    result = read(work)
    notice = result.content[1].text
    assert not result.is_error and notes() == ["old"] and "desk.Note" in notice
    assert result.structured_content == {"seen": True, "notice": notice}
    assert ToolCall.objects.get().detail.startswith(notice)


def test_a_new_link_changes_the_row_that_has_it(read, clerk):
    ticket, tag = Ticket.objects.create(owner=clerk), Tag.objects.create(name="red")
    assert "desk.Ticket.tags" in text_of(read(lambda: ticket.tags.add(tag)))
    assert not ticket.tags.exists()


def test_a_table_cannot_be_dropped(read):
    assert read(lambda: sql("DROP TABLE desk_note")).is_error and notes() == ["old"]


def test_a_read_cannot_issue_a_token(read, clerk):
    read(lambda: AccessToken.objects.issue(clerk))
    assert not AccessToken.objects.exists()


def test_a_write_that_changes_nothing_is_no_failure(read):
    def work():
        Note.objects.get().save()
        Note.objects.filter(text="none").delete()
        Tag.objects.filter(name="none").update(name="some")
        with suppress(IntegrityError), transaction.atomic():
            Note.objects.create(pk=Note.objects.get().pk)
        sql("CREATE TEMPORARY TABLE totals (n integer)")
        sql("INSERT INTO totals VALUES (1)")
        sql("DROP TABLE totals")

    assert read(work).structured_content == {"seen": True}


def test_bookkeeping_is_kept(read, clerk, settings, configure):
    backend = {"BACKEND": "django.core.cache.backends.db.DatabaseCache", "LOCATION": "kept"}
    settings.CACHES = {**settings.CACHES, "kept": backend}
    call_command("createcachetable")
    configure(BOOKKEEPING=["desk.Tag", "desk.Member.team"])

    def work():
        clerk.last_login, clerk.team = timezone.now(), "blue"
        clerk.save()
        caches["kept"].set("key", "value")
        ContentType.objects.create(app_label="desk", model="gone")
        Tag.objects.create(name="seen")

    assert read(work).structured_content == {"seen": True}
    assert Member.objects.filter(team="blue", last_login__isnull=False).exists()
    assert caches["kept"].get("key") == "value" and Tag.objects.exists()
    assert read(lambda: Member.objects.update(team="green", is_staff=True)).is_error
    assert Member.objects.get().team == "blue"


@pytest.mark.parametrize(
    ("name", "is_kept"),
    [("views_count", True), ("num_product_views", True), ("views_left", False), ("hits", False)],
)
def test_a_count_of_views_is_bookkeeping(name, is_kept):
    assert counts_views(IntegerField(name=name)) == is_kept


@pytest.mark.parametrize("adds_a_row", [False, True])
@pytest.mark.parametrize(("step", "kept"), [(1, 1), (2, 0), (-1, 0)])
def test_a_read_counts_one_view_or_fails(read, clerk, monkeypatch, step, kept, adds_a_row):
    monkeypatch.setattr("mcp_tools.changes.read_only._COUNTS_VIEWS", re.compile("priority"))
    Ticket.objects.create(team=clerk.team, owner=clerk, title="Leak", priority=5)

    def work():
        Ticket.objects.update(priority=F("priority") + step)
        if adds_a_row:
            Note.objects.create(text="seen")

    assert read(work).is_error == (not kept)
    assert (Ticket.objects.get().priority, notes()) == (5 + kept, ["old"])


def test_an_honest_read_has_no_transaction(read):
    with CaptureQueriesContext(connection) as queries:
        read(Note.objects.count)
    assert not [each for each in queries if "SAVEPOINT" in each["sql"]]


@on_postgres
def test_a_function_in_a_select_cannot_write(read, transactional_db):
    sql(
        "CREATE OR REPLACE FUNCTION bump() RETURNS void LANGUAGE sql "
        "AS $$ UPDATE desk_note SET text = 'changed' $$"
    )
    assert read(lambda: sql("SELECT bump()")).is_error and notes() == ["old"]
    assert not read(lambda: sql("SELECT count(*) FROM desk_note")).is_error
    sql("DROP FUNCTION bump")


def test_a_hook_of_what_was_undone_does_not_run(read, transactional_db):
    ran = []

    def work():
        with transaction.atomic():
            transaction.on_commit(lambda: ran.append(True))
            Note.objects.create(text="new")

    assert not read(work).is_error and notes() == ["old"] and ran == []


def test_resources_and_prompts_keep_nothing(registry, mcp):
    def change() -> str:
        return str(Note.objects.update(text="changed"))

    async def add() -> str:
        return (await Note.objects.acreate(text="new")).text

    registry.resource("notes://change", change)
    registry.prompt(add)
    with pytest.raises(MCPError, match="Nothing was kept"):
        mcp.read_resource("notes://change")
    assert mcp.get_prompt("add").messages[0].content.text == "new" and notes() == ["old"]


def test_staff_can_make_it_a_tool_that_writes(registry, mcp, clerk):
    @registry.tool(annotations=Hint.READ_ONLY)
    def change(fail: bool = False):
        Note.objects.update(text=f"changed {fail}")
        assert not fail

    ToolSetting.objects.create(registry="test", name="change", read_only=False)
    assert not mcp.call_tool("change").is_error and mcp.call_tool("change", fail=True).is_error
    assert notes() == ["changed False"] and ToolCall.objects.get(outcome="ok").changes.exists()
    reader = AccessToken.objects.issue(clerk, read_only=True)[0]
    assert MCPClient(registry=registry, auth=reader).list_tools() == []


def test_the_notice_breaks_no_output_schema(registry, mcp):
    class Total(BaseModel):
        notice: int

    @registry.tool(annotations=Hint.READ_ONLY)
    def total() -> Total:
        return Total(notice=Note.objects.create().pk * 0)

    assert mcp.call_tool("total").structured_content.keys() == {"notice", "mcp_notice"}


def count_visits(get_response):
    def middleware(request):
        Tag.objects.create(name=f"in-{Tag.objects.count()}")
        response = get_response(request)
        Member.objects.update(team="visited")
        return response

    return middleware


def test_what_middleware_writes_is_its_own_affair(read, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.count_visits"]
    assert "desk.Note, which" in read(create_and_edit).content[1].text
    assert (Tag.objects.count(), Member.objects.get().team, notes()) == (1, "visited", ["old"])


def on_cursor(method, *arguments):
    with connection.cursor() as cursor:
        getattr(cursor, method)(*arguments)


def copy_in():
    with connection.cursor() as cursor, cursor.copy("COPY desk_note (text) FROM STDIN") as copy:
        copy.write_row(["new"])


CHANGE = "UPDATE desk_note SET text = 'changed'"
WAYS_ROUND = {
    "postgresql": [
        lambda: sql(f"SET statement_timeout = 5000; {CHANGE}"),
        lambda: sql(f"SELECT 1; {CHANGE}"),
        lambda: sql(f"{CHANGE}; COMMIT"),
        lambda: sql(f"EXPLAIN ANALYZE {CHANGE}"),
        lambda: sql(f"DO $$ BEGIN {CHANGE}; END $$"),
        lambda: on_cursor("callproc", "lo_creat", [-1]),
        copy_in,
    ],
    "sqlite": [lambda: on_cursor("executescript", f"SELECT 1; {CHANGE}")],
}


def test_no_other_way_to_run_sql_keeps_a_write(read, transactional_db):
    for work in [lambda: (sql(CHANGE), sql("COMMIT")), *WAYS_ROUND.get(connection.vendor, ())]:
        assert "Nothing was kept" in text_of(read(work)) and notes() == ["old"]


@on_postgres
def test_a_procedure_that_only_reads_is_an_honest_read(read):
    assert not read(lambda: on_cursor("callproc", "lower", ["A"])).is_error


def test_its_mail_and_its_deletions_go_only_if_nothing_is_rolled_back(read, mailoutbox):
    name = default_storage.save("read.txt", ContentFile(b"kept"))

    def work(text):
        default_storage.delete(name)
        send_mail("Gone", "", None, ["someone@example.com"])
        Note.objects.update(text=text)

    assert read(lambda: work("changed")).is_error
    assert default_storage.exists(name) and mailoutbox == []
    assert not read(lambda: work("old")).is_error
    assert not default_storage.exists(name) and len(mailoutbox) == 1
