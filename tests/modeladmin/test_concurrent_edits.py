"""A person's edit commits, on another connection, while a change is under way."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.db import connection
from nested_admin import NestedModelAdmin, NestedStackedInline

from tests.modeladmin.library.models import Author, Book, Copy, Map

on_postgresql = pytest.mark.skipif(
    connection.vendor != "postgresql", reason="SQLite has one writer at a time."
)
# Before the posted page loads its rows, and after it has checked them.
at_each_point = pytest.mark.parametrize("point", ["post", "save"])
pytestmark = pytest.mark.django_db(transaction=connection.vendor == "postgresql")


class Interrupted:
    edits = {}

    def changeform_view(self, request, *args):
        if request.method == "POST":
            self.interrupt("post")
        return super().changeform_view(request, *args)

    def save_model(self, *args):
        self.interrupt("save")
        super().save_model(*args)

    def interrupt(self, point):
        if point in self.edits:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self.commit, self.edits.pop(point)).result()

    def commit(self, edit):
        try:
            connection.cursor().execute("SET lock_timeout = '2s'")  # The call holds no lock yet.
            edit()
        finally:
            connection.close()


class Copies(NestedStackedInline):
    model, fields = Copy, ["name", "is_worn"]


class Books(NestedStackedInline):
    model, fields, inlines = Book, ["name", "notes"], [Copies]


class AuthorAdmin(Interrupted, NestedModelAdmin):
    inlines = [Books]


class BookAdmin(Interrupted, admin.ModelAdmin):
    class Copies(admin.TabularInline):
        model = Copy

    fields, inlines = ["name", "notes", "is_new", "shelves"], [Copies]


@pytest.fixture
def change(serve, point):
    boss = serve({Author: AuthorAdmin, Book: BookAdmin, Map: BookAdmin})

    def change(model, edit, **arguments):
        Interrupted.edits[point] = edit
        result = boss.call_tool(f"change_library_{model}", {"id": 101, **arguments})
        assert not Interrupted.edits
        return result

    return change


def copies(book=101):
    return list(Copy.objects.filter(book=book).order_by("name").values_list("name", "is_worn"))


@on_postgresql
@at_each_point
class TestAnEditIsKept:
    def test_to_unsent_fields_of_the_row_its_links_and_an_unlisted_row(self, change):
        def edit():
            Book.objects.filter(pk=101).update(notes=" Newer ", is_new=False, stars=2)
            Book.objects.get(pk=101).shelves.set(["b"])
            Copy.objects.filter(pk=101).update(name="Newer", is_worn=False)

        Book.objects.get(pk=101).shelves.set(["a/1_ ?"])
        assert not change("book", edit, name="Z").is_error
        row = Book.objects.values_list("name", "notes", "is_new", "stars", "shelves").get(pk=101)
        assert (row, copies()) == (("Z", " Newer ", False, 2, "b"), [("Newer", False)])
        assert LogEntry.objects.get().get_change_message() == "Changed Name."

    def test_to_an_unsent_field_of_a_listed_row(self, change):
        rows = [{"id": 101, "name": "Z"}]
        change("book", lambda: Copy.objects.update(name="Newer", is_worn=False), copies=rows)
        assert copies() == [("Z", False)]

    def test_to_a_parent_table(self, change):
        Map(book_ptr_id=101).save_base(raw=True)
        change("map", lambda: Map.objects.update(notes="Newer", scale=9), name="Z")
        assert Map.objects.values_list("name", "notes", "scale").get() == ("Z", "Newer", 9)

    def test_that_adds_and_deletes_unlisted_rows(self, change):
        def edit():
            Copy.objects.filter(pk=101).delete()
            Copy.objects.create(book_id=101, name="Added")

        Copy.objects.create(pk=102, book_id=101, name="Second")
        assert not change("book", edit, copies=[{"id": 102, "name": "Z"}]).is_error
        assert copies() == [("Added", False), ("Z", False)]

    def test_to_nested_rows(self, change):
        def edit():
            Book.objects.filter(pk=102).update(notes="Newer")
            Copy.objects.filter(pk=102).update(is_worn=True)
            Copy.objects.filter(pk=103).update(name="Newer")

        Copy.objects.bulk_create(Copy(pk=pk, book_id=102, name="Old") for pk in (102, 103))
        rows = [{"id": 102, "name": "Z", "copies": [{"id": 102, "name": "Z"}]}]
        assert not change("author", edit, book_set=rows).is_error
        assert Book.objects.values_list("name", "notes").get(pk=102) == ("Z", "Newer")
        assert copies(102) == [("Newer", False), ("Z", True)]

    def test_that_deletes_a_listed_row(self, change):
        rows = [{"id": 101, "name": "Z"}]
        result = change("book", Copy.objects.filter(pk=101).delete, name="Z", copies=rows)
        assert result.is_error and "has just been deleted" in result.content[0].text
        assert (copies(), Book.objects.get(pk=101).name) == ([], "Atlas")

    def test_that_deletes_the_row(self, change):
        assert change("book", Book.objects.filter(pk=101).delete, name="Z").is_error
        assert not Book.objects.filter(pk=101).exists()


@on_postgresql
@pytest.mark.parametrize("point", ["post"])
def test_a_deleted_row_with_nested_rows_does_not_come_back(change):
    assert not change("author", Book.objects.filter(pk=104).delete, name="Z").is_error
    assert not Book.objects.filter(pk=104).exists() and copies(104) == []


def test_the_sites_own_write_is_not_taken_for_someone_elses(serve):
    class OneNewBook(admin.ModelAdmin):
        fields = ["name", "is_new"]

        def save_model(self, request, book, form, change):
            Book.objects.update(is_new=False)
            book.save()

    assert serve({Book: OneNewBook}).value("change_library_book", id=101, name="Z")["is_new"]
