import pytest
from django.contrib.auth.models import Permission
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, models
from django.test.utils import CaptureQueriesContext

from mcp_tools.drf import register_model
from tests.site.desk.models import Member, Project, Tag, Ticket
from tests.support.http import text_of

FIELDS = ["title", "priority", "closed", "project", "tags"]


class Country(models.Model):
    name = models.SlugField(primary_key=True)

    class Meta:
        app_label, db_table, managed = "borrowed", "desk_tag", False

    def __str__(self):
        return self.name


def test_it_is_read_only_and_needs_the_view_permission(registry, mcp):
    register_model(Ticket, fields=FIELDS, registry=registry)
    assert mcp.list_tools() == []
    mcp.user = Member.objects.make("viewer", "view_ticket", "change_ticket")
    assert [(tool.name, tool.description) for tool in mcp.list_tools()] == [
        ("list_ticket", "List tickets.\n\nCodes: priority (1 = Can wait; 2 = Urgent)."),
        ("retrieve_ticket", "Get one ticket.\n\nCodes: priority (1 = Can wait; 2 = Urgent)."),
    ]


def test_actions_may_be_an_iterator(registry):
    register_model(Ticket, fields=FIELDS, actions=iter(["list"]), registry=registry)
    assert list(registry.tools) == ["list_ticket"]


def test_search_filters_order_and_pages(registry, mcp, boss):
    register_model(Ticket, fields=FIELDS, page_size=2, registry=registry)
    mcp.user, project = boss, Project.objects.create(name="Roof")
    for title, priority in (("b leak", 1), ("a leak", 2), ("door", 2)):
        Ticket.objects.create(
            owner=boss, title=title, priority=priority, project=project, closed=title == "door"
        )

    def titles(**arguments):
        return [
            row["title"]
            for row in mcp.call_tool("list_ticket", arguments).structured_content["results"]
        ]

    assert titles(search="leak", ordering="title") == ["a leak", "b leak"]
    assert titles(priority=2, closed=False, project=project.pk) == ["a leak"]
    assert titles(page=2) == ["door"]
    assert mcp.list_tools()[0].input_schema["properties"]["priority"]["enum"] == [1, 2]
    assert "Sort by one of: id, title" in text_of(
        mcp.call_tool("list_ticket", ordering="owner__password")
    )
    assert text_of(mcp.call_tool("list_ticket", project="x")).startswith("project: No choice")


def test_related_rows_have_names_and_cost_no_query_each(registry, mcp, boss):
    register_model(Ticket, fields=FIELDS, registry=registry)
    mcp.user = boss

    def add_and_list(name):
        ticket = Ticket.objects.create(
            owner=boss, project=Project.objects.create(name=name, lead=boss)
        )
        ticket.tags.add(Tag.objects.create(name=name))
        with CaptureQueriesContext(connection) as queries:
            rows = mcp.call_tool("list_ticket").structured_content["results"]
        return len(queries), rows[-1]

    (few, _), (more, row) = add_and_list("a"), add_and_list("b")
    assert few == more
    assert set(row) == {"id", *FIELDS, "project_name", "tags_names"}
    assert (row["project_name"], row["tags_names"]) == ("b (boss@example.com)", ["b"])


def test_writes_stay_within_the_callers_rows(registry, mcp, boss):
    register_model(
        Ticket,
        fields=FIELDS,
        actions=["list", "create", "partial_update", "destroy"],
        queryset=lambda ctx: Ticket.objects.filter(owner=ctx.user, closed=False),
        related={"project": lambda ctx: ctx.user.project_set.all()},
        defaults=lambda ctx: {"owner": ctx.user},
        registry=registry,
    )
    theirs = Ticket.objects.create(owner=boss, project=Project.objects.create())
    mcp.user = Member.objects.make("writer", "view_ticket", "add_ticket", "change_ticket")
    assert "destroy_ticket" not in [tool.name for tool in mcp.list_tools()]
    mine = mcp.call_tool("create_ticket", title="Mine").structured_content["id"]
    assert mcp.call_tool("partial_update_ticket", id=theirs.pk, title="Taken").is_error
    assert "Invalid pk" in text_of(
        mcp.call_tool("partial_update_ticket", id=mine, project=theirs.project_id)
    )
    assert "out of your reach" in text_of(
        mcp.call_tool("partial_update_ticket", id=mine, closed=True)
    )
    assert [row["id"] for row in mcp.call_tool("list_ticket").structured_content["results"]] == [
        mine
    ]


def test_reverse_relations_are_shown_and_protect(registry, mcp, boss):
    register_model(
        Project, ["name", "ticket_set"], actions=["update", "destroy"], registry=registry
    )
    mcp.user, project = boss, Project.objects.create()
    Ticket.objects.create(owner=boss, project=project, title="Held")
    assert mcp.call_tool("update_project", id=project.pk, name="P").structured_content[
        "ticket_set_names"
    ] == ["Held"]
    assert mcp.call_tool("update_project", id=project.pk, name="P", ticket_set=[]).is_error
    assert (
        text_of(mcp.call_tool("destroy_project", id=project.pk)) == "Other rows depend on this one."
    )


@pytest.mark.parametrize(
    "options, fix",
    [
        ({"fields": "__all__"}, "list the fields"),
        ({"fields": ["titel"]}, "no field 'titel'"),
        ({"fields": ["title"], "actions": ["create"]}, "a new row needs 'team'"),
        ({"fields": ["title"], "filter_fields": ["owner"]}, "'owner' must be one of the listed"),
    ],
)
def test_mistakes_fail_at_start_up(registry, options, fix):
    with pytest.raises(ImproperlyConfigured, match=fix):
        register_model(Ticket, **options, registry=registry)


def test_an_update_cannot_change_the_key_and_so_make_a_row(registry, mcp, boss):
    register_model(Country, ["name"], actions=["partial_update"], registry=registry)
    mcp.user, row = boss, Tag.objects.create(name="a")
    result = mcp.call_tool("partial_update_country", id=row.name, name="b")
    assert "'name': Unknown argument" in text_of(result)


def test_a_clash_on_a_hidden_field_is_an_ordinary_error(registry, mcp, boss):
    taken = Permission.objects.first()
    hidden = {"codename": taken.codename, "content_type": taken.content_type}
    register_model(
        Permission, ["name"], actions=["create"], defaults=lambda ctx: hidden, registry=registry
    )
    mcp.user = boss
    assert "clash with a row" in text_of(mcp.call_tool("create_permission", name="Again"))
