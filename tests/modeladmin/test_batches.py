"""run_batch and expect, through the admin."""

import datetime

import pytest
from django.contrib import admin, messages
from django.contrib.admin.models import LogEntry

from mcp_tools.models import StoredCall, ToolCall
from tests.modeladmin.library.models import Author, Book, Shelf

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


@pytest.mark.parametrize(
    "expect, problem",
    [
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
    ],
)
def test_a_row_that_differs_is_left_alone(boss, atlas, expect, problem):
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
