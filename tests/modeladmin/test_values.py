"""Each value is read as it was meant, and whatever a result shows can be sent back."""

import datetime
import json
import random
from decimal import Decimal

import pytest
from django import forms
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.core.files.base import ContentFile

from mcp_tools import Registry
from mcp_tools.modeladmin import register_admin
from mcp_tools.models import Change
from tests.modeladmin.conftest import MOMENT
from tests.modeladmin.library.admin import site
from tests.modeladmin.library.models import Author, Book, Copy, Shelf, Terminal

TEXTS = ["", " a ", "a\r\nb\n", '12" record', "null", "<b>x</b>", "Cafe\u0301", "{", "[1]", "0"]
VALUES = {
    "name": [text for text in TEXTS if text] + ["Atlas"],
    "notes": TEXTS,
    "pin": ["", "1234"],
    "state": ["in", "out"],
    "is_signed": [None, True, False],
    "stars": [None, 0, 5],
    "price": [Decimal("0.10"), Decimal("-1234.50"), 0],
    "bought_at": [None, MOMENT, MOMENT.replace(month=1, microsecond=7)],
    "loan_period": [None, *(datetime.timedelta(days, 0, 7) for days in (-1, 0, 400))],
    "details": [None, {}, [], 0, False, 1.0, *TEXTS, {"a": [1, None], "password": "hunter2"}],
    "cover": ["", "a b.txt", "in/é.txt"],
}


@pytest.mark.parametrize("username", ["boss", "greta"])
def test_every_result_can_be_sent_back_and_changes_nothing(agent, username):
    client, dice = agent(username), random.Random(username)
    for _ in range(6):
        values = {name: dice.choice(options) for name, options in VALUES.items()}
        Book.objects.filter(pk=104).update(**values, edited_by=username)
        Book.objects.get(pk=104).shelves.set(dice.sample(["a/1_ ?", "b"], dice.randrange(3)))
        seen_at = dice.choice([None, datetime.time(1, 2, 3, 4)])
        Copy.objects.filter(pk=104).update(name=dice.choice(VALUES["name"]), seen_at=seen_at)
        shown = client.value("view_library_book", id=104)
        assert client.value("change_library_book", **shown) == shown
        assert not Change.objects.filter(model__startswith="library"), values
    as_text = {name: json.dumps(shown[name]) for name in ("author", "shelves")}
    assert client.value("change_library_book", id=104, **as_text) == shown
    assert {entry.change_message for entry in LogEntry.objects.all()} == {"[]"}
    client.value("change_library_book", **shown | {"stars": 1})
    assert Change.objects.filter(model__startswith="library").count() == 1


def test_an_edited_read_only_field_of_a_result_is_refused(boss):
    shown = boss.value("view_library_book", id=101) | {"edited_by": "me"}
    assert "edited_by: This field is read-only" in boss.failure("change_library_book", **shown)


def test_to_send_what_a_form_proposes_is_to_accept_it(serve):
    class Form(forms.ModelForm):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.initial["notes"] = "Proposed"

    boss = serve({Book: type("Admin", (admin.ModelAdmin,), {"form": Form, "fields": ["notes"]})})
    boss.value("change_library_book", **boss.value("view_library_book", id=101))
    assert Book.objects.get(pk=101).notes == "Proposed"


def test_several_choices_are_shown_as_they_are_taken(serve):
    class Codes:  # As django-countries keeps several countries.
        def __iter__(self):
            return iter(["fr", "de"])

    class Form(forms.ModelForm):
        sold_in = forms.MultipleChoiceField(choices={"fr": "France", "de": "Germany"})

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.initial["sold_in"] = Codes()

    boss = serve({Author: type("Admin", (admin.ModelAdmin,), {"form": Form})})
    assert boss.value("view_library_author", id=101)["sold_in"] == ["fr", "de"]


@pytest.mark.parametrize(
    ("sent", "stored"),
    [
        (' {"a": [1]}', {"a": [1]}),
        ("[1, 2]", [1, 2]),
        ("[draft] Notes", "[draft] Notes"),
        ("5", "5"),
        (json.dumps("{braces}"), "{braces}"),
        (True, True),
    ],
)
def test_json_text_is_read_as_json(boss, sent, stored):
    Book.objects.update(details=1)
    boss.value("change_library_book", id=101, details=sent)
    assert repr(Book.objects.get(pk=101).details) == repr(stored)


def test_a_json_field_has_types_and_refuses_broken_json(serve):
    boss = serve({Terminal: admin.ModelAdmin})
    schema = boss.tools()["add_library_terminal"].input_schema
    assert {"object", "array", "string"} < set(schema["properties"]["options"]["type"])
    row = {"name": "Till", "author": 101, "api_key": "k"}
    for text in ("{'a': 1}", "[1, 2"):
        assert "not valid" in boss.failure("add_library_terminal", **row, options=text)
    assert boss.value("add_library_terminal", **row, options="")["options"] == {}
    key = boss.value("add_library_terminal", **row, options=[1])["id"]
    assert boss.value("change_library_terminal", id=key, options=None)["options"] == {}


def test_a_blank_is_never_dropped_where_there_is_a_value(boss):
    full = {"bought_at": MOMENT, "stars": 0, "loan_period": datetime.timedelta(1), "details": [1]}
    boss.value("change_library_book", id=101, **dict.fromkeys([*full, "cover", "shelves"], ""))
    Book.objects.update(**full, cover="a.txt")
    Book.objects.get(pk=101).shelves.set(["b"])
    blanks = dict.fromkeys([*full, "cover", "shelves", "is_new", "price"], "") | {"name": None}
    problems = boss.failure("change_library_book", id=101, **blanks).split("\n- ")[1:]
    assert [problem.partition(":")[0] for problem in problems] == list(blanks)
    assert "Send null to empty it" in problems[0] and "required" in problems[-1]
    rows = [{"id": 101, "is_worn": None}]
    assert "is_worn: A blank" in boss.failure("change_library_book", id=101, copies=rows)


@pytest.mark.parametrize(
    ("name", "slug"),
    [  # From the admin's own script, run in Node.
        ("Straße frei", "strasse-frei"),
        ("Щука и Ærø", "shuka-i-aero"),
        (" -Łódź\u00a0© 5½ _x_ ", "-lodz-c-5-_x_"),
        ("ж" * 24 + "a b", "zh" * 24 + "a"),
    ],
)
def test_a_prepopulated_slug_is_the_browsers(boss, name, slug):
    assert boss.value("add_library_book", name=name, author=101)["slug"] == slug


def test_a_read_only_agent_is_told_what_codes_mean(agent, monkeypatch):
    reader = agent("reader")
    assert "state (in = On the shelf)" in reader.tools()["view_library_book"].description
    assert "state_label" not in reader.value("view_library_book", id=101)
    many = [("in", "On the shelf"), *((str(n), f"Van {n}") for n in range(30))]
    monkeypatch.setattr(Book._meta.get_field("state"), "choices", many)
    shown = reader.value("view_library_book", id=101)
    assert (shown["state"], shown["state_label"]) == ("in", "On the shelf")
    agent("boss").value("change_library_book", **shown)


def test_a_result_has_absolute_urls(boss):
    Book.objects.get(pk=101).cover.save("a.txt", ContentFile(b"x"))
    shown = boss.value("view_library_book", id=101)
    assert shown["admin_url"] == "http://127.0.0.1/admin/library/book/101/change/"
    assert shown["cover"]["url"].startswith("http://127.0.0.1/media/a")
    url = boss.value("view_library_shelf", id=Shelf.objects.get(name="Attic").pk)["admin_url"]
    assert url == "http://127.0.0.1/admin/library/shelf/a_2F1_5F%20_3F/change/"


def test_a_relation_is_found_by_name_among_thousands(boss):
    Author.objects.bulk_create(Author(pk=n, name=f"Writer {n}") for n in range(1_000, 3_100))
    changed = boss.value("change_library_book", id=101, author="writer 3099")
    assert changed["author"] == {"id": 3099, "name": "Writer 3099"}


def test_a_write_returns_only_what_is_asked_for(boss):
    assert boss.value("add_library_book", name="Epic", author=101, only=["slug"]) == {
        "slug": "epic"
    }
    assert boss.value("change_library_book", id=101, stars=2, only="stars") == {"stars": 2}
    whole = boss.value("change_library_book", id=101, stars=3, only=["starts"])
    assert whole["stars"] == 3 and "no field 'starts'" in whole["notice"]
    boss.value("change_library_book", **whole)


def test_the_codes_of_a_lists_columns_are_explained(serve):
    boss = serve({Copy: type("Admin", (admin.ModelAdmin,), {"list_display": ["book__state"]})})
    assert "book__state (in = On the shelf)" in boss.tools()["list_library_copy"].description


def test_a_tag_that_the_form_would_split_is_kept_or_refused(serve):
    class Names(forms.TextInput):
        def format_value(self, value):
            return value if isinstance(value, str) else ",".join(sorted(map(str, value)))

    class Tags(forms.CharField):  # As django-taggit's, which cannot quote every name.
        def clean(self, value):
            return [Shelf.objects.get_or_create(code=n, name=n)[0] for n in value.split(",")]

    class Form(forms.ModelForm):
        shelves = Tags(widget=Names)

    Book.objects.get(pk=101).shelves.create(code="c", name="Up,high")
    fields = ["name", "shelves"]
    boss = serve({Book: type("Admin", (admin.ModelAdmin,), {"form": Form, "fields": fields})})
    shown = boss.value("change_library_book", id=101, name="New")
    assert boss.value("change_library_book", **shown) == shown
    assert "split 'Up,high'" in boss.failure("change_library_book", id=101, shelves="Up,high,Low")
    assert "would not read" in boss.failure("change_library_book", id=101, shelves=["x,y"])
    assert Book.objects.get(pk=101).shelves.get().code == "c"
    for tags in (["Low", "Top one"], '["Low", "Top one"]'):
        assert boss.value("change_library_book", id=101, shelves=tags)["shelves"] == "Low,Top one"
    shelves = Book.objects.get(pk=101).shelves
    shelves.create(code="d", name='12" record, used')
    for tags in (["Low", "Top one", '12" record, used'], ['12" record, used', "New"]):
        boss.value("change_library_book", id=101, name="Newer", shelves=tags)
        assert {shelf.name for shelf in shelves.all()} == {*tags}


def test_the_dashes_that_indent_a_tree_are_no_part_of_a_name(serve):
    class Indented(forms.ModelChoiceField):  # As django-mptt's.
        def label_from_instance(self, row):
            return f"--- {row}"

    class Form(forms.ModelForm):
        author = Indented(Author.objects.all())

    boss = serve({Book: type("Admin", (admin.ModelAdmin,), {"form": Form, "fields": ["author"]})})
    author = Author.objects.create(name="Vinyl")
    shown = boss.value("change_library_book", id=101, author=str(author))
    assert shown["author"] == {"id": author.pk, "name": str(author)}


def test_another_packages_filter_on_a_choice_takes_its_label(serve):
    class Plain(admin.FieldListFilter):  # As django-countries'.
        def expected_parameters(self):
            return [self.field_path]

        def choices(self, changelist):
            return []

    boss = serve({Book: type("Admin", (admin.ModelAdmin,), {"list_filter": [("state", Plain)]})})
    count = Book.objects.filter(state="in").count()
    assert boss.value("list_library_book", state="On the shelf")["count"] == count > 0
    assert "Choose from" in boss.failure("list_library_book", state="Nowhere")


def test_a_list_offers_only_what_it_has_and_gives_the_count_past_its_end(serve):
    boss = serve({Book: admin.ModelAdmin})
    assert "Valid ones: page, limit, only." in boss.failure("list_library_book", colour=1)
    assert "no search" in boss.failure("list_library_book", colour=1, search="a")
    count = Book.objects.count()
    assert f"{count} rows in all" in boss.failure("list_library_book", limit=1, page=count + 1)


@pytest.mark.parametrize("has_tools", [True, False])
def test_a_function_finds_by_name_the_rows_that_the_admin_shows(agent, has_tools):
    registry = Registry("functions")
    if has_tools:
        register_admin(site, models=[Book], registry=registry)

    @registry.tool
    def lend(book: Book) -> list[int]:
        return [book.pk]

    clerk, porter = (agent(name, registry=registry) for name in ("clerk", "porter"))
    assert clerk.value("lend", book="atlas") == {"result": [101]}
    assert "101 = Atlas" in clerk.failure("lend", book="Atl")
    for name in ("atlas", "Atl"):
        assert "Atlas" not in porter.failure("lend", book=name)
