"""The app is installed, and has tables, only while this folder's tests run."""

import secrets
import uuid

from django.contrib.auth.models import AbstractUser
from django.contrib.contenttypes.fields import GenericForeignKey
from django.contrib.contenttypes.models import ContentType
from django.core.validators import MaxValueValidator
from django.db import models
from django.utils import timezone
from treebeard.mp_tree import MP_Node

from mcp_tools.models import AccessToken


class Named(models.Model):
    name = models.CharField(max_length=40)

    class Meta:
        abstract = True
        app_label = "library"

    def __str__(self):
        return self.name


class Author(Named):
    is_retired = models.BooleanField(default=False)


class Shelf(Named):
    code = models.CharField(primary_key=True, max_length=20)
    keeper = models.CharField(max_length=40, blank=True)


class Book(Named):
    slug = models.SlugField()
    branch = models.CharField(max_length=10, default="north")
    author = models.ForeignKey(Author, models.PROTECT, limit_choices_to={"is_retired": False})
    shelves = models.ManyToManyField(Shelf, blank=True)
    state = models.CharField(
        max_length=5, choices=[("in", "On the shelf"), ("out", "Out")], default="in"
    )
    is_new = models.BooleanField(default=True)
    is_signed = models.BooleanField(null=True, blank=True)
    price = models.DecimalField(
        max_digits=8, decimal_places=2, default=5, help_text="In <b>euros</b>."
    )
    stars = models.PositiveSmallIntegerField(
        null=True, blank=True, validators=[MaxValueValidator(5)]
    )
    bought_at = models.DateTimeField(null=True, blank=True)
    listed_at = models.DateTimeField(default=timezone.now)
    loan_period = models.DurationField(null=True, blank=True)
    notes = models.TextField(blank=True)
    contact = models.EmailField(blank=True)
    details = models.JSONField(null=True, blank=True)
    cover = models.FileField(blank=True)
    pin = models.CharField(max_length=8, blank=True)
    edited_by = models.CharField(max_length=20, blank=True, editable=False)


class NewBook(Book):
    class Meta:
        app_label = "library"
        proxy = True


class Map(Book):
    scale = models.IntegerField(default=1)

    class Meta:
        app_label = "library"


class Copy(Named):
    book = models.ForeignKey(Book, models.CASCADE, related_name="copies")
    is_worn = models.BooleanField(default=False)
    seen_at = models.TimeField(null=True, blank=True)


class Remark(Named):
    content_type = models.ForeignKey(ContentType, models.CASCADE)
    object_id = models.CharField(max_length=40)
    subject = GenericForeignKey()


class Terminal(Named):
    author = models.ForeignKey(Author, models.CASCADE)
    api_key = models.CharField(max_length=40)
    options = models.JSONField(default=dict, blank=True)


class Topic(Named, MP_Node):
    class Meta:
        app_label = "library"


class Patron(AbstractUser):
    groups = models.ManyToManyField("auth.Group", blank=True, related_name="+")
    user_permissions = models.ManyToManyField("auth.Permission", blank=True, related_name="+")

    class Meta:
        app_label = "library"


class Loan(Named):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    book = models.ForeignKey(Book, models.PROTECT)
    clerk = models.ForeignKey(Patron, models.CASCADE)


class Key(models.Model):
    key = models.CharField(primary_key=True, max_length=64, default=secrets.token_hex)
    user = models.OneToOneField(Patron, models.CASCADE, related_name="auth_token")

    class Meta:
        app_label = "library"

    def __str__(self):
        return self.key


class Pass(AccessToken):
    class Meta:
        app_label = "library"
        proxy = True
