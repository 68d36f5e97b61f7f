import base64
import datetime
from decimal import Decimal

import pytest
from django.contrib.admin.models import LogEntry
from django.core.files.base import ContentFile
from django.db.models.signals import pre_save

from mcp_tools import Registry
from mcp_tools.modeladmin import register_admin
from mcp_tools.schemas import choices
from tests.modeladmin.conftest import MOMENT
from tests.modeladmin.library.admin import site
from tests.modeladmin.library.models import Author, Book, Copy, Shelf

EPIC = {"name": "An Epic", "author": 101}


def test_the_schema_has_labels_help_choices_and_limits(boss):
    fields = boss.tools()["add_library_book"].input_schema["properties"]
    assert fields["name"]["maxLength"] == 40
    assert fields["stars"] == {"type": ["integer", "null"], "minimum": 0, "maximum": 5}
    assert fields["state"]["enum"] == ["in", "out"]
    assert "in = On the shelf" in fields["state"]["description"]
    assert fields["price"]["description"].startswith("In euros.")
    assert fields["shelves"]["description"].startswith("The whole list")
    assert fields["copies"]["items"]["properties"].keys() == {"name", "is_worn", "seen_at"}
    assert boss.tools()["add_library_shelf"].input_schema["required"] == ["name", "code"]


def test_an_add_takes_every_kind_of_value_and_initials_for_the_rest(boss):
    added = boss.value(
        "add_library_book",
        **EPIC,
        shelves=["Attic", "b"],
        bought_at="2026-07-01T09:30:00.000123Z",
        loan_period="P14DT1H",
        details={"tags": ["é", None], "n": 1.5},
        cover={"name": 'é "1".txt', "content": base64.b64encode(b"\0\r\n--").decode()},
        copies=[{"name": "One", "seen_at": "10:00:01.5"}],
    )
    book = Book.objects.get(pk=added["id"])
    assert (book.slug, book.is_new, book.price, book.state) == ("an-epic", True, 5, "in")
    assert book.bought_at == MOMENT.replace(microsecond=123)
    assert book.loan_period == datetime.timedelta(days=14, hours=1)
    assert (book.details, book.cover.read()) == ({"tags": ["é", None], "n": 1.5}, b"\0\r\n--")
    assert added["shelves"] == [{"id": "a/1_ ?", "name": "Attic"}, {"id": "b", "name": "Barn"}]
    assert added["bought_at"] == "2026-07-01T10:30:00.000123+01:00"
    assert added["cover"]["name"].startswith("é_1") and added["edited_by"] == "boss"
    assert added["copies"][0]["seen_at"] == "10:00:01.500000"


@pytest.mark.parametrize("username", ["boss", "greta"])
def test_a_change_keeps_exactly_what_it_leaves_out(agent, username):
    book = Book.objects.get(pk=104)
    book.bought_at = book.listed_at = MOMENT.replace(microsecond=123456)
    book.notes, book.details, book.pin, book.is_signed = " a\r\nb\n", {}, "1234", False
    book.price, book.is_new, book.cover = Decimal("1234.50"), True, ContentFile(b"x", "x.txt")
    book.save()
    book.shelves.set(["b"])
    Copy.objects.filter(pk=104).update(seen_at=datetime.time(1, 2, 3, 4), is_worn=True)
    before = Book.objects.values().get(pk=104), Copy.objects.values().get(pk=104)
    rows = {"copies": [{"id": 104, "name": "Erste"}]} if username == "boss" else {}
    agent(username).value("change_library_book", id=104, stars=3, **rows)
    assert Book.objects.values().get(pk=104) == before[0] | {"stars": 3, "edited_by": username}
    assert (Copy.objects.values().get(pk=104), book.shelves.count()) == (before[1], 1)
    assert "Bought" not in LogEntry.objects.get().change_message


def test_a_sites_own_receiver_sees_the_value_that_is_kept(boss):
    def note(instance, **kwargs):  # As django-auditlog does, to compare it with the stored row.
        seen.append(instance.notes)

    seen = []
    Book.objects.filter(pk=104).update(notes=" padded ")
    pre_save.connect(note, Book)
    try:
        boss.value("change_library_book", id=104, stars=3)
    finally:
        pre_save.disconnect(note, Book)
    assert seen == [" padded "]


def test_a_changed_inline_row_keeps_its_other_fields(boss):
    Copy.objects.filter(pk=101).update(seen_at=datetime.time(1, 2, 3, 4))
    (row,) = boss.value("change_library_book", id=101, copies=[{"id": 101, "name": "X"}])["copies"]
    assert row == {"id": 101, "name": "X", "is_worn": True, "seen_at": "01:02:03.000004"}


def test_numbers_and_times_are_read_in_the_users_own_locale(agent, settings):
    settings.USE_THOUSAND_SEPARATOR = True
    changed = agent("greta").value(
        "change_library_book", id=104, price=1234.5, bought_at="2026-07-01T11:30"
    )
    assert Book.objects.values_list("price", "bought_at").get(pk=104) == (Decimal("1234.5"), MOMENT)
    assert changed["bought_at"] == "2026-07-01T11:30:00+02:00"


def test_values_can_be_emptied(boss):
    book = Book.objects.get(pk=101)
    book.cover, book.contact, book.stars = ContentFile(b"x", "x.txt"), "a@example.com", 2
    book.save()
    book.shelves.set(["b"])
    emptied = {"cover": None, "contact": "", "stars": None, "shelves": [], "is_new": False}
    assert emptied.items() <= boss.value("change_library_book", id=101, **emptied).items()


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"branch": "south"}, "branch: This field is read-only"),
        ({"colour": "red"}, "'colour': Unknown argument"),
        ({"stars": 6}, "stars: Ensure this value is less than or equal to 5."),
        ({"stars": 1.5}, "stars: Input should be a valid integer"),
        ({"price": "1,5"}, "price: Input should be a number"),
        ({"is_new": "maybe"}, "is_new: Input should be true or false."),
        ({"name": ["a"]}, "name: Input should be a single value"),
        ({"name": ""}, "name: This field is required."),
        ({"state": "lost"}, "Choose from: in = On the shelf; out = Out."),
        ({"state": "out"}, "A new book cannot be out."),
        ({"bought_at": "soon"}, "bought_at: Use YYYY-MM-DD"),
        ({"cover": "x.txt"}, "cover: A file is an object"),
        ({"copies": [{"name": "a"}, {"name": "b" * 41}]}, "copies.1.name: Ensure this value"),
        ({"copies": [{"id": 104, "name": "Mine"}]}, "copies.0.id: There is no such row"),
        ({"copies": [{"id": 101}, {"id": 101}]}, "copies.1.id: An earlier row"),
        ({"copies": [{"book": 102}]}, "Unknown argument"),
        ({"copies": [{"is_worn": False}]}, "skips a new row"),
        ({"copies": [{"name": name} for name in "abc"]}, "At most 3 rows"),
    ],
)
def test_an_argument_is_applied_or_refused(clerk, arguments, problem):
    def state():
        return [list(model.objects.order_by("pk").values()) for model in (Book, Copy)]

    before = state()
    assert problem in clerk.failure("change_library_book", id=101, **arguments)
    assert state() == before
    assert not LogEntry.objects.exists()


def test_a_relation_is_found_by_name_among_the_forms_choices(agent):
    porter = agent("porter")
    Author.objects.get(pk=101).save()  # PostgreSQL now has it last.
    refusal = porter.failure("add_library_book", name="Epic", author="ann")
    assert "101 = Ann Lee; 102 = Ann Roe" in refusal
    assert "Old Tom" not in porter.failure("add_library_book", name="Epic", author="tom")
    added = porter.value("add_library_book", name="Epic", author="Ann Roe")
    assert added == {"id": Book.objects.get(name="Epic", author=102).pk}  # All that he may see.


def test_a_name_that_two_rows_have_is_not_guessed(boss):
    Author.objects.filter(pk=102).update(name="Ann Lee")
    assert "102 = Ann Lee" in boss.failure("change_library_book", id=101, author="Ann Lee")


def test_a_name_is_found_in_a_table_too_large_to_read(boss, monkeypatch):
    monkeypatch.setattr(choices, "MAX_READ", 1)
    assert boss.value("change_library_book", id=101, author="Ann Roe")["author"]["id"] == 102


def test_a_raw_id_field_names_only_what_the_other_admin_lists(clerk):
    assert clerk.value("add_library_loan", name="L", book="Atlas", clerk=102)["book"]["id"] == 101
    assert "104" not in clerk.failure("add_library_loan", name="L", book="Diary", clerk=102)


def test_nobody_is_asked_to_confirm_what_the_form_refuses(agent):
    registry = Registry("careful")
    register_admin(site, writes=True, options={"change_*": {"confirm": True}}, registry=registry)
    boss = agent("boss", registry=registry, answers=[True])
    assert "cannot be out" in boss.failure("change_library_book", id=101, state="out")
    assert not boss.questions
    assert boss.value("change_library_book", id=101, stars=1)["stars"] == 1 and boss.questions


def test_a_new_primary_key_is_refused_as_it_would_make_a_copy(boss):
    assert "code: The admin would save a copy" in boss.failure(
        "change_library_shelf", id="b", code="c"
    )
    assert not Shelf.objects.filter(code="c").exists()
    assert boss.value("change_library_shelf", id="b", code="b", name="Byre")["name"] == "Byre"


def test_a_time_in_the_repeated_hour_is_refused_and_not_moved(boss):
    moment = datetime.datetime(2026, 10, 25, 0, 30, tzinfo=datetime.UTC)
    Book.objects.update(bought_at=moment)
    assert "when the clocks change" in boss.failure("change_library_book", id=101, stars=1)


def test_text_is_an_id_or_a_name_and_never_a_guess(boss):
    def change(author):
        return boss.value("change_library_book", id=101, author=author)["author"]["id"]

    Author.objects.filter(pk=102).update(name="2026")
    assert [change(each) for each in ("2026", "101", {"id": 102, "name": "2026"})] == [
        102,
        101,
        102,
    ]
    edited = {"id": 102, "name": "Ann Lee"}
    assert "is not named" in boss.failure("change_library_book", id=101, author=edited)
    Author.objects.filter(pk=102).update(name="101")
    assert "the name of another" in boss.failure("change_library_book", id=101, author="101")
    assert (change(101), change({"name": "101"})) == (101, 102)
