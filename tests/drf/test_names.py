"""A related row by its name, and a choice by its label."""

import unicodedata

import pytest
from django.urls import include, path
from rest_framework import routers, serializers, viewsets

from mcp_tools.drf import register_api, register_model
from tests.drf.test_relations import Projects, own_projects, register_tickets, rows  # noqa: F401
from tests.drf.test_viewsets import value
from tests.site.desk.models import Project, Tag, Ticket
from tests.support.http import text_of


class TicketSerializer(serializers.ModelSerializer):
    class Meta:
        model, fields = Ticket, ["id", "project", "priority", "tags"]


class Tickets(viewsets.ModelViewSet):
    queryset, serializer_class = Ticket.objects.all(), TicketSerializer


@pytest.fixture(autouse=True)
def projects_have_names(monkeypatch):
    monkeypatch.setattr(Project, "__str__", lambda self: self.name)


@pytest.fixture
def api(tenants, site, registry):
    def api(**viewsets):
        router = routers.SimpleRouter()
        for name, viewset in viewsets.items():
            router.register(name, viewset, name)
        site(path("api/", include(router.urls)))
        register_api("api/", writes=True, registry=registry)

    return api


@pytest.fixture
def change(mcp, rows):  # noqa: F811
    return lambda **values: mcp.call_tool("partial_update_ticket", id=rows[0].pk, **values)


@pytest.mark.parametrize("source", ["api", "model", "related"])
def test_a_name_finds_one_row_that_the_caller_can_see(api, registry, mcp, change, source):
    if source == "api":
        api(ticket=Tickets, project=Projects)
    elif source == "model":
        register_tickets(registry)
        register_model(Project, ["name"], queryset=own_projects, registry=registry)
    else:
        register_tickets(registry, related={"project": own_projects})
    mine = Project.objects.get(name="Mine").pk
    cafe, year, digits, *_ = (
        Project.objects.create(name=name, lead=mcp.user).pk
        for name in ("Café", "20260", str(mine), "Twin", "twin")
    )
    for sent, meant in [
        (unicodedata.normalize("NFD", "café"), cafe),
        ("20260", year),
        (str(year), year),
        (mine, mine),
        ({"name": str(mine)}, digits),
        ({"id": cafe, "name": "Café"}, cafe),
    ]:
        assert value(change(project=sent))["project"] == meant
    for sent, cause in [
        (str(mine), "is the id of one row and the name of another"),
        ("Twin", "More than one is named"),
        ({"id": cafe, "name": "Mine"}, "is not named"),
        ("Caf", f"{cafe} = Café"),
        ("Theirs", f"Choose from: {mine} = Mine;"),
    ]:
        assert cause in text_of(change(project=sent))
    hidden, missing = text_of(change(project="Theirs")), text_of(change(project="Nobody"))
    assert hidden == missing.replace("Nobody", "Theirs") and "Theirs" not in missing
    assert Ticket.objects.get().project_id == cafe


def test_an_api_with_no_tool_for_the_rows_names_none(api, change):
    api(ticket=Tickets)
    assert text_of(change(project="Mine")).endswith("Send an id.")


def test_a_name_that_says_more_than_the_api_shows_is_not_used(api, change, monkeypatch):
    monkeypatch.setattr(Project, "__str__", lambda self: f"{self.name} {self.lead.username}")
    api(ticket=Tickets, project=Projects)
    assert "writer" not in text_of(change(project="Mine"))
    assert change(project="Mine writer").is_error


def test_a_list_takes_names_and_ids(registry, change):
    register_tickets(registry, ["tags"])
    red, blue = (Tag.objects.create(name=name) for name in ("red", "blue"))
    assert set(value(change(tags=["Red", blue.pk]))["tags"]) == {red.pk, blue.pk}


def test_a_choice_is_taken_by_its_label_and_listed_when_refused(api, change):
    api(ticket=Tickets)
    number, label = Ticket.Priority.choices[-1]
    assert value(change(priority=label.upper()))["priority"] == number
    assert f"{number} = {label}" in text_of(change(priority="Whenever"))
