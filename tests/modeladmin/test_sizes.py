"""Django's limits on what is posted are for other people's requests."""

import base64

import pytest
from django import forms
from django.contrib import admin

from tests.modeladmin.library.models import Author, Book, Copy


class BookAdmin(admin.ModelAdmin):
    class Copies(admin.TabularInline):
        model, fields = Copy, ["name"]

    fields, inlines = ["name", "notes"], [Copies]


def test_a_row_with_more_inline_rows_than_a_formset_takes_can_be_changed(serve):
    class Copies(BookAdmin.Copies):
        def get_formset(self, request, obj=None):  # By default it is 2,000, which takes seconds.
            formset = super().get_formset(request, obj)
            formset.absolute_max = 300
            return formset

    class Long(BookAdmin):
        inlines = [Copies]

    Copy.objects.bulk_create(Copy(pk=pk, book_id=102, name="x") for pk in range(1000, 1301))
    rows = [{"id": 1300, "name": "Last"}]
    serve({Book: Long}).value("change_library_book", id=102, name="Z", copies=rows)
    assert Copy.objects.filter(book__name="Z").count() == 301
    assert Copy.objects.get(pk=1300).name == "Last"


def test_a_formsets_own_rule_sees_the_rows_that_are_not_listed(serve):
    class Distinct(forms.BaseInlineFormSet):
        def clean(self):
            if len({form.cleaned_data["name"] for form in self.forms}) < len(self.forms):
                raise forms.ValidationError("Two have one name.")

    class Strict(BookAdmin):
        inlines = [type("Copies", (BookAdmin.Copies,), {"formset": Distinct})]

    refusal = serve({Book: Strict}).failure(
        "change_library_book", id=101, copies=[{"name": "First"}]
    )
    assert "Two have one name." in refusal


@pytest.mark.parametrize("action", ["retire", "delete_selected"])
def test_an_action_takes_as_many_ids_as_its_error_allows(serve, action):
    class AuthorAdmin(admin.ModelAdmin):
        actions = ["retire"]

        def retire(self, request, authors):
            authors.update(is_retired=True)

        def get_deleted_objects(self, authors, request):  # Django's links to each one.
            return [], {}, set(), []

    ids = list(range(1000, 2001))
    Author.objects.bulk_create(Author(pk=pk) for pk in ids)
    boss = serve({Author: AuthorAdmin})
    assert "at most 1,000" in boss.failure(f"{action}_library_author", ids=ids)
    boss.value(f"{action}_library_author", ids=ids[:1000])
    assert Author.objects.filter(pk__gte=1000, is_retired=False).count() == 1


def test_the_limits_stay_in_force_for_a_browser(serve, settings, client):
    class Form(forms.ModelForm):
        back = forms.FileField()

    class Illustrated(BookAdmin):
        form, fields = Form, ["name", "notes", "cover", "back"]

        def changeform_view(self, request, *args):
            assert len(request.body) > 100 or request.method == "GET"
            return super().changeform_view(request, *args)

    boss = serve({Book: Illustrated})
    settings.DATA_UPLOAD_MAX_NUMBER_FIELDS = settings.DATA_UPLOAD_MAX_NUMBER_FILES = 1
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 5000
    Book.objects.update(notes="x" * 6000)
    file = {"name": "a.txt", "content": base64.b64encode(b"Front").decode()}
    boss.value("change_library_book", id=101, cover=file, back=file)
    assert Book.objects.get(pk=101).cover.read() == b"Front"

    client.force_login(boss.user)
    url = "/unusual/library/book/101/change/"
    assert client.post(url, {"name": "x" * 100, "a": "", "b": "", "c": ""}).status_code == 400
    (copies,) = client.get(url).context["inline_admin_formsets"]
    assert copies.formset.absolute_max == 2000
