"""Undo leaves every table as it was, or refuses and changes nothing."""

import io
from datetime import timedelta

import pytest
from django.contrib.auth.models import Group
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.models import JSONField, Value
from django.db.models.signals import post_delete, post_save

from mcp_tools.drf import register_model
from mcp_tools.models import Change, ToolCall, ToolSetting
from mcp_tools.signals import rows_restored
from mcp_tools.testing import MCPClient
from tests.changes.models import (
    Box,
    Crate,
    Fridge,
    Gauge,
    Label,
    Receipt,
    Safe,
    Shelf,
    Shift,
    Slot,
    Sticker,
    Van,
)
from tests.changes.test_exact import AWKWARD
from tests.changes.test_property import Writer, snapshot
from tests.site.desk.models import Member, Note
from tests.support.http import text_of

pytestmark = [pytest.mark.usefixtures("tables", "storage"), pytest.mark.django_db]


@pytest.fixture
def storage(settings):
    memory = {"BACKEND": "django.core.files.storage.InMemoryStorage"}
    settings.STORAGES = {**settings.STORAGES, "default": memory}


@pytest.fixture
def call(run):
    """Call a function as a tool, and give the call's id."""

    def call(function, **options):
        run(lambda: (function(), None)[1], **options)
        return ToolCall.objects.latest("pk").pk

    return call


@pytest.fixture
def undo(boss):
    """It gives why it was refused, or "" if it was not."""

    def undo(*ids):
        before = state()
        try:
            call_command("mcp", "undo", *ids, "--user", boss.email, stdout=io.StringIO())
        except CommandError as refusal:
            assert state() == before and "internal error" not in str(refusal)
            return str(refusal)
        connection.check_constraints()
        return ""

    return undo


def state():
    facts = snapshot()
    for field in (Gauge.safes, Receipt.copies):
        for _, *ends in field.through.objects.values_list():
            facts[field.field.name, *ends] = "linked"
    return facts


def latest():
    return ToolCall.objects.latest("pk").pk


class Mixer(Writer):
    """With generic relations, a through model, files, secrets and awkward values too."""

    def do_vans(self):
        van = Van.objects.create(name=f"Van {self.number()}")
        van.crews.add(Group.objects.first(), through_defaults={"hours": self.number()})
        for each in self.some(Van):
            each.stickers.create()
        Shift.objects.update(hours=self.number())

    def do_gauges(self):
        safe = Safe.objects.create(token=f"t{self.random.getrandbits(64)}", password="hunter22")
        Gauge.objects.create(safe=safe, **AWKWARD | {"text": "", "data": {"n": 10**30}}).safes.add(
            *self.some(Safe)
        )
        for gauge in self.some(Gauge, 1):
            gauge.interval, gauge.data = timedelta(self.number()), [0.1, {"b": 1, "a": None}]
            gauge.save()

    def do_receipts(self):
        Receipt.objects.create().copies.add(*self.some(Receipt))
        for receipt in self.some(Receipt, 2):
            receipt.scan.save("scan.txt", ContentFile(b"paid"))

    def do_delete_others(self):
        for row in self.some(self.random.choice([Van, Sticker, Safe, Gauge, Receipt]), 2):
            row.delete()


@pytest.mark.parametrize("seed", [1])
def test_undo_puts_every_table_back(call, undo, seed):
    Group.objects.create(name="crew")
    (mixer := Mixer(seed)).write(15)
    undone = 0
    for _ in range(3):
        before = state()
        calls = [call(lambda: mixer.write(5)) for _ in range(mixer.random.randint(1, 3))]
        after = state()
        for ids, expected in ((calls, before), (None, after)):  # And then undo the undoing.
            if "A secret was replaced" in (refusal := undo(*ids or [latest()])):
                break
            assert not refusal and state() == expected
            undone += before != after
    assert undone > 3


@pytest.mark.parametrize("seed", [1])
def test_undo_never_loses_a_later_edit(call, undo, seed):
    Group.objects.create(name="crew")
    (mixer := Mixer(seed)).write(15)
    was_refused = set()
    for _ in range(6):
        before = state()
        first = call(lambda: mixer.write(3))
        after = state()
        mixer.write(2)
        edited = state()
        refusal = undo(first)
        was_refused.add(bool(refusal))
        if not refusal:
            for fact in before | after | edited | (now := state()):
                source = before if after.get(fact) == edited.get(fact) else edited
                assert now.get(fact) == source.get(fact), fact
    assert was_refused == {True, False}


def test_a_later_edit_of_the_same_field_is_named(call, undo):
    shelf = Shelf.objects.create(code="a", name="Top", stock=1)
    first = call(lambda: Shelf.objects.update(stock=2))
    Shelf.objects.update(stock=7)
    assert f'Shelf {shelf.pk} "Top": It has been changed since. Stock was left as 2, and' in undo(
        first
    )
    Shelf.objects.update(stock=2, name="Upper")
    assert undo(first) == ""
    assert list(Shelf.objects.values_list("stock", "doubled", "name")) == [(1, 2, "Upper")]


@pytest.mark.parametrize(
    ("make", "depend", "named"),
    [
        (
            lambda: Shelf.objects.create(),
            lambda row: Box.objects.create(shelf=row),
            "gained boxs that depend",
        ),
        (
            lambda: Shelf.objects.create(),
            lambda row: row.labels.create(),
            "Its labels have changed",
        ),
        (
            lambda: Shelf.objects.create(),
            lambda row: Fridge(shelf_ptr=row).save_base(raw=True),
            "fridges",
        ),
        (
            lambda: Van.objects.create(),
            lambda row: row.stickers.create(),
            "gained stickers that depend",
        ),
        (
            lambda: Crate.objects.create(),
            lambda row: Crate.objects.create(inside=row),
            "gained crates that depend",
        ),
    ],
)
def test_a_new_row_that_has_gained_dependants_stays(call, undo, make, depend, named):
    made = []
    first = call(lambda: made.append(make()))
    depend(made[0])
    assert named in undo(first)


def test_what_a_deleted_row_needs_must_still_be_there(call, undo):
    shelf, label = Shelf.objects.create(code="a"), Label.objects.create()
    shelf.labels.add(label)
    first = call(lambda: Shelf.objects.all().delete())
    taker = Shelf.objects.create(code="a")
    assert "Another row has its former code." in undo(first)
    taker.delete(), label.delete()
    assert "The label that it refers to is gone." in undo(first)
    Shelf.objects.create(pk=shelf.pk, code="b")
    assert "Another row has its key." in undo(first)


def test_a_file_must_still_be_there(call, undo):
    (receipt := Receipt()).scan.save("old.txt", ContentFile(b"old"))
    first = call(lambda: Receipt.objects.update(scan=""))
    default_storage.delete(receipt.scan.name)
    assert "The file of its scan is gone." in undo(first)


def test_unique_values_are_given_up_before_they_are_taken(call, undo):
    rows = [Receipt.objects.create(number=number) for number in range(4)]
    before = state()

    def renumber(*pairs):
        for row, number in pairs:
            Receipt.objects.filter(pk=rows[row].pk).update(number=number)

    shift = call(
        lambda: (renumber((1, 9), (3, 4), (2, 3), (1, 2), (0, 1)), Receipt.objects.create(number=0))
    )
    assert undo(shift) == "" and state() == before
    swap = call(lambda: renumber((0, 9), (1, 0), (0, 1)))
    assert undo(swap) == "" and state() == before


def test_rows_whose_unique_values_cannot_be_null_swap_back(call, undo):
    shelves = [Shelf.objects.create(code=code) for code in "abc"]
    before = state()

    def rotate():
        for row, code in [(0, "spare"), (1, "a"), (2, "b"), (0, "c")]:
            Shelf.objects.filter(pk=shelves[row].pk).update(code=code)

    assert undo(call(rotate)) == "" and state() == before


def test_a_swap_of_numbers_that_cannot_be_null_is_undone(call, undo, monkeypatch):
    monkeypatch.setattr(Receipt._meta.get_field("number"), "null", False)
    one, other = (Receipt.objects.filter(pk=Receipt.objects.create(number=n).pk) for n in (1, 2))
    before = state()
    swap = call(lambda: (one.update(number=3), other.update(number=1), one.update(number=2)))
    assert undo(swap) == "" and state() == before


@pytest.mark.parametrize("write", ["delete", *range(3)])
def test_each_kind_of_null_comes_back_as_itself(call, undo, write):
    values = [None, Value(None, JSONField()), "(JSON null)"]
    keys = [Gauge.objects.create(data=each).pk for each in values]
    every = Gauge.objects.order_by("pk")
    assert (
        undo(call(every.delete if write == "delete" else lambda: every.update(data=values[write])))
        == ""
    )
    assert list(every.values_list("data", flat=True)) == [None, None, "(JSON null)"]
    assert list(every.filter(data__isnull=True).values_list("pk", flat=True)) == keys[:1]


def test_the_time_of_a_later_save_stays_and_json_null_comes_back(call, undo):
    receipt = Receipt.objects.create(terms=Value(None, JSONField()))
    receipt.terms = {"days": 30}
    first = call(receipt.save)
    receipt.number = 5
    receipt.save()
    assert undo(first) == ""
    assert list(Receipt.objects.values_list("terms", "saved_at")) == [(None, receipt.saved_at)]


@pytest.mark.parametrize(
    "replace",
    [
        lambda: Safe.objects.update(password="newer-secret"),
        lambda: Safe.objects.update(password=""),
        lambda: (Safe.objects.all().delete(), Safe.objects.create(token="newer-secret")),
        lambda: Gauge.objects.update(data={"api_key": "newer-secret"}),
    ],
)
def test_no_secret_that_was_replaced_comes_back(call, undo, replace):
    Safe.objects.create(token="older-token", password="older-secret")
    Gauge.objects.create(data={"api_key": "older-api-key"})
    refusal = undo(call(replace))
    assert "A secret was replaced" in refusal and "older-" not in refusal


def test_a_record_that_is_not_whole_says_why(call, undo, settings):
    def raw():
        with connection.cursor() as cursor:
            cursor.execute("UPDATE changes_shelf SET stock = 0")

    Shelf.objects.create(code="a", extra={"a": 1})
    assert "incomplete. Not listed: 1 row (changes.Shelf)." in undo(call(raw))
    sealed = call(lambda: Shelf.objects.update(extra={"a": 2}))
    settings.SECRET_KEY = "another" * 10
    assert "sealed under a SECRET_KEY" in undo(sealed)
    Change.objects.update(is_exact=False, sealed="")
    assert "from before the upgrade" in undo(sealed)
    assert "no call with the id 987654" in undo("987654")
    assert "changed nothing" in undo(call(lambda: None))


def test_a_deletion_that_reached_an_excluded_model_is_refused(call, undo, configure):
    configure(CHANGES_EXCLUDE=["changes.Box"])
    Box.objects.create(shelf=Shelf.objects.create())
    assert "boxs that went with it were not" in undo(call(lambda: Shelf.objects.all().delete()))


def test_a_key_with_a_comma_is_not_guessed(call, undo):
    Slot.objects.create(aisle="a,1", number=2)
    assert "key cannot be read" in undo(call(lambda: Slot.objects.update(load=1)))


def test_a_call_is_undone_once_until_that_is_undone(call, undo):
    Shelf.objects.create(stock=1)
    first = call(lambda: Shelf.objects.update(stock=2))
    assert undo(first) == ""
    undoing = latest()
    Shelf.objects.update(stock=2)
    assert "has been undone already" in undo(first)
    Shelf.objects.update(stock=1)
    second = call(lambda: Shelf.objects.update(stock=3))
    assert undo(first, undoing, second) == "" and Shelf.objects.get().stock == 1
    assert undo(latest()) == "" and Shelf.objects.get().stock == 3


def test_no_receiver_acts_twice(call, undo, django_capture_on_commit_callbacks):
    heard = []

    def hear(sender, signal, **details):
        if sender in (Shelf, Label):
            heard.append((signal, sender, details.get("keys")))

    shelf = Shelf.objects.create()
    first = call(lambda: (Shelf.objects.all().delete(), Label.objects.create()))
    label = Label.objects.get()
    for signal in (post_save, post_delete, rows_restored):
        signal.connect(hear)
    with django_capture_on_commit_callbacks(execute=True):
        assert undo(first) == ""
    assert {(signal, sender, *keys) for signal, sender, keys in heard} == {
        (rows_restored, Shelf, shelf.pk),
        (rows_restored, Label, label.pk),
    }


def test_a_user_of_model_tools_undoes_under_the_models_permissions(registry):
    register_model(Note, ["text"], actions=["create", "partial_update"], registry=registry)
    ToolSetting.objects.create(registry=registry.key, name="undo_call", enabled=True)
    user = Member.objects.make("writer", "undo_call", "add_note", "change_note")
    (mcp := MCPClient(user, registry=registry)).call_tool("create_note", text="first")
    assert "You may not delete it" in text_of(mcp.call_tool("undo_call", id=latest()))
    mcp.call_tool("partial_update_note", id=Note.objects.get().pk, text="second")
    assert "Updated 1 note" in text_of(mcp.call_tool("undo_call", id=latest()))
    assert Note.objects.get().text == "first"


def test_expect_tells_true_from_one_anywhere_in_json(registry, boss):
    register_model(Gauge, ["data"], actions=["partial_update"], registry=registry)
    mcp, row = MCPClient(boss, registry=registry), Gauge.objects.create(data={"a": [1]})
    for seen, is_refused in ((True, True), (1.0, False)):
        result = mcp.call_tool("partial_update_gauge", id=row.pk, expect={"data": {"a": [seen]}})
        assert result.is_error == is_refused
