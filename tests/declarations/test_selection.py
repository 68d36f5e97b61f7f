"""The `only` argument."""

import json

import jsonschema
import pytest
from rest_framework import pagination, serializers, viewsets
from rest_framework.response import Response

from mcp_tools.drf import register_model, register_viewset
from tests.site.desk.models import Member, Note
from tests.support.http import text_of

pytestmark = pytest.mark.django_db

LAMP = {"id": 1, "name": "Arc", "room": {"id": 7, "floor": 2}, "bulbs": [{"id": 3, "watts": 9}]}
SPARE = {"id": 2, "name": "Spare", "room": None, "bulbs": [], "a.b": 1}
PAGE = {"count": 2, "next": None, "results": [LAMP, SPARE]}
EXAM = {"id": 1, "results": [{"id": 4, "score": 9}]}


@pytest.fixture
def read(mcp, registry):
    def read(data, only):
        class Lamps(viewsets.ViewSet):
            def list(self, request):
                return Response(data)

        register_viewset(Lamps, "lamp", registry=registry)
        return mcp.call_tool("list_lamp", only=only)

    return read


@pytest.mark.parametrize(
    "data, only, expected",
    [
        (LAMP, ["name", "room.floor"], {"name": "Arc", "room": {"floor": 2}}),
        (LAMP, ["room.floor", "room"], {"room": LAMP["room"]}),
        ([LAMP, SPARE], ["bulbs.watts"], [{"bulbs": [{"watts": 9}]}, {"bulbs": []}]),
        ([LAMP, SPARE], ["room.id", "a.b"], [{"room": {"id": 7}}, {"room": None, "a.b": 1}]),
        (SPARE, ["room.floor"], {"room": None}),
        ([], ["name"], []),
        *(
            (PAGE, only, PAGE | {"results": [{"id": 1}, {"id": 2}]})
            for only in (["id"], ["count", "results.id"], '["id"]', "id")
        ),
        (PAGE, ["results"], PAGE),
        (PAGE | {"results": []}, ["id"], PAGE | {"results": []}),
        ({"total": 1, "results": [LAMP]}, ["id"], {"total": 1, "results": [{"id": 1}]}),
        (EXAM, ["id"], {"id": 1}),
        (EXAM, ["results.score"], {"results": [{"score": 9}]}),
        (LAMP, "id, name", {"id": 1, "name": "Arc"}),
        *((LAMP, blank, LAMP) for blank in (None, "", [])),
    ],
)
def test_the_named_fields_are_kept(read, data, only, expected):
    result = read(data, only)
    assert json.loads(text_of(result)) == expected
    assert result.structured_content in (expected, {"result": expected})


@pytest.mark.parametrize(
    "data, only, problem",
    [
        (PAGE, ["nmae"], "no field 'nmae'. Valid ones: id, name, room"),
        (LAMP, ["room.flor"], "no field 'room.flor'. Valid ones: id, floor."),
        (LAMP, ["name.first"], "name has no fields"),
        (LAMP | {f"x{n}": n for n in range(30)}, ["nam"], "of the 34 valid ones: name."),
        (None, ["id"], "no fields to choose from"),
        (LAMP, [["id"]], "list of the names"),
        (LAMP, ["id"] * 201, "at most 200"),
    ],
)
def test_what_cannot_be_applied_is_refused(read, data, only, problem):
    result = read(data, only)
    assert result.is_error and problem in text_of(result)


def test_pages_keep_to_their_schema_and_to_the_selection(mcp, registry, boss):
    class MemberSerializer(serializers.ModelSerializer):
        class Meta:
            model, fields = Member, ["id", "email"]

    class Members(viewsets.ModelViewSet):
        queryset, serializer_class = Member.objects.order_by("-email"), MemberSerializer
        pagination_class = type("One", (pagination.PageNumberPagination,), {"page_size": 1})

    register_viewset(Members, registry=registry)
    tools = {tool.name: tool for tool in mcp.list_tools()}
    takers = [name for name, tool in tools.items() if "only" in tool.input_schema["properties"]]
    assert "destroy_member" not in takers and len(takers) == 5
    first = mcp.call_tool("list_member", only=["id"]).structured_content
    second = mcp.call_tool("list_member", first["next"]).structured_content
    assert second["results"] == [{"id": str(boss.pk)}]
    jsonschema.validate(second, tools["list_member"].output_schema)


def test_a_view_keeps_its_own_parameter_of_that_name(mcp, registry):
    class Lamps(viewsets.ViewSet):
        def list(self, request):
            return Response({"got": request.query_params.get("only")})

    register_viewset(Lamps, "lamp", registry=registry)
    assert mcp.call_tool("list_lamp", only="lit").structured_content == {"got": "lit"}


@pytest.fixture
def notes(mcp, registry, boss):
    register_model(Note, ["text"], actions=["list", "create"], registry=registry)
    mcp.user = boss


def test_the_size_limit_is_for_what_is_kept(mcp, notes, configure):
    rows = Note.objects.bulk_create(Note(text="a" * 200) for _ in range(10))
    configure(MAX_TEXT_LENGTH=1_000)
    assert "fewer fields in `only`" in text_of(mcp.call_tool("list_note"))
    assert "the limit is 1,000" in text_of(mcp.call_tool("list_note", only=["text"]))
    kept = mcp.call_tool("list_note", only=["id"]).structured_content
    assert kept["results"] == [{"id": row.pk} for row in rows]


def test_it_is_among_the_valid_arguments(mcp, notes):
    assert text_of(mcp.call_tool("list_note", onyl=["id"])).endswith(", only.")
    assert "Valid ones: text, only." in text_of(mcp.call_tool("create_note", text="a", onyl=[]))


def test_a_write_is_not_failed_for_a_wrong_field(mcp, notes):
    assert mcp.call_tool("create_note", text="a", only=["text"]).structured_content == {"text": "a"}
    result = mcp.call_tool("create_note", text="b", only=["txet"])
    assert not result.is_error and result.structured_content["text"] == "b"
    assert "This was done" in result.content[1].text and "'txet'" in result.content[1].text
    assert Note.objects.count() == 2
