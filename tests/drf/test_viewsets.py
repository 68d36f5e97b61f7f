import base64
import json
import re
from functools import wraps

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from django.http import HttpResponse
from django.utils.decorators import method_decorator
from django.views.decorators.cache import cache_page
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, pagination, serializers, throttling, versioning, viewsets
from rest_framework.decorators import action
from rest_framework.response import Response
from rest_framework.test import APIClient

import mcp_tools
from mcp_tools import Context, Hint
from mcp_tools.drf import register_viewset
from mcp_tools.testing import MCPClient, MCPError
from tests.site.desk import api
from tests.site.desk.models import Member, Note, Project, Tag, Ticket
from tests.support.http import text_of


@pytest.fixture
def register(registry):
    return lambda *args, **options: register_viewset(*args, **options, registry=registry)


def value(result):
    assert not result.is_error, text_of(result)
    return json.loads(text_of(result))


def listed(mcp):
    return {tool.name: tool for tool in mcp.list_tools()}


OPERATIONS = [
    ("get", "", "list", {}),
    ("get", "", "list", {"search": "red", "priority": 2}),
    ("get", "", "list", {"page": 9}),
    ("get", "", "list", {"due_after": "soon"}),
    ("get", "urgent/", "urgent", {}),
    ("get", "{id}/", "retrieve", {}),
    ("post", "", "create", {"title": "New", "priority": 2}),
    ("post", "", "create", {"title": "x" * 61, "priority": 7}),
    ("put", "{id}/", "update", {"title": "Put"}),
    ("patch", "{id}/", "partial_update", {"due": None}),
    ("patch", "{id}/", "partial_update", {"title": ""}),
    ("post", "{id}/close/", "close", {}),
    ("post", "{id}/rename/", "rename", {"prefix": "Re: "}),
    ("post", "{id}/rename/", "rename", {"prefix": "Too long"}),
    ("delete", "{id}/", "destroy", {}),
]


@pytest.mark.parametrize("method, path, name, data", OPERATIONS)
def test_rest_and_mcp_give_the_same_data_denials_and_state(
    register, registry, clerk, boss, method, path, name, data
):
    register(api.TicketViewSet)
    rival = Member.objects.make("rival", team="blue", is_staff=True)
    red = Ticket.objects.create(team="red", owner=clerk, title="red", priority=2, due="2026-01-02")
    Ticket.objects.create(team="blue", owner=rival, title="blue", priority=2)

    def outcome(send, user):
        with transaction.atomic():
            refused, body = send(user)
            state = list(
                Ticket.objects.values_list("team", "owner", "title", "priority", "closed", "due")
            )
            transaction.set_rollback(True)
        if name == "create" and not refused:
            del body["id"]  # A rollback does not rewind PostgreSQL's sequences.
        return refused, body, state

    def over_rest(user):
        (client := APIClient()).force_authenticate(user)
        response = getattr(client, method)(
            f"/api/tickets/{path.format(id=red.pk)}", data, format="json"
        )
        body = response.json() if response.content else "Done."
        if response.status_code >= 400:
            lines = [v if k == "detail" else f"{k}: {' '.join(v)}" for k, v in body.items()]
            return True, "\n".join(lines)
        return False, body

    def over_mcp(user):
        arguments = {**data, "id": red.pk} if "{id}" in path else data
        try:
            result = MCPClient(user, registry=registry).call_tool(f"{name}_ticket", arguments)
        except MCPError:
            return True, "You do not have permission to perform this action."
        text = re.split("\npriority: Choose from: 1 = Can wait| The count is 1,", text_of(result))[
            0
        ]
        return result.is_error, text if result.is_error or text == "Done." else json.loads(text)

    for user in (clerk, boss, rival):
        assert outcome(over_mcp, user) == outcome(over_rest, user)


def test_the_class_is_untouched_and_outright_denials_are_unlisted(register, mcp, boss):
    before = dict(vars(api.TicketViewSet))
    register(api.TicketViewSet)
    assert "close_ticket" not in listed(mcp) and "destroy_ticket" in listed(mcp)
    mcp.user = None
    assert listed(mcp) == {}
    mcp.user = boss
    assert "close_ticket" in listed(mcp) and dict(vars(api.TicketViewSet)) == before


def test_each_action_has_its_own_arguments_hints_and_output(register, mcp, boss):
    register(api.TicketViewSet)
    mcp.user = boss
    tools = {name.removesuffix("_ticket"): tool for name, tool in listed(mcp).items()}
    fields = {"title", "priority", "due", "project", "tags", "attachment"}
    filters = {"closed", "due_after", "ids", "page", "priority", "search"}
    assert {name: set(tool.input_schema["properties"]) for name, tool in tools.items()} == {
        "retrieve": {"id", "only"},
        "destroy": {"id"},
        "request_upload": {"name"},
        "close": {"id", "only"},
        **{key: {"id", "only", "expect", *fields} for key in ["update", "partial_update"]},
        **{key: {*filters, "only"} for key in ["list", "urgent"]},
        "create": {"only", *fields},
        "rename": {"id", "only", "prefix"},
    }
    create = tools["create"].input_schema["properties"]
    assert create["title"] == {"type": "string", "description": "One line.", "maxLength": 60}
    assert (create["priority"]["enum"], create["priority"]["description"]) == (
        [1, 2],
        "(1 = Can wait; 2 = Urgent)",
    )
    assert create["project"]["type"] == ["integer", "string", "null"] and create["tags"]["items"][
        "type"
    ] == ["integer", "string"]
    assert tools["partial_update"].input_schema["required"] == ["id"]
    promised = {name for name, tool in tools.items() if tool.output_schema}
    assert promised == {"list", "retrieve", "create", "update", "partial_update"}
    assert tools["list"].description.startswith("List tickets.\n\nThe team's tickets.\n\nCodes:")
    assert [name for name in tools if "The team's" in tools[name].description] == ["list"]
    assert tools["close"].description == "Close a ticket."
    assert (
        tools["urgent"].annotations.read_only_hint and tools["destroy"].annotations.destructive_hint
    )
    assert tools["create"].annotations.destructive_hint is False


@pytest.mark.parametrize(
    "paginator",
    [
        api.Pairs,
        type("P", (pagination.LimitOffsetPagination,), {"default_limit": 2}),
        type("P", (pagination.CursorPagination,), {"page_size": 2, "ordering": "id"}),
    ],
)
@pytest.mark.parametrize("tool", ["list_ticket", "urgent_ticket"])
def test_a_page_gives_the_arguments_for_the_next(register, mcp, clerk, paginator, tool):
    register(type("Paged", (api.TicketViewSet,), {"pagination_class": paginator}))
    ids = [
        Ticket.objects.create(team="red", owner=clerk, title="a & b", priority=2).pk
        for _ in range(6)
    ]
    seen, arguments = [], {"search": "&", "closed": False, "ids": ids[:5]}
    while arguments is not None:
        page = value(mcp.call_tool(tool, arguments))
        seen, arguments = seen + [row["id"] for row in page["results"]], page["next"]
    assert seen == ids[:5] and len(value(mcp.call_tool(tool, page["previous"]))["results"]) == 2


def test_an_unpaginated_list_obeys_the_row_limit(register, mcp, configure):
    register(api.TagViewSet)
    configure(MAX_ROWS=1)
    Tag.objects.create(name="a")
    assert value(mcp.call_tool("list_tag")) == [{"name": "a"}]
    Tag.objects.create(name="b")
    assert "more than 1 rows" in text_of(mcp.call_tool("list_tag"))


def test_a_custom_lookup_field_can_also_be_changed(register, mcp):
    register(api.TagViewSet)
    Tag.objects.create(name="old")
    assert value(mcp.call_tool("update_tag", name="old")) == {"name": "old"}
    assert value(mcp.call_tool("update_tag", name="old", new_name="new")) == {"name": "new"}
    assert "name: Field required" in text_of(mcp.call_tool("retrieve_tag"))


def test_url_kwargs_may_be_an_iterator(register, mcp):
    unrouted = type("Unrouted", (api.ProjectTicketViewSet,), {})
    register(unrouted, "item", ["list", "retrieve"], url_kwargs=iter(["project_pk"]))
    required = [tool.input_schema["required"] for tool in mcp.list_tools()]
    assert list(map(sorted, required)) == [["project_pk"], ["id", "project_pk"]]


@pytest.mark.parametrize("routed", [True, False])
def test_a_nested_routes_variables_are_arguments(register, mcp, clerk, routed):
    if routed:
        register(api.ProjectTicketViewSet, "item")
    else:
        register(
            type("Unrouted", (api.ProjectTicketViewSet,), {}), "item", url_kwargs=["project_pk"]
        )
    mine, other = Project.objects.create(lead=clerk), Project.objects.create()
    ticket = Ticket.objects.create(team="red", owner=clerk, project=mine, title="In")
    assert set(listed(mcp)["list_item"].input_schema["properties"]) == {
        "project_pk",
        "closed",
        "only",
    }
    assert value(mcp.call_tool("retrieve_item", project_pk=mine.pk, id=ticket.pk))["title"] == "In"
    assert "permission" in text_of(mcp.call_tool("list_item", project_pk=other.pk))


def test_files_go_in_as_base64_and_come_back_as_urls(register, mcp):
    register(api.TicketViewSet)
    file = {"name": "../a.txt", "content": base64.encodebytes(b"x" * 100).decode()}
    created = value(mcp.call_tool("create_ticket", title="F", due=None, attachment=file))
    assert created["attachment"].startswith("http://127.0.0.1/media/a")
    assert Ticket.objects.get().attachment.read() == b"x" * 100
    refused = mcp.call_tool("create_ticket", title="F", attachment={"name": "a", "content": "!"})
    assert "attachment: A file is an object" in text_of(refused)


def test_options_for_each_action(register, mcp):
    class Brief(serializers.ModelSerializer):
        class Meta:
            model, fields = Ticket, ["title"]

    create = {
        "name": "open",
        "description": "Open.",
        "confirm": True,
        "annotations": Hint.OPEN_WORLD,
    }
    actions = {
        "create": create,
        "list": {"serializer": Brief},
        "destroy": {"permission": "desk.add_tag"},
    }
    register(api.TicketViewSet, "case", actions)
    assert list(listed(mcp)) == ["list_case", "open", "request_upload"]
    assert listed(mcp)["open"].description == "Open."
    mcp.answers = [True]
    mcp.call_tool("open", title="One")
    assert value(mcp.call_tool("list_case"))["results"] == [{"title": "One"}]
    with pytest.raises(ImproperlyConfigured, match="no action 'lst'"):
        register(api.TicketViewSet, "x", ["lst"])


class Plain(viewsets.ViewSet):
    versioning_class = type("V", (versioning.QueryParameterVersioning,), {"default_version": "v1"})

    def list(self, request):
        return Response({"version": request.version, "method": request.method})

    def create(self, request):
        body = api.RenameSerializer(data=request.data)
        Note.objects.create()
        return Response(body.errors, 400) if not body.is_valid() else Response(body.data, 201)

    @method_decorator(cache_page(60))
    def retrieve(self, request, pk):
        return Response(pk)

    @action(detail=False, methods=["get", "post"])
    def echo(self, request):
        return Response({"got": request.data})

    @echo.mapping.delete
    def forget(self, request):
        return HttpResponse("a,b", content_type="text/csv")

    @action(
        detail=False,
        throttle_classes=[type("T", (throttling.UserRateThrottle,), {"rate": "1/day"})],
    )
    def rare(self, request):
        return Response(status=204)


def test_a_plain_viewset_with_versions_throttles_and_several_methods(register, mcp, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    register(Plain, "p")
    register(Plain, "p2", ["list"], version="v2")
    assert list(listed(mcp)) == [
        *("create_p", "echo_p_get", "echo_p_post", "forget_p"),
        *("list_p", "list_p2", "rare_p", "retrieve_p"),
    ]
    assert value(mcp.call_tool("list_p")) == {"version": "v1", "method": "GET"}
    assert value(mcp.call_tool("list_p2"))["version"] == "v2"
    assert value(mcp.call_tool("echo_p_post", any=1)) == {"got": {"any": 1}}
    assert text_of(mcp.call_tool("forget_p")) == "a,b"
    assert [value(mcp.call_tool("retrieve_p", id=id)) for id in (1, 2, 1)] == ["1", "2", "1"]
    assert text_of(mcp.call_tool("rare_p")) == "The API answered with no content."
    assert "throttled" in text_of(mcp.call_tool("rare_p"))
    assert text_of(mcp.call_tool("create_p")) == "prefix: This field is required."
    assert not Note.objects.exists()


def test_a_serializer_chosen_by_user_takes_its_own_fields_and_promises_no_output(
    register, mcp, boss
):
    class Full(api.TicketSerializer):
        closed = serializers.BooleanField()

    class ByUser(api.TicketViewSet):
        def get_serializer_class(self):
            return Full if self.request.user.is_staff else api.TicketSerializer

    register(ByUser)
    assert listed(mcp)["create_ticket"].output_schema is None
    assert "Unknown argument" in text_of(mcp.call_tool("create_ticket", title="T", closed=True))
    mcp.user = boss
    assert value(mcp.call_tool("create_ticket", title="T", closed=True))["closed"]


def test_an_action_under_a_decorator_of_the_sites_promises_no_output(register, mcp):
    def with_a_key(view):
        @wraps(view)
        def wrapper(*args, **kwargs):
            response = view(*args, **kwargs)
            response.data["id"] = f"T-{response.data['id']}"
            return response

        return wrapper

    @extend_schema_view(retrieve=extend_schema(summary="One ticket"))
    @method_decorator(with_a_key, name="create")
    class Keyed(api.TicketViewSet):
        pass

    register(Keyed)
    assert value(mcp.call_tool("create_ticket", title="T"))["id"].startswith("T-")
    tools = listed(mcp)
    assert tools["create_ticket"].output_schema is None and tools["retrieve_ticket"].output_schema


def test_a_viewset_that_cannot_be_described_fails_a_check_and_hides_nothing_else(
    declare, mcp_client
):
    class Needy(mixins.CreateModelMixin, viewsets.GenericViewSet):
        def get_serializer_class(self):
            return self.request.user.profile.serializer

    class Opaque(viewsets.ReadOnlyModelViewSet):
        filter_backends, filterset_fields = [api.DjangoFilterBackend], ["name"]
        serializer_class = api.RenameSerializer

        def get_queryset(self):
            return self.request.user.things

    register_viewset(Needy, "needy")
    register_viewset(Opaque, "opaque", ["list"])
    register_viewset(Plain, "plain", ["echo:post"])
    needy, opaque, plain = checks.run_checks(tags=["mcp_tools"])
    assert (needy.id, opaque.id, plain.id) == ("mcp_tools.E005", "mcp_tools.E005", "mcp_tools.W008")
    assert "Needy.create" in needy.hint and "swagger_fake_view" in needy.hint
    assert "objects.none()" in opaque.hint
    assert set(mcp_tools.registry.tools) - set(listed(mcp_client)) == {
        "create_needy",
        "list_opaque",
        "delete_notes",
    }


def test_a_serializer_is_a_hand_written_tools_argument(registry, mcp, clerk):
    @registry.tool
    def open_ticket(data: api.TicketSerializer, ctx: Context):
        return data.save(team="red").owner.email

    @registry.tool
    async def check_tag(times: int, tag: api.TagSerializer):
        return tag.validated_data["name"] * times

    assert listed(mcp)["open_ticket"].input_schema["required"] == ["title"]
    assert text_of(mcp.call_tool("open_ticket", title="Hi", priority=None)) == clerk.email
    assert text_of(mcp.call_tool("open_ticket", title="Hi", project=404)).startswith(
        "project: Invalid pk"
    )
    assert "'team': Unknown argument" in text_of(mcp.call_tool("open_ticket", title="Hi", team="x"))
    assert text_of(mcp.call_tool("check_tag", times=2, tag={"name": "a"})) == "aa"
