"""expect, and batches, through an API and a registered model."""

import pytest
from django.urls import path
from rest_framework import generics, serializers, viewsets
from rest_framework.response import Response

from mcp_tools.drf import register_model, register_viewset
from tests.site.desk.api import TicketSerializer, TicketViewSet
from tests.site.desk.models import Project, Ticket
from tests.support.http import text_of


@pytest.fixture
def ticket(mcp, boss, site_built_ins):
    mcp.user = boss
    project = Project.objects.create(name="Roof")
    return Ticket.objects.create(owner=boss, team="red", title="Leak", project=project)


class Titles(serializers.ModelSerializer):
    class Meta:
        model, fields = Ticket, ["title"]


class Discreet(viewsets.ModelViewSet):
    """It shows less than its updates take."""

    queryset, serializer_class = Ticket.objects.all(), TicketSerializer

    def retrieve(self, request, pk):
        return Response(Titles(self.get_object()).data)

    def update(self, request, pk, **kwargs):
        super().update(request, pk=pk, **kwargs)
        return self.retrieve(request, pk)


class Detail(generics.RetrieveUpdateAPIView):
    queryset, serializer_class = Ticket.objects.all(), TicketSerializer


@pytest.mark.parametrize("kind", ["viewset", "own update", "model", "view"])
def test_a_change_is_made_only_to_the_row_that_was_seen(registry, mcp, ticket, serve, kind):
    if kind == "model":
        register_model(Ticket, ["title"], actions=["partial_update"], registry=registry)
    elif kind == "view":
        serve(path("api/tickets/<int:pk>/", Detail.as_view()))
    else:
        register_viewset(TicketViewSet if kind == "viewset" else Discreet, registry=registry)
    (tool,) = (each for each in mcp.list_tools() if each.name.startswith(("partial", "patch")))
    row = {tool.input_schema["required"][0]: ticket.pk}

    def change(title, was):
        return {**row, "title": title, "expect": {"title": was}}

    assert '{"title":"Leak"}' in text_of(mcp.call_tool(tool.name, change("Flood", "Drip")))
    assert not mcp.call_tool(tool.name, change("Flood", "Leak")).is_error
    rows = [change("a", "Flood"), change("b", "Flood")]
    assert "rows.1" in text_of(mcp.call_tool("run_batch", name=tool.name, rows=rows))
    assert Ticket.objects.get().title == "Flood"
    rows = [change("a", "Flood"), change("b", "a")]
    assert not mcp.call_tool("run_batch", name=tool.name, rows=rows).is_error
    assert Ticket.objects.get().title == "b"


def test_it_tells_nothing_that_a_result_would_not(registry, mcp, ticket):
    register_viewset(Discreet, "discreet", registry=registry)
    register_viewset(TicketViewSet, "api", registry=registry)
    related = {"project": lambda ctx: Project.objects.none()}
    register_model(
        Ticket, ["title", "project"], actions=["partial_update"], related=related, registry=registry
    )

    def said(name, **expect):
        arguments = {"id": ticket.pk, "title": "x", "expect": expect}
        return text_of(mcp.call_tool(f"partial_update_{name}", arguments))

    assert "Unknown argument" in said("discreet", priority=2)
    assert "Roof" not in said("ticket", project_name="Door")
    Ticket.objects.update(team="blue")
    assert "no such row" in said("api", title="Drip")
    assert Ticket.objects.get().title == "Leak"
