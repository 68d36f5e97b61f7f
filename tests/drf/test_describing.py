"""What is published for viewsets as large projects build them."""

import functools
import logging
from contextvars import ContextVar

import pytest
from django.core import checks
from django.urls import include, path, re_path
from django.utils.functional import cached_property
from django_filters.rest_framework import DjangoFilterBackend
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import permissions, routers, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.response import Response

from mcp_tools.drf import register_viewset
from mcp_tools.testing import MCPError
from tests.drf.test_hand_written import Notes, NoteSerializer
from tests.drf.test_viewsets import listed, value
from tests.site.desk import api
from tests.site.desk.models import Note, Project, Ticket
from tests.support.http import text_of
from tests.test_checks import urls


def colour_of(default=None, request=None):
    return request.query_params.get("colour", default)


class Indirect(viewsets.ViewSet):
    def initialize_request(self, req, *args, **kwargs):
        wrapped = super().initialize_request(req, *args, **kwargs)
        self.brief = wrapped.query_params.get("brief")
        return wrapped

    @cached_property
    def size(self):
        return self.request.query_params.get("size")

    @functools.cached_property
    def shape(self):
        query = self.request.query_params
        return query.get("shape")

    def weight_in(self, asked):
        return asked.GET.get("weight")

    @action(detail=False, methods=["get", "post"])
    def show(self, req):
        found = [self.brief, self.size, self.shape, colour_of(request=req), self.weight_in(req)]
        return Response([*found, req.query_params["age"]])


@pytest.mark.parametrize("tool", ["show_it_get", "show_it_post"])
def test_a_parameter_that_is_read_indirectly_is_an_argument(registry, mcp, tool):
    register_viewset(Indirect, "it", registry=registry)
    names = ["brief", "size", "shape", "colour", "weight", "age"]
    assert listed(mcp)[tool].input_schema["properties"].keys() - {"only"} == {*names}
    assert value(mcp.call_tool(tool, {name: name for name in names})) == names
    assert "'aeg': Unknown argument" in text_of(mcp.call_tool(tool, aeg="1"))


def test_a_request_that_cannot_be_followed_leaves_the_body_open(registry, mcp):
    class Base(viewsets.ViewSet):
        def handle(self, request):
            return self.answer(request)

        def answer(self, request):
            return Response(request.data["word"])

    class Delegating(Base):
        def create(self, request):
            return Base.handle(self, request)

    register_viewset(Delegating, "it", registry=registry)
    assert value(mcp.call_tool("create_it", word="a")) == "a"


def test_a_key_read_by_hand_leaves_a_field_its_name(registry, mcp):
    class Suffixed(Notes):
        def perform_update(self, serializer):
            serializer.save(text=serializer.validated_data["text"] + self.request.GET["text"])

    register_viewset(Suffixed, actions=["partial_update"], registry=registry)
    for name in ("text", "new_text"):
        arguments = {"id": Note.objects.create().pk, name: "a", "query_text": "b"}
        assert value(mcp.call_tool("partial_update_note", arguments)) == {"text": "ab"}


def test_options_declare_parameters(registry, mcp):
    class Hidden(viewsets.ViewSet):
        def create(self, request):
            return Response(request.META["QUERY_STRING"])

    options = {"parameters": [OpenApiParameter("dry", bool, description="Only try.")]}
    register_viewset(Hidden, "it", {"create": options}, registry=registry)
    published = {"dry": {"type": "boolean", "description": "Only try."}}
    assert listed(mcp)["create_it"].input_schema["properties"].items() >= published.items()
    assert value(mcp.call_tool("create_it", dry="yes")) == "dry=true"


@pytest.mark.parametrize(
    "route, prefix, kind",
    [
        (path, "<slug:project>/", "string"),
        (path, "<project>/", "string"),
        (re_path, "^(?P<project>[^/]+)/", "string"),
        (path, "<int:project>/", "integer"),
    ],
)
def test_a_url_variable_has_the_type_of_its_route(registry, mcp, settings, route, prefix, kind):
    nested = type("Nested", (api.TicketViewSet,), {})
    (router := routers.SimpleRouter()).register("tickets", nested)
    settings.ROOT_URLCONF = urls(route(prefix, include(router.urls)))
    register_viewset(nested, actions=["retrieve"], registry=registry)
    published = listed(mcp)["retrieve_ticket"].input_schema["properties"]
    assert (published["project"]["type"], published["id"]["type"]) == (kind, "integer")


def test_only_a_docstring_about_these_rows_describes_them(registry, mcp):
    class Exporting:
        """Adds bulk updates."""

        def list(self, request):
            """Overrides the stock method."""
            return super().list(request)

        @action(detail=False)
        def export(self, request):
            """Export the rows."""

    class Base(viewsets.ModelViewSet):
        """The base of our API."""

    class Mixed(Exporting, Base):
        queryset, serializer_class = Note.objects.all(), NoteSerializer

    register_viewset(Mixed, actions=["list", "export"], registry=registry)
    register_viewset(type("Heir", (api.TicketViewSet,), {}), actions=["list"], registry=registry)
    assert {name: tool.description for name, tool in listed(mcp).items()} == {
        "export_note": "Export the rows.",
        "list_note": "List notes.",
        "list_ticket": "List tickets.\n\nThe team's tickets."
        "\n\nCodes: priority (1 = Can wait; 2 = Urgent).",
    }


def test_a_projects_own_auto_schema_gets_a_real_serializer(registry, mcp):
    class Own(AutoSchema):
        def get_request_serializer(self):
            serializer = super().get_request_serializer()
            assert serializer.fields
            if self.view.action == "rename":
                return api.RenameSerializer
            return type("Writable", (type(serializer),), {})()

        def get_response_serializers(self):
            return type(super().get_response_serializers())(many=True)

    class Described(Notes):
        schema = Own()

        @action(detail=False, methods=["post"])
        def rename(self, request): ...

        @action(detail=False, methods=["post"])
        def ping(self, request): ...

        @extend_schema(request=api.TagSerializer)
        @action(detail=False, methods=["post"])
        def tag(self, request): ...

    register_viewset(Described, actions=["create", "rename", "ping", "tag"], registry=registry)
    assert {name: [*tool.input_schema["properties"]] for name, tool in listed(mcp).items()} == {
        "create_note": ["text", "only"],
        "ping_note": ["only"],
        "rename_note": ["prefix", "only"],
        "tag_note": ["name", "only"],
    }
    assert value(mcp.call_tool("create_note", text="a")) == {"text": "a"}


def test_a_filter_backend_that_needs_a_tenant_hides_no_tool(declare, mcp_client, clerk, caplog):
    class PerTeam(DjangoFilterBackend):
        def get_filterset_class(self, view, queryset=None):
            assert view.request.user.pk == clerk.pk
            return super().get_filterset_class(view, queryset)

    class Undescribed:
        def filter_queryset(self, request, queryset, view):
            return queryset.filter(text__contains=request.GET.get(self.key, ""))

        key = "has"

    class Teamed(Notes):
        filter_backends, filterset_fields = [PerTeam, Undescribed], ["text"]

    register_viewset(Teamed, "memo", ["list"])
    Note.objects.bulk_create([Note(text="ab"), Note(text="cd")])
    mcp_client.user = clerk
    assert checks.run_checks(tags=["mcp_tools"]) == []
    assert listed(mcp_client)["list_memo"].input_schema["properties"].keys() == {
        "only",
        "page",
        "text",
    }
    assert "The parameters of Undescribed are not published" in caplog.text
    for arguments in ({"text": "cd"}, {"has": "c"}):
        assert value(mcp_client.call_tool("list_memo", arguments))["results"] == [{"text": "cd"}]


class Leads(permissions.BasePermission):
    def has_permission(self, request, view):
        return request.user.project_set.exists()


def test_code_that_runs_after_the_permissions_does_not_get_a_tool_listed(registry, mcp, clerk):
    class Restricted(viewsets.ReadOnlyModelViewSet):
        queryset, serializer_class = Ticket.objects.all(), api.TicketSerializer
        permission_classes = [Leads]

        def dispatch(self, request, *args, **kwargs):
            logger = logging.getLogger(self.__class__.__name__)
            try:
                return super().dispatch(request, *args, **kwargs)
            finally:
                logger.debug("Done.")

        def initial(self, request, *args, **kwargs):
            """Narrow the rows."""
            super().initial(request, *args, **kwargs)
            self.queryset = self.queryset.filter(owner=request.user)

    register_viewset(Restricted, actions=["list"], registry=registry)
    assert listed(mcp) == {}
    Project.objects.create(lead=clerk)
    assert list(listed(mcp)) == ["list_ticket"]


@pytest.mark.parametrize("rule", ["leads", "view", "request", "current"])
def test_a_permission_is_asked_unless_it_may_need_what_initial_prepares(registry, mcp, rule):
    current = ContextVar("current", default=None)
    rules = {
        "leads": lambda request, view: request.user.project_set.exists(),
        "view": lambda request, view: view.team is not None,
        "request": lambda request, view: getattr(request, "team", None) is not None,
        "current": lambda request, view: current.get() is not None,
    }

    class Rule(permissions.BasePermission):
        def has_permission(self, request, view):
            return rules[rule](request, view)

    class Prepared(Notes):
        permission_classes, team = [Rule], None

        def initial(self, request, *args, **kwargs):
            self.team = request.user.team
            request.team = kwargs.get("team", "red")
            super().initial(request, *args, **kwargs)

    class Activated(Prepared):
        def initial(self, request, *args, **kwargs):
            self.token = current.set(request.user.team)
            super().initial(request, *args, **kwargs)

    viewset = Activated if rule == "current" else Prepared
    register_viewset(viewset, actions=["list"], registry=registry)
    if rule == "leads":
        assert listed(mcp) == {}
    else:
        assert list(listed(mcp)) == ["list_note"] and value(mcp.call_tool("list_note"))


class ForStaff(Notes):
    permission_classes = [permissions.IsAdminUser]


class OpenedInInitial(ForStaff):
    def initial(self, request, *args, **kwargs):
        if self.action == "list":
            self.permission_classes = [permissions.IsAuthenticated]
        super().initial(request, *args, **kwargs)


class OpenedInDispatch(ForStaff):
    def dispatch(self, request, *args, **kwargs):
        self.permission_classes = []
        return super().dispatch(request, *args, **kwargs)


class CheckedSometimes(ForStaff):
    def check_permissions(self, request):
        if self.action != "list":
            super().check_permissions(request)


class ReturnsUnchecked(ForStaff):
    def check_permissions(self, request):
        if self.action == "list":
            return
        super().check_permissions(request)


class OpenedByGetter(ForStaff):
    def get_permissions(self):
        return []


class OpenedByProperty(ForStaff):
    permission_classes = property(lambda self: [])


class OpenedInInit(ForStaff):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.permission_classes = []


@pytest.mark.parametrize(
    "viewset",
    [
        OpenedInInitial,
        OpenedInDispatch,
        CheckedSometimes,
        ReturnsUnchecked,
        OpenedByGetter,
        OpenedByProperty,
        OpenedInInit,
    ],
)
def test_permission_classes_that_the_view_sets_aside_do_not_hide_its_tool(registry, mcp, viewset):
    register_viewset(viewset, actions=["list"], registry=registry)
    assert list(listed(mcp)) == ["list_note"] and value(mcp.call_tool("list_note"))["count"] == 0


def test_a_view_that_sets_its_permissions_aside_still_refuses_other_actions(registry, mcp):
    register_viewset(CheckedSometimes, actions=["retrieve"], registry=registry)
    assert listed(mcp) == {}
    with pytest.raises(MCPError, match="Unknown tool"):
        mcp.call_tool("retrieve_note", id=Note.objects.create().pk)


class CheckedFurther(ForStaff):
    def check_permissions(self, request):
        self.note_down(request)
        super().check_permissions(request)

    def note_down(self, request): ...


@pytest.mark.parametrize("viewset", [ForStaff, CheckedFurther])
def test_permission_classes_that_always_apply_hide_the_tool(registry, mcp, boss, viewset):
    register_viewset(viewset, actions=["list"], registry=registry)
    assert listed(mcp) == {}
    mcp.user = boss
    assert list(listed(mcp)) == ["list_note"]


def test_an_actions_own_permission_classes_decide_its_listing(registry, mcp):
    class Mixed(ForStaff):
        @action(detail=False, permission_classes=[permissions.IsAuthenticated])
        def count(self, request):
            return Response(0)

    register_viewset(Mixed, actions=["list", "count"], registry=registry)
    assert list(listed(mcp)) == ["count_note"]


def test_choices_from_the_database_are_not_published(registry, mcp):
    class Live(api.TicketSerializer):
        def get_fields(self):
            names = Project.objects.values_list("name", flat=True)
            return super().get_fields() | {"title": serializers.ChoiceField(list(names))}

    Project.objects.create(name="Merger")
    viewset = type("Tickets", (api.TicketViewSet,), {"serializer_class": Live})
    register_viewset(viewset, actions=["create"], registry=registry)
    schema = listed(mcp)["create_ticket"].input_schema
    assert "Merger" not in str(schema) and schema["properties"]["priority"]["enum"] == [1, 2]
    Project.objects.create(name="Later")
    assert value(mcp.call_tool("create_ticket", title="Later"))["title"] == "Later"
    assert "not a valid choice" in text_of(mcp.call_tool("create_ticket", title="Never"))
