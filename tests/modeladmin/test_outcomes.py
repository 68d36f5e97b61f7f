"""What a call says, what it keeps, and the mail that it sends all agree."""

import pytest
from django.contrib import admin, messages
from django.contrib.admin.models import LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.core.mail import send_mail
from django.db import transaction
from django.db.models.query_utils import DeferredAttribute
from django.http import HttpResponseForbidden
from django.shortcuts import redirect, render

from mcp_tools.models import StoredCall
from mcp_tools.stored.approvals import Review
from tests.modeladmin.library.models import Author, Book, Copy, Remark, Shelf
from tests.site.desk.models import Member
from tests.support.http import text_of


def tell(subject):
    send_mail(str(subject), "", None, ["someone@example.com"])


@pytest.fixture
def acting(serve):
    return lambda action: serve({Author: type("Admin", (admin.ModelAdmin,), {"actions": [action]})})


def names():
    return list(Author.objects.order_by("pk").values_list("name", flat=True))


def test_an_action_given_an_unknown_argument_leaves_no_trace(acting, mailoutbox):
    def purge(model_admin, request, authors):
        tell("Purged")
        default_storage.delete(name)
        authors.update(name="Gone")
        return redirect(request.get_full_path())

    boss, name = acting(purge), default_storage.save("letter.txt", ContentFile(b"x"))
    assert "Unknown argument" in boss.failure("purge_library_author", ids=[101], dry_run=True)
    assert (mailoutbox, default_storage.exists(name), names()[0]) == ([], True, "Ann Lee")
    boss.value("purge_library_author", ids=[101])
    assert (len(mailoutbox), default_storage.exists(name), names()[0]) == (1, False, "Gone")


def test_an_action_that_needs_a_browser_sends_no_mail(acting, mailoutbox):
    def report(model_admin, request, authors):
        tell("Reported")
        return render(request, "admin/base.html")

    assert "needs a browser" in acting(report).failure("report_library_author", ids=[101])
    assert mailoutbox == []


@pytest.mark.parametrize("is_held", [False, True])
def test_an_action_that_only_mailed_before_an_error_says_so(acting, mailoutbox, is_held):
    def remind(model_admin, request, authors):
        tell("Reminder")
        model_admin.message_user(request, "One has no address.", messages.ERROR)

    def held(model_admin, request, authors):
        return remind(model_admin, request, authors)

    action = held if is_held else remind
    result = acting(action).call_tool(f"{action.__name__}_library_author", ids=[101, 102])
    assert not result.is_error and len(mailoutbox) == 1
    assert "mail was sent" in text_of(result) and "One has no address." in text_of(result)


def test_a_plain_action_sends_its_mail_when_its_code_says(acting, mailoutbox):
    def greet(model_admin, request, authors):
        tell("Hello")
        model_admin.message_user(request, f"{len(mailoutbox)} sent.")

    assert acting(greet).value("greet_library_author", ids=[101]) == {"messages": ["1 sent."]}


@pytest.mark.parametrize("options", [{}, {"AUDIT": "off"}, {"RECORD_CHANGES": False}], ids=str)
def test_an_action_keeps_the_rows_that_it_did(acting, mailoutbox, configure, options):
    def chase(model_admin, request, authors):
        for author in authors:
            if author.is_retired:
                model_admin.message_user(request, f"{author} has retired.", messages.ERROR)
            else:
                tell(author)
                author.name = "Chased"
                author.save()

    configure(**options)
    boss = acting(chase)
    assert boss.failure("chase_library_author", ids=[103]) == "Old Tom has retired."
    result = boss.value("chase_library_author", ids=[101, 103])
    assert result["messages"] == ["Warning: Old Tom has retired."]
    assert (names()[0], [each.subject for each in mailoutbox]) == ("Chased", ["Ann Lee"])


def in_a_savepoint(authors):
    with transaction.atomic():
        authors.update(name="Gone")
        transaction.set_rollback(True)


@pytest.mark.parametrize(
    "work",
    [
        lambda authors: authors.none().update(name="Gone"),
        lambda authors: authors.filter(name="Nobody").delete(),
        lambda authors: authors.get().save(),
        lambda authors: ContentType.objects.create(app_label="library", model="gone"),
        lambda authors: (authors.update(name="Gone"), transaction.set_rollback(True)),
        in_a_savepoint,
    ],
)
def test_an_error_with_no_change_fails(acting, work):
    def attempt(model_admin, request, authors):
        work(authors)
        model_admin.message_user(request, "It is locked.", messages.ERROR)

    assert acting(attempt).failure("attempt_library_author", ids=[101]) == "It is locked."
    assert names()[0] == "Ann Lee"


def test_a_refusal_after_a_change_is_a_warning(acting):
    def halt(model_admin, request, authors):
        authors.update(name="Halted")
        return HttpResponseForbidden("No further.", content_type="text/plain")

    assert "403 No further." in acting(halt).value("halt_library_author", ids=[101])["notice"]
    assert names()[0] == "Halted"


class Complaining(admin.ModelAdmin):
    """It refuses to touch Old Tom, and reports an error for everyone."""

    def save_model(self, request, author, form, change):
        self.attempt(request, author, author.save)

    def delete_model(self, request, author):
        self.attempt(request, author, author.delete)

    def attempt(self, request, author, work):
        if author.pk != 103:
            tell("Done")
            work()
        self.message_user(request, "The index is stale.", messages.ERROR)


def test_a_save_or_a_delete_stands_beside_its_error(serve, mailoutbox):
    boss = serve({Author: Complaining})
    added = boss.value("add_library_author", name="Zoe")
    changed = boss.value("change_library_author", id=101, name="Ann")
    assert set(names()) == {"Ann", "Ann Roe", "Old Tom", "Zoe"}
    deleted = boss.value("delete_library_author", id=added["id"])
    assert all("The index is stale." in each["notice"] for each in (added, changed, deleted))
    assert (names(), len(mailoutbox)) == (["Ann", "Ann Roe", "Old Tom"], 3)


def test_a_save_or_a_delete_that_the_admin_declines_fails(serve):
    boss = serve({Author: Complaining})
    assert boss.failure("change_library_author", id=103, name="Tom") == "The index is stale."
    assert boss.failure("delete_library_author", id=103) == "The index is stale."
    assert not LogEntry.objects.exists()


def test_an_admin_that_saves_another_row_instead_says_so(serve):
    class Moderated(admin.ModelAdmin):
        def change_view(self, request, object_id):
            if request.method == "GET":
                return super().change_view(request, object_id)
            Remark.objects.create(subject=Author.objects.get(pk=object_id), name="Proposed")
            return redirect("..")

    result = serve({Author: Moderated}).value("change_library_author", id=101, name="Zoe")
    assert result["name"] == "Ann Lee" and "not this one" in result["notice"]
    assert Remark.objects.filter(name="Proposed").exists()


def test_a_refused_copy_sends_no_mail(serve, mailoutbox):
    class ShelfAdmin(admin.ModelAdmin):
        def save_model(self, request, shelf, form, change):
            tell(shelf)
            shelf.save()

    assert "a copy" in serve({Shelf: ShelfAdmin}).failure("change_library_shelf", id="b", code="c")
    assert mailoutbox == []


class BookAdmin(admin.ModelAdmin):
    class Copies(admin.TabularInline):
        model = Copy

    fields, inlines, actions = ["name", "notes", "shelves"], [Copies], ["lend"]

    def lend(self, request, books):
        books.update(state="out")


ROW = {"copies": [{"id": 101, "name": "Z"}]}


def rename_copy(book):
    book.copies.update(name="Newer")


def rename(book):
    Book.objects.filter(pk=book.pk).update(name="Newer")


@pytest.mark.parametrize(
    ("verb", "arguments", "edit", "waits_again"),
    [
        ("change", {"name": "Z"}, rename, True),
        ("change", {"notes": "Z"}, rename, False),
        ("change", {"shelves": []}, lambda book: book.shelves.add("b"), True),
        ("change", {"notes": "Z"}, rename_copy, False),
        ("change", ROW, rename_copy, True),
        ("change", ROW, lambda book: book.copies.update(is_worn=False), False),
        ("change", {"copies": [{"id": 101, "delete": True}]}, rename_copy, True),
        ("delete", {}, rename, True),
        ("delete", {}, lambda book: book.copies.create(name="Unseen"), True),
        ("delete", {}, rename_copy, True),
        ("delete", {}, lambda book: None, False),
        ("lend", {"ids": [101, 102]}, rename, True),
        ("lend", {"ids": [102]}, rename, False),
    ],
)
def test_an_approved_call_overwrites_no_later_edit(
    serve, agent, verb, arguments, edit, waits_again
):
    def state():
        columns = ["name", "notes", "state", "shelves", "copies__name"]
        return list(Book.objects.values(*columns).order_by(*columns))

    boss = serve({Book: BookAdmin}, {f"{verb}_*": {"approval": True}})
    arguments = arguments if verb == "lend" else {"id": 101, **arguments}
    call_id = boss.value(f"{verb}_library_book", **arguments)["call_id"]
    edit(Book.objects.get(pk=101))
    edited = state()
    Member.objects.create(email="deputy", is_staff=True, is_superuser=True)
    deputy = agent("deputy", registry=boss.registry)
    deputy.approve(call_id)
    boss.finish(call_id)
    assert (state() == edited) == waits_again
    if waits_again:
        deputy.approve(call_id)
        assert not boss.finish(call_id).is_error and state() != edited


class TestAWaitingCall:
    @pytest.fixture
    def boss(self, serve):
        kind = type("Admin", (BookAdmin,), {"fields": ["name", "author", "price"]})
        return serve({Book: kind}, {"*_library_book": {"approval": True}})

    @pytest.fixture
    def deputy(self, boss, agent):
        Member.objects.create(email="deputy", is_staff=True, is_superuser=True)
        return agent("deputy", registry=boss.registry)

    def review(self):
        return Review.of(StoredCall.objects.get())[0]

    def test_a_deletion_shows_what_goes_with_it(self, boss):
        boss.value("delete_library_book", id=101)
        rows = [(row["model"], row["action"]) for row in self.review().rows]
        assert rows == [("library.Book", "updated"), ("library.Copy", "deleted")]
        Copy.objects.filter(pk=101).update(book=103)
        Copy.objects.create(pk=200, book_id=101)
        edits = [(row["pk"], row["action"]) for row in self.review().edits]
        assert edits == [("101", "updated"), ("200", "created")]
        assert not self.review().has_lost_its_aim
        Book.objects.filter(pk=101).delete()
        assert self.review().has_lost_its_aim

    def test_a_name_keeps_the_row_that_it_stood_for(self, boss, deputy):
        call_id = boss.value("change_library_book", id=101, author="Ann Lee")["call_id"]
        Author.objects.filter(pk=101).update(name="Ann Kay")
        Author.objects.create(pk=200, name="Ann Lee")
        deputy.approve(call_id)
        assert not boss.finish(call_id).is_error and Book.objects.get(pk=101).author_id == 101

    def test_it_is_held_to_each_column_of_a_field(self, boss, deputy, monkeypatch):
        class Money(DeferredAttribute):  # As django-money's, which sets a currency too.
            pass

        monkeypatch.setattr(Book, "price", Money(Book._meta.get_field("price")))
        deputy.approve(call_id := boss.value("change_library_book", id=101, price=9)["call_id"])
        Book.objects.update(edited_by="USD")
        assert "awaiting_approval" in text_of(boss.finish(call_id))
