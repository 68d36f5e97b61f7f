"""A registered model keeps its own rules. These models borrow the table of tickets."""

from contextvars import ContextVar
from functools import partial

import pytest
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.db import models

from mcp_tools import ToolError
from mcp_tools.drf import register_model
from tests.drf.test_viewsets import listed, value
from tests.site.desk.models import Member, Project, Ticket
from tests.support.http import text_of

WRITES = ["create", "partial_update"]
FILE = {"name": "a.txt", "content": "YQ=="}

team = ContextVar("team")


class Strict(Ticket):
    class Meta:
        app_label, proxy = "borrowed", True

    def clean(self):
        self.title = self.title.capitalize()
        if self.closed and self.priority == 2:
            raise ValidationError({"closed": f"{self.owner.email} cannot close an urgent one."})


class ForTeam(models.Manager):
    def get_queryset(self):
        return super().get_queryset().filter(team=team.get())


class Scoped(models.Model):
    team = models.CharField(max_length=20)
    title = models.CharField(max_length=60)
    page = models.IntegerField(db_column="priority")
    due = models.DateField(null=True)
    project = models.ForeignKey("self", models.DO_NOTHING, null=True, limit_choices_to={"page": 1})

    objects = ForTeam()

    class Meta:
        app_label, db_table, managed = "borrowed", "desk_ticket", False
        constraints = [
            models.UniqueConstraint(fields=["title"], condition=~models.Q(title=""), name="once")
        ]

    def __str__(self):
        return self.title


@pytest.fixture
def register(registry, mcp, boss, monkeypatch):
    # Django does not validate a constraint that is declared on a proxy.
    rule = ~models.Q(title="Never", team="red")
    sane = models.CheckConstraint(condition=rule, name="sane", violation_error_message="Not that.")
    monkeypatch.setattr(Ticket._meta, "constraints", [sane])
    mcp.user = boss
    return lambda *args, **options: register_model(
        *args, **{"basename": "it", "registry": registry, **options}
    )


def owned(ctx):
    return {"owner": ctx.user, "team": "red"}


def test_clean_and_constraints_see_the_whole_row(register, mcp):
    register(Strict, ["title", "priority", "closed", "tags"], actions=WRITES, defaults=owned)
    refusal = "closed: boss@example.com cannot close an urgent one."
    assert text_of(mcp.call_tool("create_it", title="a", priority=2, closed=True)) == refusal
    assert text_of(mcp.call_tool("create_it", title="never")) == "Not that."
    row = value(mcp.call_tool("create_it", title="leak", priority=2, tags=[]))
    assert text_of(mcp.call_tool("partial_update_it", id=row["id"], closed=True)) == refusal
    assert list(Ticket.objects.values_list("title", "closed")) == [("Leak", False)]
    assert value(mcp.call_tool("partial_update_it", id=row["id"], title="door"))["title"] == "Door"


def test_a_refused_write_leaves_no_upload(register, mcp, settings, tmp_path):
    files = {"BACKEND": "django.core.files.storage.FileSystemStorage"}
    settings.MEDIA_ROOT, settings.STORAGES = tmp_path, {**settings.STORAGES, "default": files}
    fields, rows = (
        ["title", "closed", "attachment"],
        lambda ctx: Ticket.objects.filter(closed=False),
    )
    register(Strict, fields, actions=WRITES, defaults=owned, queryset=rows)
    register(Ticket, fields, actions=WRITES, defaults=lambda ctx: {}, basename="ownerless")
    assert "Not that" in text_of(mcp.call_tool("create_it", title="never", attachment=FILE))
    assert "reach" in text_of(mcp.call_tool("create_it", title="a", closed=True, attachment=FILE))
    assert "clash" in text_of(mcp.call_tool("create_ownerless", title="a", attachment=FILE))
    assert list(tmp_path.iterdir()) == []
    row = value(mcp.call_tool("create_it", title="a", attachment=FILE))
    result = mcp.call_tool("partial_update_it", id=row["id"], closed=True, attachment=FILE)
    assert "reach" in text_of(result)
    assert [file.name for file in tmp_path.iterdir()] == ["a.txt"]
    assert Ticket.objects.get().attachment.name == "a.txt"


def second_thoughts(call_next):
    def middleware(call):
        result = call_next(call)
        if call.arguments["title"] == "no":
            raise ToolError("On second thoughts, no.")
        return result

    return middleware


def test_a_later_rollback_leaves_no_upload(register, mcp, settings, configure, tmp_path):
    files = {
        "BACKEND": "django.core.files.storage.FileSystemStorage",
        "OPTIONS": {"allow_overwrite": True},
    }
    settings.MEDIA_ROOT, settings.STORAGES = tmp_path, {**settings.STORAGES, "default": files}
    configure(CALL_MIDDLEWARE=[f"{__name__}.second_thoughts"])
    register(Ticket, ["title", "attachment"], actions=WRITES, defaults=owned)
    assert "second thoughts" in text_of(mcp.call_tool("create_it", title="no", attachment=FILE))
    assert list(tmp_path.iterdir()) == []
    value(mcp.call_tool("create_it", title="yes", attachment=FILE))
    assert mcp.call_tool("create_it", title="no", attachment=FILE).is_error
    assert [file.name for file in tmp_path.iterdir()] == ["a.txt"]  # The other row still has it.


def test_a_manager_needs_its_scope_only_for_a_call(register, mcp, boss, clerk):
    register(Scoped, ["title", "page", "project"], actions=["list", "partial_update"])
    assert listed(mcp).keys() == {"list_it", "partial_update_it"}
    red, _ = (Ticket.objects.create(owner=boss, team=name, title=name) for name in ("red", "blue"))
    token = team.set("red")
    try:
        assert value(mcp.call_tool("partial_update_it", id=red.pk, title="new"))["title"] == "new"
        assert [row["title"] for row in value(mcp.call_tool("list_it"))["results"]] == ["new"]
    finally:
        team.reset(token)
    mcp.user = clerk
    assert listed(mcp) == {}


def test_ranges_and_a_field_called_page(register, mcp, boss, request):
    request.addfinalizer(partial(team.reset, team.set("")))
    register(Scoped, ["title", "page", "due"], filter_fields=["page"], page_size=2)
    for number, title in enumerate("abc", 1):
        Ticket.objects.create(owner=boss, title=title, priority=number, due=f"2026-03-0{number}")

    def titles(**arguments):
        return "".join(
            row["title"] for row in value(mcp.call_tool("list_it", arguments))["results"]
        )

    assert (titles(page=2), titles(page__exact=2)) == ("c", "b")
    assert (titles(page__gte=2), titles(due__gte="2026-03-02", due__lte="2026-03-02")) == (
        "bc",
        "b",
    )
    assert text_of(mcp.call_tool("list_it", due__lte="soon")).startswith("due__lte: Date has wrong")


def test_a_read_only_field_is_shown_and_never_taken(register, mcp, boss):
    fixed = ["closed", "project"]
    register(Ticket, ["title", *fixed], actions=WRITES, defaults=owned, read_only_fields=fixed)
    assert value(mcp.call_tool("create_it", title="a"))["closed"] is False
    for arguments in ({"closed": True}, {"project": Project.objects.create().pk}):
        result = mcp.call_tool("partial_update_it", id=Ticket.objects.get().pk, **arguments)
        assert "'closed': Unknown" in text_of(result) or "It is read-only" in text_of(result)


@pytest.mark.parametrize(
    "options, fix",
    [
        ({"read_only_fields": ["team"]}, "'team' must be one of the listed"),
        ({"range_fields": ["team"]}, "'team' must be one of the listed"),
        ({"read_only_fields": ["email"], "actions": ["create"]}, "a new row needs 'email'"),
    ],
)
def test_mistakes_fail_at_start_up(register, options, fix):
    with pytest.raises(ImproperlyConfigured, match=fix):
        register(Member, ["email", "password"], **options)
