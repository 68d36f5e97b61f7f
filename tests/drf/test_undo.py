"""With no admin to ask, the API says what recent_calls shows and what undo_call may put back."""

import pytest
from django.contrib.auth.models import Permission
from django.urls import include, path
from rest_framework import routers

from mcp_tools.drf import register_model, register_viewset
from mcp_tools.models import ToolCall, ToolSetting
from tests.drf.test_expect import Discreet
from tests.site.desk.api import TicketViewSet
from tests.site.desk.models import Member, Ticket
from tests.support.http import text_of


class Closing(TicketViewSet):
    def get_queryset(self):
        return Ticket.objects.filter(closed=False)

    def perform_destroy(self, ticket):
        Ticket.objects.filter(pk=ticket.pk).update(closed=True)


class OfTeam(TicketViewSet):
    def get_queryset(self):
        return Ticket.objects.filter(team=self.kwargs.get("team"))


@pytest.fixture
def ticket(mcp, registry, site_built_ins, db):
    ToolSetting.objects.create(registry=registry.key, name="undo_call", enabled=True)
    mcp.user = Member.objects.make("writer", "undo_call")
    return Ticket.objects.create(owner=mcp.user, team="red", title="Leak")


@pytest.fixture
def do(mcp):
    """Make a call, and give a function that undoes it."""

    def do(tool, /, **arguments):
        assert not (result := mcp.call_tool(tool, arguments)).is_error, text_of(result)
        key = ToolCall.objects.latest("pk").pk
        return lambda: text_of(mcp.call_tool("undo_call", id=key))

    return do


def grant(mcp, codename):
    mcp.user.user_permissions.add(Permission.objects.get(codename=codename))
    mcp.user = Member.objects.get(pk=mcp.user.pk)


def changes(mcp):
    return mcp.call_tool("recent_calls").structured_content["calls"][0]["changes"]


def test_a_user_with_no_model_permission_sees_and_undoes_their_own(registry, mcp, ticket, do):
    register_viewset(TicketViewSet, registry=registry)
    undo = do("partial_update_ticket", id=ticket.pk, title="Flood")
    assert changes(mcp)[0]["fields"] == {"title": {"old": "Leak", "new": "Flood"}}
    assert "Updated 1 ticket" in undo()
    undo = do("create_ticket", title="Drip")
    assert "title" in (fields := changes(mcp)[0]["fields"]) and "owner" not in fields
    assert "Deleted 1 ticket" in undo()
    undo = do("destroy_ticket", id=ticket.pk)
    assert "You may not add it again" in undo()  # Its perform_create() might have refused.
    grant(mcp, "add_ticket")
    assert "Created 1 ticket" in undo()
    assert Ticket.objects.get().title == "Leak"


def test_a_field_that_the_view_leaves_out_is_not_shown(registry, mcp, ticket, do):
    register_viewset(Discreet, registry=registry)
    do("partial_update_ticket", id=ticket.pk, title="Flood", priority=2)
    assert list(changes(mcp)[0]["fields"]) == ["title"]


@pytest.mark.parametrize("kind", ["viewset", "model"])
def test_a_row_that_has_left_their_reach_is_not_shown_or_changed(registry, mcp, ticket, do, kind):
    mcp.user = Member.objects.make("holder", "undo_call", "view_ticket", "change_ticket")
    Ticket.objects.update(owner=mcp.user)
    if kind == "viewset":
        register_viewset(TicketViewSet, registry=registry)
    else:
        options = {"actions": ["partial_update"], "registry": registry}
        register_model(
            Ticket, ["title"], queryset=lambda ctx: Ticket.objects.filter(team="red"), **options
        )
    undo = do("partial_update_ticket", id=ticket.pk, title="Flood")
    Ticket.objects.update(team="blue")
    assert changes(mcp) == [] and "You may not change it back" in undo()
    Ticket.objects.update(title="Private")
    assert "Private" not in undo()
    Ticket.objects.update(team="red", title="Flood")
    assert "Updated 1 ticket" in undo()


def test_a_permission_for_the_row_holds(registry, ticket, do, boss):
    register_viewset(TicketViewSet, registry=registry)
    undo = do("partial_update_ticket", id=ticket.pk, title="Flood")
    Ticket.objects.update(owner=boss)
    assert '"Leak": You may not change it back' in undo()


def test_no_row_comes_back_out_of_their_reach(registry, mcp, ticket, do):
    register_viewset(TicketViewSet, registry=registry)
    undo = do("destroy_ticket", id=ticket.pk)
    grant(mcp, "add_ticket")
    mcp.user.team = "blue"
    mcp.user.save()
    assert "out of your reach" in undo() and not Ticket.objects.exists()


def test_a_soft_deletion_is_undone(registry, mcp, ticket, do):
    grant(mcp, "change_ticket")
    register_viewset(Closing, "ticket", registry=registry)
    assert "Updated 1 ticket" in do("destroy_ticket", id=ticket.pk)()
    assert not Ticket.objects.get().closed


def test_a_nested_route_is_asked_as_the_call_asked_it(registry, site, ticket, do):
    (router := routers.SimpleRouter()).register("tickets", OfTeam)
    site(path("api/<team>/", include(router.urls)))
    register_viewset(OfTeam, "ticket", registry=registry)
    rows = [{"team": "red", "id": ticket.pk, "title": "Flood"}]
    assert "Updated 1 ticket" in do("run_batch", name="partial_update_ticket", rows=rows)()
