"""Every kind of table that recording must cope with. conftest.py installs them for these tests."""

# ruff: noqa: DJ008

import uuid

import django
from django.contrib.contenttypes.fields import GenericForeignKey, GenericRelation
from django.contrib.contenttypes.models import ContentType
from django.db import models


class Base(models.Model):
    class Meta:
        abstract = True
        app_label = "changes"


class Label(Base):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    text = models.CharField(max_length=20)

    class Meta(Base.Meta):
        ordering = ["pk"]


class Shelf(Base):
    code = models.CharField(max_length=20, unique=True)
    name = models.CharField(max_length=40, default="")
    stock = models.IntegerField(db_default=3)
    doubled = models.GeneratedField(
        expression=models.F("stock") * 2, output_field=models.IntegerField(), db_persist=True
    )
    price = models.DecimalField(max_digits=7, decimal_places=2, null=True)
    extra = models.JSONField(null=True)
    checked_at = models.DateTimeField(null=True)
    labels = models.ManyToManyField(Label)

    def __str__(self):
        return self.name


class Fridge(Shelf):
    degrees = models.IntegerField(default=4)

    class Meta:
        app_label = "changes"


class Box(Base):
    shelf = models.ForeignKey(Shelf, models.CASCADE)
    spare = models.ForeignKey(Shelf, models.SET_NULL, null=True, related_name="+")
    note = models.TextField(default="")

    def __str__(self):
        return f"{self.note} on {Shelf.objects.get(pk=self.shelf_id)}"


class Slot(Base):
    pk = models.CompositePrimaryKey("aisle", "number")
    aisle = models.CharField(max_length=5)
    number = models.IntegerField()
    load = models.IntegerField(default=0)


class EncryptedText(models.TextField):
    pass


class Safe(Base):
    token = models.CharField(max_length=40, primary_key=True)
    password = models.CharField(max_length=40, default="")
    diary = EncryptedText(default="")
    photo = models.BinaryField(null=True)

    def __str__(self):
        return f"{self.token} {self.password}"


class Crate(Base):
    inside = models.ForeignKey(
        "self", models.DB_CASCADE if django.VERSION >= (6, 1) else models.CASCADE, null=True
    )


class Sticker(Base):
    content_type = models.ForeignKey(
        ContentType, models.DO_NOTHING, db_constraint=False, related_name="+"
    )
    object_id = models.CharField(max_length=20)
    target = GenericForeignKey()


class Van(Base):
    name = models.CharField(max_length=400)
    state = models.IntegerField(choices=[(1, "Parked"), (2, "Away")], default=1)
    left_at = models.DateTimeField(null=True)
    log = models.TextField(default="")
    stickers = GenericRelation(Sticker)
    crews = models.ManyToManyField("auth.Group", through="Shift", related_name="+")


class Shift(Base):
    van = models.ForeignKey(Van, models.CASCADE)
    crew = models.ForeignKey("auth.Group", models.DO_NOTHING, db_constraint=False, related_name="+")
    hours = models.IntegerField(default=8)


class Gauge(Base):
    reading = models.FloatField(null=True)
    total = models.BigIntegerField(null=True)
    interval = models.DurationField(null=True)
    day = models.DateField(null=True)
    hour = models.TimeField(null=True)
    dump = models.BinaryField(null=True)
    data = models.JSONField(null=True)
    text = models.TextField(default="")
    serial = models.UUIDField(null=True)
    pin = models.CharField(max_length=40, default="")
    safe = models.ForeignKey(Safe, models.CASCADE, null=True)
    safes = models.ManyToManyField(Safe, related_name="+")


class Receipt(Base):
    number = models.IntegerField(unique=True, null=True)
    scan = models.FileField(null=True)
    terms = models.JSONField(default=dict)
    made_at = models.DateTimeField(auto_now_add=True)
    saved_at = models.DateTimeField(auto_now=True)
    copies = models.ManyToManyField("self")


class Option(Base):
    key = models.CharField(max_length=40)
    value = models.TextField()

    def __str__(self):
        return f"{self.key} is {self.value}"


MODELS = [Label, Shelf, Fridge, Box, Slot, Safe, Crate, Sticker, Van, Shift, Gauge, Receipt, Option]
