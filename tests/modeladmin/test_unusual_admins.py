"""Admins written as other packages and real sites write them. Each test routes its own."""

import functools
import io
import zipfile

import pytest
from django import forms
from django.contrib import admin, messages
from django.http import FileResponse, HttpResponse
from django.template.response import TemplateResponse
from django.urls import path, reverse

from tests.modeladmin.library import middleware
from tests.modeladmin.library.admin import BookForm
from tests.modeladmin.library.models import Author, Book, Copy, Loan, Patron, Shelf
from tests.site.desk.models import Member

SECRET = "sesame42"


class PinAdmin(admin.ModelAdmin):
    form, fields = BookForm, ["name", "pin"]


class CopyInline(admin.TabularInline):
    model = Copy


def test_a_stand_in_for_a_model_is_left_out_and_search_still_works(serve):
    class Config:
        class _meta:
            app_label, model_name, label = "library", "config", "library.Config"
            abstract = swapped = is_composite_pk = False

    boss = serve({Config: admin.ModelAdmin, Author: admin.ModelAdmin}, listing="search")
    found = boss.call_tool("search_tools", query="list authors")
    assert not found.is_error and "list_library_author" in found.content[0].text
    assert "not a Django model" in boss.registry.left_out["unusual:library.config"]


def test_nested_inlines_are_shown_kept_and_changed(serve):
    nested_admin = pytest.importorskip("nested_admin")

    class Copies(nested_admin.NestedTabularInline):
        model, fields = Copy, ["name"]

    class Books(nested_admin.NestedStackedInline):
        model, fields, inlines = Book, ["name"], [Copies]

    class AuthorAdmin(nested_admin.NestedModelAdmin):
        inlines = [Books]

    boss = serve({Author: AuthorAdmin})
    books = boss.tools()["change_library_author"].input_schema["properties"]["book_set"]
    assert "copies" in books["items"]["properties"]

    def change(**arguments):
        books = boss.value("change_library_author", id=102, **arguments)["book_set"]
        return {book["name"]: [copy["name"] for copy in book["copies"]] for book in books}

    assert change(name="Ann") == {"Atlas": ["First"], "Codex": []}
    rows = [
        {"id": 101, "copies": [{"id": 101, "name": "Only"}]},
        {"name": "Epic", "copies": [{"name": "New"}]},
    ]
    assert change(book_set=rows) == {"Atlas": ["Only"], "Codex": [], "Epic": ["New"]}
    rows = [{"id": 101, "copies": [{"name": "x" * 41}]}]
    assert "book_set.0.copies.0.name" in boss.failure(
        "change_library_author", id=102, book_set=rows
    )
    assert "Atlas" not in change(book_set=[{"id": 101, "delete": True}])
    assert not Copy.objects.filter(pk=101).exists()


def test_a_new_rows_slug_is_filled_in(serve):
    class Books(admin.TabularInline):
        model, fields, prepopulated_fields = Book, ["name", "slug"], {"slug": ["name"]}

    class AuthorAdmin(admin.ModelAdmin):
        inlines = [Books]

    boss = serve({Author: AuthorAdmin})
    added = boss.value("add_library_author", name="Zoe", book_set=[{"name": "An Epic"}])
    assert added["book_set"][0]["slug"] == "an-epic"


def test_a_new_row_that_needs_a_type_needs_a_browser(serve):
    class Typed(forms.BaseInlineFormSet):
        empty_forms = ()

    class Copies(CopyInline):
        formset = Typed

    class BookAdmin(admin.ModelAdmin):
        fields, inlines = ["name"], [Copies]

    boss = serve({Book: BookAdmin})
    assert "needs a browser" in boss.failure("change_library_book", id=101, copies=[{"name": "X"}])


@pytest.mark.parametrize(("sent", "kept"), [({}, {"Attic", "Barn"}), ({"shelves": []}, {"Barn"})])
def test_a_many_to_many_keeps_what_the_form_does_not_offer(serve, sent, kept):
    class BookAdmin(admin.ModelAdmin):
        fields = ["name", "shelves"]

        def formfield_for_manytomany(self, db_field, request):
            return db_field.formfield(queryset=Shelf.objects.exclude(code="b"))

    book = Book.objects.get(pk=101)
    book.shelves.set(Shelf.objects.all())
    result = serve({Book: BookAdmin}).call_tool("change_library_book", id=101, name="Z", **sent)
    assert result.structured_content["name"] == "Z"
    assert {shelf.name for shelf in book.shelves.all()} == kept
    assert ("also keeps 1" in result.content[-1].text) == bool(sent)


def by_new(form, request):
    return type("Form", (form,), {"__new__": lambda cls, *args, **kwargs: form(*args, **kwargs)})


@pytest.mark.parametrize("wrap", [by_new, lambda form, request: functools.partial(form)])
def test_a_form_that_the_admin_wraps_keeps_what_is_left_out(serve, wrap):
    class BookAdmin(admin.ModelAdmin):
        fields = ["name", "notes"]

        def get_form(self, request, *args, **kwargs):
            return wrap(super().get_form(request, *args, **kwargs), request)

    Book.objects.update(notes=" padded ")
    serve({Book: BookAdmin}).value("change_library_book", id=101, name="Z")
    assert Book.objects.get(name="Z").notes == " padded "


def test_a_masked_field_that_is_left_out_is_not_encrypted_again(serve):
    class BookAdmin(PinAdmin):
        def save_model(self, request, book, form, change):
            book.pin = book.pin[::-1] if book.pin else form.initial["pin"]
            book.save()

    boss = serve({Book: BookAdmin})
    boss.value("change_library_book", id=101, pin="1234")
    boss.value("change_library_book", id=101, name="Z")
    assert Book.objects.get(pk=101).pin == "4321"


def test_what_a_view_shows_can_be_sent_back(serve):
    class Halves(forms.MultiWidget):
        def decompress(self, value):
            return value.split("-")

    class Pair(forms.MultiValueField):
        def compress(self, parts):
            return "-".join(parts)

    class Tags(forms.TextInput):
        def format_value(self, value):
            return value if isinstance(value, str) else ", ".join(map(str, value))

    class Form(forms.ModelForm):
        slug = Pair([forms.CharField()] * 2, widget=Halves([forms.TextInput] * 2))
        tags = forms.CharField(widget=Tags, initial=lambda: list(Shelf.objects.order_by("name")))

    class BookAdmin(admin.ModelAdmin):
        form, fields = Form, ["slug", "tags"]

    Book.objects.update(slug="a-b")
    boss = serve({Book: BookAdmin})
    shown = boss.value("view_library_book", id=101)
    assert (shown["slug"], shown["tags"]) == (["a", "b"], "Attic, Barn")
    assert boss.value("change_library_book", **shown) == shown


def test_rows_that_a_delete_leaves_are_named(serve):
    class AuthorAdmin(admin.ModelAdmin):
        def delete_model(self, request, author):
            pass

        def delete_queryset(self, request, authors):
            authors.filter(is_retired=True).delete()

    boss = serve({Author: AuthorAdmin})
    Author.objects.create(pk=104, name="Zoe")
    assert boss.value("delete_library_author", id=104)["still_stored"] == [104]
    assert boss.value("delete_selected_library_author", ids=[103, 104])["still_stored"] == [104]


def test_a_warning_is_not_mistaken_for_success(serve):
    def ship(model_admin, request, authors):
        model_admin.message_user(request, "None was ready.", messages.WARNING)

    class AuthorAdmin(admin.ModelAdmin):
        actions = [ship]

    said = serve({Author: AuthorAdmin}).value("ship_library_author", ids=[101])
    assert said == {"messages": ["Warning: None was ready."]}


def test_an_actions_form_may_post_to_another_view_of_its_admin(serve):
    class Form(forms.Form):
        separator = forms.ChoiceField(choices=[(";", "Semicolon"), (",", "Comma")])
        items = forms.ModelMultipleChoiceField(Author.objects, widget=forms.MultipleHiddenInput)

    class AuthorAdmin(admin.ModelAdmin):
        actions = ["export"]

        def get_urls(self):
            return [path("export/", self.download, name="export"), *super().get_urls()]

        def export(self, request, authors):
            form = Form(initial={"items": authors})
            context = {"form": form, "form_url": reverse("unusual:export")}
            return TemplateResponse(request, "library/form.html", context)

        def download(self, request):
            form = Form(request.POST)
            assert form.is_valid()
            names = sorted(map(str, form.cleaned_data["items"]))
            return HttpResponse(form.cleaned_data["separator"].join(names), "text/csv")

    boss = serve({Author: AuthorAdmin})
    result = boss.call_tool("export_library_author", ids=[101, 103], separator="Semicolon")
    assert result.content[0].resource.text == "Ann Lee;Old Tom"


def as_text(model_admin, request, rows):
    return HttpResponse(str(list(rows.values())), "text/plain")


def as_workbook(model_admin, request, rows):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", str(list(rows.values())))
    return FileResponse(io.BytesIO(file.getvalue()), filename="rows.xlsx")


def as_message(model_admin, request, rows):
    model_admin.message_user(request, str(list(rows.values())))


def names_only(model_admin, request, rows):
    return FileResponse(io.BytesIO(str(rows.get()).encode()), filename="names.txt")


@pytest.mark.parametrize("action", [as_text, as_workbook, as_message])
def test_an_export_gives_no_secret(serve, action):
    class Exporting(admin.ModelAdmin):
        actions = [action, names_only]

    class BookAdmin(Exporting, PinAdmin):
        pass

    Book.objects.filter(pk=101).update(pin=SECRET)
    boss = serve({Patron: Exporting, Book: BookAdmin})
    for model, secret in [("patron", Patron.objects.get(pk=101).password), ("book", SECRET)]:
        result = boss.call_tool(f"{action.__name__}_library_{model}", ids=[101])
        assert ("withheld" if action is as_workbook else "********") in str(result)
        assert secret not in str(result)
    assert not boss.call_tool(f"{action.__name__}_library_book", ids=[102]).is_error
    (block,) = boss.call_tool("names_only_library_patron", ids=[101]).content
    assert (block.resource.uri, block.resource.text) == ("file:///names.txt", "boss")


def test_a_masked_value_is_no_column_and_no_read_only_field(serve):
    class Form(forms.ModelForm):
        pin = forms.CharField(widget=forms.PasswordInput)

    class BookAdmin(admin.ModelAdmin):
        form, readonly_fields, list_display = Form, ["pin"], ["name", "pin"]

    class Books(admin.TabularInline):
        model, fields = Book, ["name", "pin"]

        def formfield_for_dbfield(self, db_field, request):
            return db_field.formfield(
                widget=forms.PasswordInput if db_field.name == "pin" else None
            )

        def get_readonly_fields(self, request, obj=None):
            return ["pin"] if request.user.email == "boss" else []

    class AuthorAdmin(admin.ModelAdmin):
        inlines = [Books]

    class LoanAdmin(admin.ModelAdmin):
        list_display = ["book__name", "book__pin"]

    Book.objects.update(pin=SECRET)
    boss = serve({Book: BookAdmin, Author: AuthorAdmin, Loan: LoanAdmin})
    for result in [
        boss.value("list_library_book"),
        boss.value("view_library_book", id=102),
        boss.value("view_library_author", id=101),
        boss.value("list_library_loan"),
    ]:
        assert "Bestiary" in str(result) and SECRET not in str(result)


def test_an_inlines_errors_come_before_the_question(serve):
    class BookAdmin(admin.ModelAdmin):
        fields, inlines = ["name"], [CopyInline]

    boss = serve({Book: BookAdmin}, {"change_*": {"confirm": True}})
    refusal = boss.failure("change_library_book", id=101, name="", copies=[{"name": "x" * 41}])
    assert "- name: This field" in refusal and "copies.0.name: Ensure" in refusal
    assert "copies.0.name" in boss.failure(
        "change_library_book", id=101, copies=[{"is_worn": True}]
    )
    assert not boss.questions


def test_a_call_can_wait_for_approval_or_run_in_the_background(serve, agent):
    options = {"change_*": {"approval": True}, "list_*": {"background": True}}
    boss = serve({Author: admin.ModelAdmin}, options)
    assert "name: Ensure" in boss.failure("change_library_author", id=101, name="x" * 41)
    call_id = boss.value("change_library_author", id=101, name="Zoe")["call_id"]
    assert Author.objects.get(pk=101).name == "Ann Lee"
    Member.objects.create(email="deputy", is_staff=True, is_superuser=True)
    agent("deputy", registry=boss.registry).approve(call_id)
    assert boss.finish(call_id).structured_content["name"] == "Zoe"
    listed = boss.finish(boss.value("list_library_author")["call_id"])
    assert listed.structured_content["count"] == 3


def test_run_in_site_adds_no_pass_through_the_middleware(serve, settings):
    settings.MCP_TOOLS = {"CALL_MIDDLEWARE": ["mcp_tools.middleware.run_in_site"]}
    boss = serve({Author: admin.ModelAdmin})
    middleware.requests.clear()
    boss.value("list_library_author")
    assert middleware.requests == ["/unusual/", "/unusual/library/author/"]
