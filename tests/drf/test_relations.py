"""The related rows that a registered model's caller may attach, and read the names of."""

import pytest
from django.contrib import admin
from django.core import checks
from django.urls import include, path
from rest_framework import routers, serializers, viewsets

from mcp_tools.drf import register_api, register_model
from mcp_tools.modeladmin import register_admin
from mcp_tools.models import AccessToken
from tests.drf.conftest import current
from tests.drf.test_viewsets import value
from tests.site.desk.models import Member, Project, Tag, Ticket
from tests.support.http import text_of

RIGHTS = ("view_ticket", "add_ticket", "change_ticket", "view_project", "view_tag")
ACTIONS = ["list", "create", "partial_update"]


def own_projects(ctx):
    return Project.objects.filter(lead=ctx.user)


def red_tags(ctx):
    return Tag.objects.filter(name__startswith="red")


class ProjectSerializer(serializers.ModelSerializer):
    class Meta:
        model, fields = Project, ["id", "name"]


class Projects(viewsets.ReadOnlyModelViewSet):
    serializer_class = ProjectSerializer

    def get_queryset(self):
        """All of them, unless the middleware has chosen a team."""
        team = getattr(current, "team", None)
        return Project.objects.filter(**{"lead__team": team} if team else {})


class NarrowedByHand(Projects):
    def get_queryset(self):
        return Project.objects.all()

    def list(self, request):
        self.get_queryset = lambda: own_projects(request)
        return super().list(request)

    def retrieve(self, request, pk):
        self.get_queryset = lambda: own_projects(request)
        return super().retrieve(request, pk)


class ProjectAdmin(admin.ModelAdmin):
    def get_queryset(self, request):
        return own_projects(request)


@pytest.fixture
def rows(mcp, registry):
    mcp.user = Member.objects.make("writer", *RIGHTS, is_staff=True)
    rival = Member.objects.make("rival", team="blue")
    mine = Project.objects.create(name="Mine", lead=mcp.user)
    theirs = Project.objects.create(name="Theirs", lead=rival)
    return Ticket.objects.create(owner=mcp.user), mine, theirs


def register_tickets(registry, fields=("project",), **options):
    register_model(
        Ticket,
        ["title", *fields],
        actions=ACTIONS,
        defaults=lambda ctx: {"owner": ctx.user},
        registry=registry,
        **options,
    )


@pytest.mark.parametrize("source", ["model", "api", "api_by_hand", "admin", "related"])
def test_a_relation_reaches_what_the_callers_own_tools_do(
    tenants, site, registry, mcp, rows, source
):
    ticket, mine, theirs = rows
    register_tickets(registry, related={"project": own_projects} if source == "related" else None)
    if source == "model":
        register_model(Project, ["name"], queryset=own_projects, registry=registry)
    elif source == "admin":
        (office := admin.AdminSite(name="office")).register(Project, ProjectAdmin)
        site(path("office/", office.urls))
        register_admin(office, registry=registry)
    elif source != "related":
        viewset = Projects if source == "api" else NarrowedByHand
        (router := routers.SimpleRouter()).register("projects", viewset, "project")
        site(path("api/", include(router.urls)))
        register_api("api/", registry=registry)

    def change(**values):
        return mcp.call_tool("partial_update_ticket", id=ticket.pk, **values)

    hidden, missing = text_of(change(project=theirs.pk)), text_of(change(project=999))
    assert "Invalid pk" in hidden and hidden == missing.replace("999", str(theirs.pk))
    assert mcp.call_tool("create_ticket", title="T", project=theirs.pk).is_error
    assert value(change(project=mine.pk))["project_name"] == str(mine)
    assert value(mcp.call_tool("list_ticket"))["results"][0]["project_name"] == str(mine)
    Ticket.objects.update(project=theirs)
    (row,) = value(mcp.call_tool("list_ticket", project=theirs.pk))["results"]
    assert (row["project"], row["project_name"]) == (theirs.pk, None)
    assert "Theirs" not in text_of(change(title="New"))
    if source != "related":
        assert value(change(project=theirs.pk))["project_name"] is None


def test_many_to_many_and_reverse_relations_are_held_to_it_too(registry, mcp, rows):
    ticket, _, theirs = rows
    register_tickets(registry, ["tags"], queryset=lambda ctx: ctx.user.ticket_set.all())
    register_model(Tag, ["name", "ticket_set"], queryset=red_tags, registry=registry)
    blue, old, red = (Tag.objects.create(name=name) for name in ("blue", "old", "red"))
    ticket.tags.add(old)
    red.ticket_set.add(Ticket.objects.create(owner=theirs.lead, title="Merger"))

    def change(*tags):
        return mcp.call_tool("partial_update_ticket", id=ticket.pk, tags=[tag.pk for tag in tags])

    assert "Invalid pk" in text_of(change(red, blue))
    assert value(change(old, red))["tags_names"] == [None, "red"]
    assert value(mcp.call_tool("retrieve_tag", id=red.pk))["ticket_set_names"] == ["", None]
    for wrong in (10**30, "x", {"a": 1}, [1]):
        result = mcp.call_tool("partial_update_ticket", id=ticket.pk, tags=[wrong])
        assert result.is_error and "internal" not in text_of(result)


@pytest.mark.parametrize("lack", ["permission", "switch", "token", "tools"])
def test_a_caller_with_no_such_tool_may_only_keep_the_value(registry, mcp, rows, lack):
    ticket, mine, theirs = rows
    Ticket.objects.update(project=theirs)
    register_tickets(registry, queryset=lambda ctx: Ticket.objects.all())
    if lack != "tools":
        register_model(
            Project, ["name"], actions={"list": {"enabled": lack != "switch"}}, registry=registry
        )
    if lack == "permission":
        mcp.user = Member.objects.make("other", "add_ticket", "change_ticket")
    if lack == "token":
        mcp.auth = AccessToken.objects.issue(mcp.user, "laptop")[0]
        mcp.auth.tools = ["test:partial_update_ticket", "test:create_ticket"]
    for project in (mine.pk, 999, None):
        result = mcp.call_tool("partial_update_ticket", id=ticket.pk, project=project)
        assert (
            text_of(result) == "project: You have no tool for projects, so you cannot change this."
        )
    row = value(
        mcp.call_tool("partial_update_ticket", id=ticket.pk, project=theirs.pk, title="New")
    )
    assert (row["title"], row["project"], row["project_name"]) == ("New", theirs.pk, None)
    assert value(mcp.call_tool("create_ticket", title="T", project=None))["project"] is None


def test_a_model_with_no_tools_needs_related_if_the_rows_are_limited(declare):
    def errors():
        return [each for each in checks.run_checks(tags=["mcp_tools"]) if each.is_serious()]

    register_model(Ticket, ["project", "tags"], basename="any")
    assert errors() == []
    register_model(
        Ticket,
        ["project", "tags"],
        queryset=lambda ctx: Ticket.objects.all(),
        related={"tags": red_tags},
    )
    (error,) = errors()
    assert error.id == "mcp_tools.E012" and "related={'project'" in error.hint


def test_tools_that_are_declared_later_satisfy_the_check(declare):
    register_model(Ticket, ["project"], queryset=lambda ctx: Ticket.objects.all())
    register_model(Project, ["name"])
    assert checks.run_checks(tags=["mcp_tools"]) == []


@pytest.mark.parametrize("listing", ["all", "search"])
def test_the_admins_tool_names_its_twin_to_those_who_have_both(
    site, registry, mcp, boss, configure, listing
):
    (office := admin.AdminSite(name="office")).register(Tag)
    site(path("office/", office.urls))
    register_admin(office, registry=registry)
    register_model(
        Tag,
        ["name"],
        actions={"list": {}, "retrieve": {"permission": lambda ctx: False}},
        registry=registry,
    )
    configure(LISTING=listing)
    mcp.user = boss
    if listing == "all":
        said = {tool.name: tool.description for tool in mcp.list_tools()}
    else:
        found = value(mcp.call_tool("search_tools", query="tag"))["tools"]
        said = {tool["name"]: tool["description"] for tool in found}
        assert "Prefer list_tag." in text_of(mcp.call_tool("describe_tool", name="list_desk_tag"))
    assert "Prefer list_tag." in said["list_desk_tag"]
    assert "Prefer" not in said["view_desk_tag"] + said["list_tag"]
