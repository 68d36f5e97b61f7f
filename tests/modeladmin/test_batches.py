"""run_batch and expect, through the admin."""

import datetime
import json

import pytest
from django.contrib import admin, messages
from django.contrib.admin.models import LogEntry

from mcp_tools.builtin import batch
from mcp_tools.models import StoredCall, ToolCall, ToolSetting
from mcp_tools.testing import MCPClient
from tests.modeladmin.library.models import Author, Book, Shelf
from tests.site.desk.models import Member
from tests.support.http import text_of

CHANGE = "change_library_book"


def prices():
    return [int(price) for price in Book.objects.order_by("pk").values_list("price", flat=True)]


def test_each_row_goes_through_the_admin(clerk):
    rows = [{"id": 101, "price": 1}, {"id": 102, "price": 2}]
    assert clerk.value("run_batch", name=CHANGE, rows=rows) == {"calls": 2, "tools": {CHANGE: 2}}
    assert prices() == [1, 2, 12, 16] and LogEntry.objects.count() == 2
    assert Book.objects.filter(edited_by="clerk").count() == 2
    assert ToolCall.objects.get().changes.filter(model="library.Book").count() == 2


@pytest.mark.parametrize(
    "name, arguments, problem",
    [
        (CHANGE, {"id": 104, "price": 1}, "exist"),  # Another branch's.
        (CHANGE, {"id": 103, "price": 1}, "You may not change this book"),
        (CHANGE, {"id": 102, "stars": 9}, "stars"),
        (CHANGE, {"id": 102, "name": "Banned"}, "That book is banned."),
        (CHANGE, {"id": 101, "price": 2, "expect": {"price": 4}}, '"1.00"'),
        ("spoil_library_book", {"ids": [102]}, "The printer is down."),
        ("export_library_book", {"ids": [102]}, "It gives a file"),
    ],
)
def test_one_refusal_takes_back_the_rest(clerk, name, arguments, problem):
    first = {"name": CHANGE, "arguments": {"id": 101, "price": 1}}
    message = clerk.failure("run_batch", calls=[first, {"name": name, "arguments": arguments}])
    assert problem in message and "Some changes were saved" not in message
    assert prices() == [4, 8, 12, 16] and not LogEntry.objects.exists()


def test_an_action_that_skips_rows_fails_the_batch(serve):
    class Picky(admin.ModelAdmin):
        actions = ["retire"]

        def retire(self, request, authors):
            authors.filter(pk=101).update(is_retired=True)
            self.message_user(request, "1 was skipped.", messages.WARNING)

    rows = [{"ids": [101, 102]}]
    message = serve({Author: Picky}).failure("run_batch", name="retire_library_author", rows=rows)
    assert "1 was skipped." in message and not Author.objects.get(pk=101).is_retired


def test_a_call_takes_any_part_of_an_earlier_result(boss):
    new = {"name": "Elegy", "author": {"$result": "0.author.id"}}
    again = {"id": {"$result": "1.id"}, "notes": {"$result": "1.slug"}}
    calls = [("view_library_book", {"id": 101}), ("add_library_book", new), (CHANGE, again)]
    result = boss.value("run_batch", calls=[{"name": n, "arguments": a} for n, a in calls])
    book = Book.objects.get(pk=result["ids"]["1"])
    assert (book.author_id, book.notes, "results" in result) == (102, "elegy", False)


def test_an_approval_shows_every_row_and_holds_them_to_that(serve, agent):
    options = {"change_*": {"approval": "library.change_book"}}
    boss = serve(
        {Book: type("Plain", (admin.ModelAdmin,), {"fields": ["price", "author"]})}, options
    )
    rows = [{"id": 101, "price": 1}, {"id": 102, "price": 2, "author": "Ann Roe"}]
    call_id = boss.value("run_batch", name=CHANGE, rows=rows)["call_id"]
    assert StoredCall.objects.get().inputs["arguments"]["rows"] == rows
    Book.objects.filter(pk=102).update(price=9)
    agent("clerk").approve(call_id)
    assert boss.finish(call_id).structured_content["status"] == "awaiting_approval"
    Author.objects.filter(pk=102).update(name="Ann Other")  # The name keeps its row.
    agent("clerk").approve(call_id)
    assert boss.finish(call_id).structured_content["calls"] == 2
    assert prices()[:2] == [1, 2] and Book.objects.get(pk=102).author_id == 102


def test_a_call_that_awaits_a_result_still_shows_its_approver_its_row(serve):
    plain = type("Plain", (admin.ModelAdmin,), {"fields": ["author"]})
    boss = serve({Book: plain, Author: admin.ModelAdmin}, {"change_*": {"approval": True}})
    calls = [
        {"name": "add_library_author", "arguments": {"name": "New"}},
        {"name": CHANGE, "arguments": {"id": 102, "author": {"$result": "0.id"}}},
        {
            "name": "change_library_author",
            "arguments": {"id": {"$result": "0.id"}, "name": "Newer"},
        },
    ]
    call_id = boss.value("run_batch", calls=calls)["call_id"]
    assert [row["pk"] for row in json.loads(StoredCall.objects.get().expected)] == ["102"]
    MCPClient(Member.objects.make("other", is_superuser=True, is_staff=True)).approve(call_id)
    assert not boss.finish(call_id).is_error and Book.objects.get(pk=102).author.name == "Newer"


@pytest.fixture
def atlas():
    Book.objects.filter(pk=101).update(
        notes="1.0", details={"a": [1, True]}, loan_period=datetime.timedelta(days=2), pin="1234"
    )
    Book.objects.get(pk=101).shelves.set(Shelf.objects.all())


def test_what_a_result_shows_can_be_expected(boss, atlas):
    shown = boss.value("view_library_book", id=101)
    del shown["pin"]
    assert boss.value(CHANGE, id=101, stars=3, expect=shown)["stars"] == 3


def test_a_value_may_be_spelt_another_way(boss, atlas):
    expect = {
        "price": 4,
        "author": 102,
        "shelves": ["b", "a/1_ ?"],
        "is_new": 1,
        "listed_at": "2026-07-01T11:30:00+02:00",
        "loan_period": "2 00:00:00",
        "details": '{"a": [1, true]}',
        "stars": None,
    }
    assert boss.value(CHANGE, id=101, stars=3, expect=expect)["stars"] == 3
    assert boss.value(CHANGE, id=101, stars=4, expect='{"stars": "3"}')["stars"] == 4
    assert boss.value(CHANGE, id=101, stars=5, expect=None)["stars"] == 5


def test_a_row_that_differs_is_left_alone(boss, atlas):
    for expect, problem in [
        ({"price": "4.01", "name": "Atlas"}, 'It now has: {"price":"4.00"}'),
        ({"notes": "1.00"}, '"1.0"'),
        ({"author": 101}, "Ann Roe"),
        ({"shelves": ["b", "b"]}, "Attic"),
        ({"stars": 0}, '{"stars":null}'),
        ({"is_new": False}, "true"),
        ({"details": {"a": [1]}}, "[1,true]"),
        ({"prize": 4}, "Unknown argument"),
        ({"pin": "1234"}, "holds a secret"),
        ({"pin": "0000"}, "holds a secret"),
        (["price"], "should be an object"),
    ]:
        assert problem in boss.failure(CHANGE, id=101, price=1, expect=expect)
    assert prices()[0] == 4


def test_a_field_that_the_page_hides_cannot_be_expected(boss):
    message = boss.failure("change_desk_library_book", id=101, name="x", expect={"price": 4})
    assert "Unknown argument" in message and "4.00" not in message


def test_nobody_is_asked_to_approve_what_is_overtaken(serve):
    boss = serve({Author: admin.ModelAdmin}, {"change_*": {"approval": True}})
    assert "Ann Lee" in boss.failure(
        "change_library_author", id=101, name="x", expect={"name": "y"}
    )
    assert not StoredCall.objects.exists()


BOOKS = "FROM library_book"


def test_rows_can_come_from_a_query(clerk):
    Book.objects.update(listed_at=datetime.datetime(2026, 1, 2, 3, 4, 5, 678, datetime.UTC))
    sql = f"""
        WITH sheet(name, factor) AS (VALUES ('Atlas', 1.1), ('Bestiary', 2), ('Diary', 3))
        SELECT id, round(price * factor, 2) AS price, NOT is_new AS is_new, author_id AS author,
            datetime(listed_at, '+1 day') AS listed_at
        {BOOKS} JOIN sheet USING (name)
    """
    assert clerk.value("run_batch", name=CHANGE, sql=sql)["calls"] == 2
    books = Book.objects.order_by("pk")
    assert [str(book.price) for book in books] == ["4.40", "16.00", "12.00", "16.00"]
    assert [(book.is_new, book.listed_at.day) for book in books[:2]] == [(False, 3), (True, 3)]
    assert clerk.value("run_batch", name=CHANGE, sql=f"SELECT id {BOOKS} WHERE 0") == {"calls": 0}


def test_rows_from_a_query_are_fixed_and_expect_what_it_saw(boss, monkeypatch):
    monkeypatch.setattr(batch, "MAX_IN_FOREGROUND", 1)
    arguments = {"name": CHANGE, "sql": f"SELECT id, price + 1 AS price {BOOKS} WHERE price < 10"}
    call_id = boss.value("run_batch", **arguments)["call_id"]
    Book.objects.filter(pk=102).update(price=7)
    message = text_of(boss.finish(call_id))
    assert '"7.00"' in message and '"id":102' in message and prices() == [4, 7, 12, 16]
    call_id = boss.value("run_batch", **arguments, key="k")["call_id"]
    Book.objects.filter(pk=103).update(price=2)
    assert boss.finish(call_id).structured_content == boss.value("run_batch", **arguments, key="k")
    assert prices() == [5, 8, 2, 16]


def test_the_user_confirms_the_rows_that_then_run(serve):
    class Meddling(list):
        def pop(self, index):
            Author.objects.create(name="Ann New")
            return super().pop(index)

    options = {"change_*": {"confirm": True, "throttle": "5/day"}}
    boss = serve({Author: admin.ModelAdmin}, options)
    sql = "SELECT id, upper(name) AS name FROM library_author WHERE name LIKE 'Ann%' ORDER BY id"
    boss.answers = Meddling([True])
    assert "rows have changed" in boss.failure("run_batch", name="change_library_author", sql=sql)
    boss.answers = [True]
    assert boss.value("run_batch", name="change_library_author", sql=sql)["calls"] == 3
    assert "ANN NEW" in boss.questions[0]["message"]
    assert "rate limit" in boss.failure("change_library_author", id=101, name="x")


def test_a_query_that_gives_no_sound_rows_runs_nothing(clerk):
    for sql, problem in [
        (f"SELECT id, price + 1 {BOOKS} ORDER BY id", "Unknown argument"),
        (f"SELECT id, price, price {BOOKS}", "Two columns"),
        (f"SELECT id, 'a-hidden-pin' AS pin {BOOKS}", "A secret cannot come from"),
        (f"SELECT id, '********' || name AS name {BOOKS}", "stands for a secret"),
        ("SELECT id FROM library_patron", "There is no table"),
        (
            "WITH RECURSIVE n(id) AS (SELECT 1 UNION SELECT id + 1 FROM n) SELECT id FROM n",
            "over 2,000 rows",
        ),
    ]:
        assert problem in clerk.failure("run_batch", name=CHANGE, sql=sql)
    logged = str(list(ToolCall.objects.values_list("arguments", "detail")))
    assert prices() == [4, 8, 12, 16] and "hidden-pin" not in logged


@pytest.mark.parametrize("setting", [{"enabled": False}, {"approval": True}])
def test_sql_is_no_way_round_the_rules_of_queries(boss, setting):
    ToolSetting.objects.create(registry="library", name="query_data", **setting)
    assert "query_data" in boss.failure("run_batch", name=CHANGE, sql=f"SELECT id {BOOKS}")
