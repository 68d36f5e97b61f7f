"""A related row by its name, and a choice by its label."""

import enum
import unicodedata

import pytest
from django.urls import include, path
from django_filters.rest_framework import DjangoFilterBackend
from rest_framework import routers, serializers, viewsets

from mcp_tools.drf import register_api, register_model
from mcp_tools.schemas import choices
from tests.drf.test_relations import Projects, own_projects, register_tickets, rows  # noqa: F401
from tests.drf.test_viewsets import value
from tests.site.desk.models import Member, Project, Tag, Ticket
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
        (f'{{"id": {year}}}', year),
        (f' {{\n  "id": {mine} }}', mine),
        ({"id": cafe, "name": "Café"}, cafe),
    ]:
        assert value(change(project=sent))["project"] == meant
    for sent, cause in [
        (str(mine), "is the id of one row and the name of another"),
        ("Twin", "More than one is named"),
        ({"id": cafe, "name": "Mine"}, "is not named"),
        ("Caf", f"{cafe} = Café"),
        ("cafe", f"mean: {cafe} = Café"),
        (mine + 0.5, "an id or a name"),
        ("Theirs", f"Choose from: {mine} = Mine;"),
    ]:
        assert cause in text_of(change(project=sent))
    hidden, missing = text_of(change(project="Theirs")), text_of(change(project="Nobody"))
    assert hidden == missing.replace("Nobody", "Theirs") and "Theirs" not in missing
    assert Ticket.objects.get().project_id == cafe


def test_an_api_with_no_tool_for_the_rows_names_none(api, change):
    api(ticket=Tickets)
    assert text_of(change(project="Mine")).endswith("Send an id.")
    mine = Project.objects.get(name="Mine").pk
    assert text_of(change(project={"id": mine, "name": "Theirs"})).endswith("Send only the id.")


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


def test_an_exact_name_is_taken_in_a_table_too_large_to_read(registry, change, monkeypatch):
    monkeypatch.setattr(choices, "MAX_READ", 5)
    register_tickets(registry, ["tags"])
    names = [
        *(f"lot {n}" for n in range(1, 30)),
        unicodedata.normalize("NFD", "été"),
        "lot 1 b",
        "LOT 29",
    ]
    tags = {name: Tag.objects.create(name=name).pk for name in names}
    for name in names[:28]:
        assert value(change(tags=[name]))["tags"] == [tags[name]]
    assert value(change(tags=["été"]))["tags"] == [tags[names[29]]]
    assert "More than one is named" in text_of(change(tags=["lot 29"]))
    assert f"{tags['lot 1 b']} = lot 1 b" in text_of(change(tags=["1 b"]))
    assert "too many rows" in text_of(change(tags=["none"]))


def test_a_refusal_lists_some_rows_and_part_of_a_name_finds_the_rest(registry, change):
    register_tickets(registry, ["tags"])
    Tag.objects.bulk_create(Tag(name=f"lot-{n:02}") for n in range(60))
    text = text_of(change(tags=["none"]))
    assert "lot-19" in text and "lot-59" not in text and "part of a name will find" in text
    assert "lot-59" in text_of(change(tags=["t-5"]))


@pytest.mark.parametrize("source", ["api", "model"])
def test_a_filter_takes_names_and_labels(api, registry, mcp, rows, source):  # noqa: F811
    if source == "api":
        filtered = {
            "filter_backends": [DjangoFilterBackend],
            "filterset_fields": ["project", "priority"],
        }
        api(ticket=type("Filtered", (Tickets,), filtered), project=Projects)
    else:
        register_model(Ticket, ["project", "priority"], registry=registry)
        register_model(Project, ["name"], queryset=own_projects, registry=registry)
    ticket = Ticket.objects.create(owner=mcp.user, project=rows[1], priority=2)
    Ticket.objects.exclude(pk=ticket.pk).update(project=None, priority=1)
    for filters in ({"project": "mine"}, {"priority": "Urgent"}, {"priority": "2"}):
        found = value(mcp.call_tool("list_ticket", filters))
        assert [row["id"] for row in (found if source == "api" else found["results"])] == [
            ticket.pk
        ]
    assert "No choice that you can see" in text_of(mcp.call_tool("list_ticket", project="Theirs"))
    assert "2 = Urgent" in text_of(mcp.call_tool("list_ticket", priority="Soon"))


def test_a_serializer_argument_takes_them_too(registry, mcp, rows):  # noqa: F811
    register_model(Project, ["name"], queryset=own_projects, registry=registry)

    @registry.tool
    def plan(data: TicketSerializer) -> str:
        return f"{data.validated_data['project'].pk} {data.validated_data['priority']}"

    assert text_of(mcp.call_tool("plan", project="Mine", priority="urgent")) == f"{rows[1].pk} 2"
    assert "No choice that you can see" in text_of(mcp.call_tool("plan", project="Theirs"))


def test_a_withheld_name_cannot_be_guessed_by_sending_it_back(registry, change, rows):  # noqa: F811
    register_tickets(registry, related={"project": own_projects})
    Ticket.objects.update(project=rows[2])
    assert value(change(project_name=None))["project"] == rows[2].pk
    assert text_of(change(project_name="Theirs")) == text_of(change(project_name="Wrong"))


def by_slug(name, slug, **options):
    model = Ticket._meta.get_field(name).related_model
    field = serializers.SlugRelatedField(slug, queryset=model.objects.all(), **options)
    meta = type("Meta", (), {"model": Ticket, "fields": [name]})
    serializer = type("BySlug", (serializers.ModelSerializer,), {name: field, "Meta": meta})
    return type("Slugs", (Tickets,), {"serializer_class": serializer})


def test_a_relation_by_slug_takes_a_name_and_prefers_a_slug(api, registry, change, monkeypatch):
    monkeypatch.setattr(Tag, "__str__", lambda self: self.name.replace("-", " ").strip())
    Tag.objects.bulk_create(Tag(name=name) for name in ("dark-red", "red", "red-", "2026-"))
    api(ticket=by_slug("tags", "name", many=True))
    assert change(tags=["Dark red"]).is_error  # No tool shows the tags.
    register_model(Tag, ["name"], registry=registry)
    for sent, meant in [("dark RED", "dark-red"), ("red", "red"), ({"name": "2026"}, "2026-")]:
        assert value(change(tags=[sent]))["tags"] == [meant]
    assert "dark-red = dark red" in text_of(change(tags=["Dark"]))
    assert change(tags=[2026]).is_error


def test_a_name_does_not_give_away_a_column_that_no_tool_shows(api, registry, change, monkeypatch):
    monkeypatch.setattr(Member, "__str__", lambda self: self.team)
    Member.objects.make("hidden", team="green")
    api(ticket=by_slug("owner", "email"))
    register_model(Member, ["team"], registry=registry)
    for name in ("green", "gre"):
        assert "hidden@" not in text_of(change(owner=name))
    assert value(change(owner="hidden@example.com")) == {"owner": "hidden@example.com"}


def test_a_filter_for_several_values_takes_labels(api, mcp, rows):  # noqa: F811
    filtered = {"filter_backends": [DjangoFilterBackend], "filterset_fields": {"priority": ["in"]}}
    api(ticket=type("Filtered", (Tickets,), filtered))
    assert value(mcp.call_tool("list_ticket", priority__in=["Urgent"])) == []
    assert value(mcp.call_tool("list_ticket", priority__in=["can wait", 2]))


def test_a_function_takes_a_row_by_its_id_or_a_name_that_is_shown(registry, mcp, rows):  # noqa: F811
    register_model(Project, ["name"], queryset=own_projects, registry=registry)

    @registry.tool
    def move(to: Project, others: list[Project] | None = None, old: Project | None = None) -> str:
        return " ".join(each.name for each in [to, *(others or ())]) + f" {old}"

    mine = rows[1].pk
    assert text_of(mcp.call_tool("move", to="mine", others=[mine], old="")) == "Mine Mine None"
    assert "to: No choice that you can see" in text_of(mcp.call_tool("move", to="Theirs"))
    assert "No project has the id" in text_of(mcp.call_tool("move", to=10**30))
    Project.objects.create(name=str(mine), lead=mcp.user)
    assert "the name of another" in text_of(mcp.call_tool("move", to=str(mine)))


def test_a_function_takes_a_choice_by_its_label(registry, mcp):
    colours = enum.Enum("Colour", {"RED": "r", "BLUE": "RED"})

    @registry.tool
    def pick(ranks: list[Ticket.Priority], colour: colours, free: colours | str = "") -> str:
        return f"{[rank.value for rank in ranks]} {colour.name} {free}"

    sent = {"ranks": ["urgent", "1"], "colour": "Blue", "free": "Blue"}
    assert text_of(mcp.call_tool("pick", sent)) == "[2, 1] BLUE Blue"
    assert text_of(mcp.call_tool("pick", ranks=[], colour="RED")) == "[] BLUE "  # A value wins.
    assert mcp.call_tool("pick", ranks=["Soon"], colour="r").is_error
    assert "x-labels" not in str(mcp.request("tools/list"))
