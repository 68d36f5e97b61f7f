"""For random mixes of writes, what is recorded is the difference between the tables."""

import json
import random
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from django.db import IntegrityError, connection, transaction
from django.db.models import Count, F, Value
from django.db.models.functions import Concat

from mcp_tools import ToolError
from tests.changes.models import MODELS, Box, Crate, Fridge, Label, Shelf, Slot

pytestmark = [pytest.mark.usefixtures("tables"), pytest.mark.django_db(transaction=True)]


class Undo(Exception):
    pass


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def write(self, count):
        steps = [name for name in dir(self) if name.startswith("do_")]
        for name in self.random.choices(steps, k=count):
            getattr(self, name)()

    def number(self):
        return self.random.randrange(6)

    def some(self, model, most=3):
        rows = list(model.objects.order_by("pk"))
        return self.random.sample(rows, min(len(rows), self.random.randint(1, most)))

    def shelf(self, model=Shelf, codes=10**9):
        return model(
            code=f"c{self.random.randrange(codes)}",
            name=self.random.choice(["", "Café", "100% WHERE 'x' \"y\" %s"]),
            price=self.random.choice([None, Decimal("1.50"), Decimal("20.00")]),
            extra=self.random.choice([None, {"a": [1, None]}, {"a": [True, None]}, "text"]),
            checked_at=datetime(2020, 1, 1 + self.number(), tzinfo=UTC),
        )

    def do_create(self):
        self.shelf(self.random.choice([Shelf, Fridge])).save()

    def do_create_crates(self):
        for crate in [None, *self.some(Crate)]:
            Crate.objects.create(inside=crate)

    def do_create_boxes(self):
        for shelf in self.some(Shelf):
            Box.objects.create(shelf=shelf, spare=self.some(Shelf)[0], note=str(self.number()))

    def do_create_a_duplicate(self):
        with suppress(IntegrityError), transaction.atomic():
            self.shelf(codes=4).save()

    def do_bulk_create(self):
        Shelf.objects.bulk_create([self.shelf() for _ in range(3)], batch_size=2)
        keys = [uuid.UUID(int=self.random.getrandbits(128), version=4) for _ in range(2)]
        Label.objects.bulk_create(Label(key, "new") for key in keys)

    def do_ignore_conflicts(self):
        Shelf.objects.bulk_create([self.shelf(codes=8) for _ in range(3)], ignore_conflicts=True)
        slots = [Slot(aisle="a", number=self.number()) for _ in range(2)]
        Slot.objects.bulk_create(slots, ignore_conflicts=True)

    def do_upsert(self):
        shelves = {each.code: each for each in (self.shelf(codes=8) for _ in range(3))}
        has_target = connection.features.supports_update_conflicts_with_target
        Shelf.objects.bulk_create(
            shelves.values(),
            update_conflicts=True,
            update_fields=["name", "extra"],
            unique_fields=["code"] if has_target else None,
        )

    def do_save(self):
        for shelf in self.some(self.random.choice([Shelf, Fridge])):
            shelf.stock, shelf.degrees, shelf.extra = (
                self.number(),
                self.number(),
                self.shelf().extra,
            )
            shelf.save(update_fields=self.random.choice([None, ["stock"]]))
        Slot(aisle="b", number=self.number(), load=self.number()).save()

    def do_update(self):
        Shelf.objects.filter(stock__lt=self.number()).update(stock=F("stock") + 1)
        Slot.objects.update(load=self.number())

    def do_update_one(self):
        for shelf in self.some(Shelf):
            one = Shelf.objects.filter(code=shelf.code, stock__lt=F("doubled") % 7 + self.number())
            one.update(stock=F("stock") % 4 + 1, name=Concat(Value("%s"), "code"))

    def do_update_through_a_join(self):
        boxes = Box.objects.filter(shelf__stock__gt=self.number())
        boxes.order_by("note").update(note=Concat("note", Value(" WHERE %")))
        Fridge.objects.filter(degrees__gt=self.number()).update(degrees=self.number(), name="Cold")

    def do_bulk_update(self):
        shelves = self.some(Shelf)
        for shelf in shelves:
            shelf.price = self.shelf().price
        Shelf.objects.bulk_update(shelves, ["price"])

    def do_delete(self):
        for row in self.some(self.random.choice([Shelf, Fridge, Label, Slot, Crate]), 1):
            row.delete()

    def do_delete_through_a_join(self):
        Box.objects.filter(shelf__stock=self.number()).delete()
        Shelf.objects.alias(boxes=Count("box")).filter(boxes__gt=2).delete()

    def do_link(self):
        for shelf in self.some(Shelf):
            labels = self.some(Label)
            self.random.choice([shelf.labels.add, shelf.labels.remove])(*labels)

    def do_link_anew(self):
        for label in self.some(Label, 1):
            label.shelf_set.set(self.some(Shelf), clear=self.number() < 3)

    def do_block(self):
        with suppress(Undo), transaction.atomic():
            self.write(3)
            if self.number() < 3:
                raise Undo

    def do_savepoint(self):
        with transaction.atomic():
            savepoint = transaction.savepoint_create() if HAS_CREATE else transaction.savepoint()
            self.write(2)
            undo = self.number() < 3
            (transaction.savepoint_rollback if undo else transaction.savepoint_commit)(savepoint)


HAS_CREATE = hasattr(transaction, "savepoint_create")  # Django 6.1's name for it.


def text(value):
    """As JSON, in which true is not 1."""
    return json.dumps(value, default=str)


def snapshot():
    """Each value and link, by object and field. A fridge's shelf is the same object."""
    facts = {}
    for model in MODELS:
        for row in model.objects.all():
            pk = ",".join(map(str, row.pk)) if model is Slot else str(row.pk)
            for field in model._meta.local_concrete_fields:
                facts[family(model._meta.label), pk, field.name] = text(getattr(row, field.attname))
    for shelf, label in Shelf.labels.through.objects.values_list("shelf", "label"):
        facts["changes.Shelf", str(shelf), f"labels {label}"] = "linked"
    return facts


def family(label):
    return label.replace("Fridge", "Shelf")


def recorded(changes):
    found = {}
    for row in changes["rows"]:
        owner = family(row["model"]), row["pk"]
        for field in row["fields"]:
            for label in field.get("added", ()):
                found[*owner, f"labels {label}"] = (None, "linked")
            for label in field.get("removed", ()):
                found[*owner, f"labels {label}"] = ("linked", None)
            if "added" not in field:
                sides = (text(field[side]) if side in field else None for side in ("old", "new"))
                found[*owner, field["name"]] = tuple(sides)
        sides = {side for field in row["fields"] for side in field}
        assert {"created": "old", "deleted": "new"}.get(row["action"]) not in sides
    return found


@pytest.mark.parametrize("seed", range(3))
def test_recorded_changes_are_the_difference_between_the_tables(run, seed):
    writer, differences = Writer(seed), 0
    writer.write(15)

    def succeed() -> None:
        writer.write(8)

    def fail() -> None:
        writer.write(8)
        raise ToolError("No.")

    for atomic, tool in [(True, succeed), (False, succeed), (False, fail), (True, fail)] * 3:
        before = snapshot()
        changes = run(tool, atomic=atomic, fails=tool is fail)
        after = snapshot()
        pairs = {key: (before.get(key), after.get(key)) for key in before | after}
        assert recorded(changes) == {key: pair for key, pair in pairs.items() if len({*pair}) > 1}
        assert changes["complete"]
        differences += len(changes["rows"])
    assert differences > 50
