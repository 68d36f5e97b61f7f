import datetime

import pytest
from django.contrib import admin
from treebeard.admin import TreeAdmin

from tests.modeladmin.conftest import MOMENT
from tests.modeladmin.library.models import Book, Topic


def test_columns_are_plain_values(boss):
    Book.objects.filter(pk=101).update(name="A <i>&amp;", pin="1234")
    assert boss.value("list_library_book")["results"][0] == {
        "id": 101,
        "name": "A <i>&amp;",
        "author": {"id": 102, "name": "Ann Roe"},
        "price": "4.00",
        "is_new": True,
        "badge": "A <i>&amp;",
        "pin": "********",
    }


def test_a_value_that_the_admin_cannot_use_is_refused_with_its_filters_name(serve):
    class ByPrice(admin.ModelAdmin):
        list_filter, search_fields = ["price"], ["name"]

    said = serve({Book: ByPrice}).failure("list_library_book", price="cheap", search="a")
    assert "- price: A filter has a value" in said


def test_next_gives_the_arguments_of_the_following_page(boss):
    first = boss.value("list_library_book", ordering="-price")
    assert (first["count"], first["next"]) == (4, {"ordering": "-price", "page": 2})
    assert boss.names(**first["next"]) == ["Atlas"]
    assert boss.value("list_library_book", **first["next"])["next"] is None


@pytest.mark.parametrize(
    ("arguments", "initials"),
    [
        ({"search": "ary"}, "BD"),
        ({"state": "out"}, "C"),
        ({"state": "On the shelf"}, "ABD"),
        ({"is_new": "false"}, "BCD"),
        ({"author": 101}, "BD"),
        ({"author": "ann roe"}, "AC"),
        ({"branch": "berlin"}, "D"),
        ({"band": "high"}, "CD"),
        ({"bought_at": "2026-07"}, "C"),
        ({"bought_at": 2026}, "CD"),
        ({"bought_at__gte": "2026-08-01"}, "D"),
        ({"bought_at__lt": "2026-07-01T11:30:01+02:00"}, "C"),
        ({"bought_at__isnull": True}, "AB"),
        ({"listed_at": "2026-07-02"}, ""),
        ({"ordering": ["is_new", "-name"], "search": None, "band": ""}, "DCB"),
    ],
)
def test_search_filters_and_ordering(boss, arguments, initials):
    Book.objects.filter(pk=103).update(state="out", bought_at=MOMENT)
    Book.objects.filter(pk=104).update(bought_at=MOMENT + datetime.timedelta(days=40))
    assert "".join(name[0] for name in boss.names(**arguments)) == initials


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"band": "middle"}, "low = Under ten"),
        ({"state": "lost"}, "out = Out"),
        ({"author": "Ann"}, "101 = Ann Lee"),  # The admin's filter has them in no order.
        ({"author": "Ann"}, "102 = Ann Roe"),
        ({"ordering": "badge"}, "It orders by: name, author, price, is_new."),
        ({"ordering": "pin"}, "cannot order by"),
        ({"pin__startswith": "1"}, "Unknown argument"),
        ({"bought_at": "July"}, "YYYY-MM"),
        ({"bought_at": "2026", "bought_at__lt": "2026-03-01"}, "not both"),
        ({"page": 3}, "only 2 pages, with 4 rows"),
        ({"page": 2, "search": "Atlas"}, "only one page"),
    ],
)
def test_what_the_admin_would_ignore_is_an_error(boss, arguments, problem):
    assert problem in boss.failure("list_library_book", **arguments)


def test_a_list_without_search_or_with_an_idle_filter_refuses_them(boss):
    assert "no search" in boss.failure("list_library_shelf", search="Barn")
    assert "does not offer" in boss.failure("list_library_patron", groups=1)


def test_the_schema_names_the_filters_but_no_rows(boss):
    schema = boss.tools()["list_library_book"].input_schema
    expected = {
        "search",
        "ordering",
        "page",
        "state",
        "author",
        "band",
        "bought_at__gte",
        "listed_at",
    }
    assert expected <= schema["properties"].keys()
    assert "low = Under ten" in schema["properties"]["band"]["description"]
    assert "Ann" not in str(schema) and "berlin" not in str(schema)


def test_only_keeps_the_named_fields(clerk):
    rows = clerk.value("list_library_book", only=["author.name"], search="Atlas")["results"]
    assert rows == [{"author": {"name": "Ann Roe"}}]
    assert clerk.value("view_library_book", id=101, only=["name"]) == {"name": "Atlas"}


def test_limit_sets_the_size_of_each_page(boss):
    first = boss.value("list_library_book", limit="2")
    assert (len(first["results"]), first["next"]["page"]) == (2, 2)
    assert boss.names(**first["next"]) == ["Codex", "Diary"]
    assert len(boss.names(limit=10)) == 4
    assert "one page, with 4 rows" in boss.failure("list_library_book", limit=10, page=2)
    for limit in (0, 1.5, True, 1_001, "all"):
        assert "limit" in boss.failure("list_library_book", limit=limit)


def test_a_filter_takes_several_values_where_the_admin_does(boss):
    Book.objects.filter(pk=103).update(state="out", branch="south")
    assert boss.names(branch=["south", "berlin"]) == ["Codex", "Diary"]
    assert boss.names(author=["Ann Lee", 102], state=["Out"]) == ["Codex"]
    for arguments in ({"band": ["low", "high"]}, {"state": []}, {"state": ["in", "lost"]}):
        boss.failure("list_library_book", **arguments)


def test_a_row_does_not_repeat_its_name(serve):
    class Books(admin.ModelAdmin):
        list_display, ordering = ["pk", "__str__", "name"], ["name"]

    assert serve({Book: Books}).value("list_library_book")["results"][0] == {
        "id": 101,
        "name": "Atlas",
    }


def test_a_trees_list_has_its_children(serve):
    Topic.objects.create(name="Tools", path="0001", depth=1, numchild=1)
    Topic.objects.create(name="Saws", path="00010001", depth=2)
    client = serve({Topic: type("Topics", (TreeAdmin,), {"list_display": ["name"]})})
    assert [row["name"] for row in client.value("list_library_topic")["results"]] == [
        "Tools",
        "Saws",
    ]
    assert client.value("query_data", sql="SELECT count(*) FROM library_topic")["rows"] == [[2]]
