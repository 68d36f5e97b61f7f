"""A query value is applied or refused, and never skipped."""

from urllib.parse import parse_qs
from zoneinfo import ZoneInfo

import django_filters as df
import pytest
from django.utils.decorators import method_decorator
from django.views.decorators.cache import cache_page
from django_filters.rest_framework import DjangoFilterBackend, FilterSet
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import filters, pagination, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.response import Response

from mcp_tools.drf import register_viewset
from tests.drf.test_viewsets import listed, value
from tests.site.desk import api
from tests.site.desk.models import Project, Ticket
from tests.support.http import text_of


class Numbers(df.BaseInFilter, df.NumberFilter): ...


class Texts(df.BaseInFilter, df.CharFilter): ...


class Filters(FilterSet):
    priorities, titles = Numbers("priority"), Texts("title")
    above = df.NumberFilter("priority", "gt")
    any_priority = df.MultipleChoiceFilter("priority", choices=Ticket.Priority.choices)
    project = df.ModelChoiceFilter(queryset=Project.objects.all(), null_label="None")
    done = df.TypedChoiceFilter("closed", choices=[("True", "Yes"), ("False", "No")])
    due = df.DateFromToRangeFilter()

    class Meta:
        model = Ticket
        fields = ["title", "closed", "priority"]


class Titles(serializers.ModelSerializer):
    class Meta:
        model = Ticket
        fields = ["title"]


class Tickets(viewsets.ReadOnlyModelViewSet):
    queryset, serializer_class = Ticket.objects.all(), Titles
    filter_backends = [DjangoFilterBackend, filters.OrderingFilter, filters.SearchFilter]
    filterset_class, pagination_class = Filters, pagination.LimitOffsetPagination

    @action(detail=False, methods=["post"])
    def purge(self, request):
        return Response(self.filter_queryset(self.get_queryset()).delete()[0])


@pytest.fixture
def tickets(clerk):
    Ticket.objects.create(owner=clerk, title="a", closed=True, project=Project.objects.create())
    Ticket.objects.create(owner=clerk, title="b", priority=2, due="2026-03-01")
    Ticket.objects.create(owner=clerk, title="c", priority=2)


@pytest.mark.parametrize(
    "arguments, titles",
    [
        *[({"closed": each}, "a") for each in (True, "yes", "True", 1, "1", [True])],
        ({"closed": "No"}, "bc"),
        ({"closed": None, "above": ""}, "abc"),
        ({"done": "True"}, "a"),
        *[({"priorities": each}, "abc") for each in ([1, 2], "1,2", "[1, 2]", ["1", 2.0])],
        ({"priorities": 2}, "bc"),
        ({"titles": ["a", "c"]}, "ac"),
        ({"any_priority": [1, 2]}, "abc"),
        ({"priority": [1]}, "a"),
        ({"project": "null"}, "bc"),
        ({"due_after": "02/28/2026"}, "b"),
        ({"ordering": "-title"}, "cba"),
        ({"ordering": ""}, "abc"),
    ],
    ids=str,
)
def test_a_filter_is_applied(registry, mcp, tickets, arguments, titles):
    register_viewset(Tickets, registry=registry)
    assert [row["title"] for row in value(mcp.call_tool("list_ticket", arguments))] == [*titles]


REFUSED = [
    ({"closed": "maybe"}, "closed: Input should be true or false"),
    ({"closed": "null"}, "closed: Input should be true or false"),
    ({"priorities": []}, "priorities: An empty value"),
    ({"any_priority": []}, "any_priority: An empty value"),
    ({"titles": [""]}, "titles: An empty item"),
    ({"titles": ["a", None]}, "titles: An empty item"),
    ({"titles": ["a,b"]}, "titles: An item cannot contain ','"),
    ({"title": " "}, "title: An empty value"),
    ({"title": ["a", "b"]}, "title: It takes one value"),
    ({"title": {"contains": "a"}}, "is not of type 'string'"),
    ({"above": 1.5}, "above: 1.5 is not of type 'integer'"),
    ({"priority": 7}, "priority: Select a valid choice"),
    ({"ordering": "title,owner"}, "ordering: Sort by one of: title."),
    ({"search": "a"}, "'search': Unknown argument"),
    ({"titel": "a"}, "'titel': Unknown argument"),
    ({"format": "json"}, "'format': Unknown argument"),
]


@pytest.mark.parametrize("tool", ["list_ticket", "purge_ticket"])
@pytest.mark.parametrize("arguments, problem", REFUSED, ids=str)
def test_a_filter_is_refused(registry, mcp, tickets, tool, arguments, problem):
    register_viewset(Tickets, registry=registry)
    assert problem in text_of(mcp.call_tool(tool, arguments))
    assert Ticket.objects.count() == 3


def test_a_blank_never_widens_a_write(registry, mcp, tickets):
    register_viewset(Tickets, registry=registry)
    assert "closed: An empty value" in text_of(mcp.call_tool("purge_ticket", closed=""))
    assert value(mcp.call_tool("purge_ticket", closed="yes")) == 1


def test_a_backend_that_would_skip_a_wrong_value_refuses_it(registry, mcp, tickets):
    lenient = type("Lenient", (DjangoFilterBackend,), {"raise_exception": False})
    register_viewset(type("V", (Tickets,), {"filter_backends": [lenient]}), registry=registry)
    assert "one of: 1, 2" in text_of(mcp.call_tool("list_ticket", priority=7))
    assert "YYYY-MM-DD" in text_of(mcp.call_tool("list_ticket", due_after="soon"))
    assert "project: Select a valid" in text_of(mcp.call_tool("list_ticket", project=404))
    assert value(mcp.call_tool("list_ticket", priority=1)) == [{"title": "a"}]


def test_paging_is_checked_and_no_filter_offers_null(registry, mcp):
    register_viewset(Tickets, registry=registry)
    assert "less than the minimum" in text_of(mcp.call_tool("list_ticket", limit=-1))
    assert "not of type 'integer'" in text_of(mcp.call_tool("list_ticket", limit="all"))
    assert listed(mcp)["list_ticket"].input_schema["properties"]["project"]["type"] == [
        "integer",
        "string",
    ]


@pytest.mark.parametrize(
    "options, sent, query",
    [
        ({"many": True}, [1, 2], {"x": ["1", "2"]}),
        ({"many": True, "explode": False}, [1, 2], {"x": ["1,2"]}),
        ({"many": True, "style": "pipeDelimited"}, [1, 2], {"x": ["1|2"]}),
        ({"many": True, "style": "pipeDelimited"}, "1|2", {"x": ["1|2"]}),
        ({"many": True, "style": "pipeDelimited", "explode": True}, [1, 2], {"x": ["1", "2"]}),
        ({"many": True, "style": "spaceDelimited"}, [1, 2], {"x": ["1 2"]}),
        ({"type": dict, "style": "deepObject"}, {"a": {"b": [1, 2]}}, {"x[a][b]": ["1", "2"]}),
        ({"type": dict, "explode": True}, {"a": True}, {"a": ["true"]}),
        ({"type": dict, "explode": False}, {"a": 1, "b": 2}, {"x": ["a,1,b,2"]}),
        ({"type": dict}, {"a": 1}, {"x": ['{"a":1}']}),
        ({"type": str}, {"a": 1}, {"x": ['{"a":1}']}),
        ({"type": str, "enum": [1, 2]}, 2, {"x": ["2"]}),
        ({"type": str, "enum": ["a"]}, "b", None),
        ({"type": str, "pattern": "^a"}, "b", None),
        ({"type": dict, "style": "deepObject"}, {}, None),
        ({"type": dict, "style": "deepObject"}, {"a": []}, None),
        ({"many": True, "style": "pipeDelimited"}, [1, "x"], None),
        ({"exclude": True}, 1, None),
    ],
    ids=str,
)
def test_a_declared_parameter_is_checked_and_written_in_its_style(
    registry, mcp, options, sent, query
):
    class Echo(viewsets.ViewSet):
        @extend_schema(parameters=[OpenApiParameter("x", **{"type": int, **options})])
        def list(self, request):
            return Response(parse_qs(request.META["QUERY_STRING"]))

    register_viewset(Echo, "it", registry=registry)
    result = mcp.call_tool("list_it", x=sent)
    assert (None if result.is_error else value(result)) == query


def test_a_choice_that_is_an_object_is_offered_as_its_text(registry, mcp, tickets):
    zones = OpenApiParameter("zone", str, enum=[ZoneInfo("Europe/Paris")])
    register_viewset(Tickets, actions={"list": {"parameters": [zones]}}, registry=registry)
    assert "Europe/Paris" in listed(mcp)["list_ticket"].input_schema["properties"]["zone"]["enum"]


def test_a_filter_and_the_paginator_do_not_share_a_name(registry, mcp, tickets):
    class Shared(Tickets):
        filterset_class = type("Paged", (Filters,), {"page": df.NumberFilter("priority")})
        pagination_class = type("Ones", (api.Pairs,), {"page_size": 1})

    register_viewset(Shared, registry=registry)
    first = value(mcp.call_tool("list_ticket", page=2))
    assert (first["results"], first["next"]) == ([{"title": "b"}], {"page": 2, "paging_page": 2})
    assert value(mcp.call_tool("list_ticket", first["next"]))["results"] == [{"title": "c"}]
    assert value(mcp.call_tool("list_ticket", paging_page="last"))["count"] == 3


class Shouting(Titles):
    """Reads the query where no reading of the view's source would look."""

    def to_representation(self, ticket):
        query = self.context["request"].query_params.copy()
        return ticket.title + query.get("suffix", "") + "".join(query.getlist("more"))


@pytest.mark.parametrize("cached", [False, True])
def test_a_read_takes_whatever_its_code_turns_out_to_read(registry, mcp, tickets, cached):
    viewset = type("Loud", (Tickets,), {"serializer_class": Shouting})
    if cached:
        viewset = method_decorator(cache_page(60), "list")(viewset)
    register_viewset(viewset, registry=registry)
    for _ in range(2):
        result = mcp.call_tool("list_ticket", title="a", suffix="!", more=["x", "y"])
        assert value(result) == ["a!xy"]
    assert "suffix: It takes one" in text_of(mcp.call_tool("list_ticket", suffix=["!", "?"]))
    assert "'sufix': Unknown argument" in text_of(mcp.call_tool("list_ticket", sufix="!"))


def test_an_unknown_argument_among_many_gets_the_nearest_names(registry, mcp):
    many = [OpenApiParameter(f"filter_{number}") for number in range(300)]
    register_viewset(Tickets, actions={"list": {"parameters": many}}, registry=registry)
    text = text_of(mcp.call_tool("list_ticket", titel="a", zzz=1))
    assert "valid ones: title, titles" in text and "'zzz': Unknown argument. See the" in text
    assert len(text) < 300


class AnyOf(df.Filter):
    """It splits its own text, and skips the filter if an item is not a number."""

    def filter(self, rows, value):
        try:
            keys = [int(each) for each in value.split(",")]
        except (AttributeError, ValueError):
            return rows
        return rows.filter(**{f"{self.field_name}__id__in": keys})


def test_a_filter_that_splits_its_value_takes_a_list(registry, mcp, tickets):
    class Splitting(FilterSet):
        tags__id__in = AnyOf("tags")
        named = df.CharFilter(method="with_titles")

        def with_titles(self, rows, name, text):
            return rows.filter(title__in=text.split("|"))

    register_viewset(type("It", (Tickets,), {"filterset_class": Splitting}), registry=registry)
    keys = [Ticket.objects.get(title=name).tags.create(name=name).pk for name in "ab"]

    def titles(**filters):
        return "".join(row["title"] for row in value(mcp.call_tool("list_ticket", filters)))

    assert titles(tags__id__in=keys) == titles(tags__id__in=f"{keys[0]},{keys[1]}") == "ab"
    assert titles(tags__id__in=keys[1:]) == titles(tags__id__in=keys[1]) == "b"
    assert titles(named=["a", "b"]) == "ab" and titles(named="a") == "a"
    assert "integer" in text_of(mcp.call_tool("list_ticket", tags__id__in=[keys[0], "b"]))


def test_a_page_past_the_end_gives_the_count(registry, mcp, tickets):
    Ticket.objects.update(team=mcp.user.team)
    register_viewset(api.TicketViewSet, registry=registry)
    said = text_of(mcp.call_tool("list_ticket", page=5))
    assert said == "Invalid page. The count is 3, so the last page is 2."
