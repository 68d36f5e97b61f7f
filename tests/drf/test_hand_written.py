"""Viewsets as people write them: reading the request by hand, and paging through helpers."""

import pytest
from django.utils.decorators import method_decorator
from django.views.decorators.cache import cache_page
from django.views.decorators.vary import vary_on_cookie, vary_on_headers
from drf_spectacular.utils import extend_schema
from rest_framework import parsers, permissions, routers, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.response import Response

from mcp_tools.drf import register_viewset
from tests.drf.test_viewsets import listed, value
from tests.site.desk import api
from tests.site.desk.models import Note, Project
from tests.support.http import text_of
from tests.test_checks import urls

FILE = {"name": "a.txt", "content": "YQ=="}
BINARY = {"type": "object", "properties": {"file": {"type": "string", "format": "binary"}}}


class NoteSerializer(serializers.ModelSerializer):
    class Meta:
        model = Note
        fields = ["text"]


class Uploads(serializers.Serializer):
    files = serializers.ListField(child=serializers.FileField())


class Notes(viewsets.ModelViewSet):
    queryset = Note.objects.order_by("id")
    serializer_class = NoteSerializer
    pagination_class = api.Pairs


def checked(serializer):
    serializer.is_valid(raise_exception=True)
    return Response(serializer.data)


def posted(**options):
    return action(detail=False, methods=["post"], **options)


class ByHand(Notes):
    @posted()
    def bulk(self, request):
        return checked(self.get_serializer(data=request.data, many=True))

    @posted()
    def dotted(self, request):
        return checked(api.RenameSerializer(data=request.data))

    @posted()
    def local(self, request):
        chosen = api.RenameSerializer
        return checked(chosen(data=request.data))

    @posted()
    def helped(self, request):
        return self.help()

    def help(self):
        return checked(self.get_serializer(data=self.request.data))

    @posted()
    def more(self, request):
        checked(api.RenameSerializer(data=request.data))
        return Response(request.data.get("notify"))

    def create(self, request):
        return checked(api.RenameSerializer(data=request.data))

    def destroy(self, request, pk):
        return Response(request.data["reason"])

    @action(detail=False)
    def find(self, request):
        return Response([request.query_params["q"], request.GET.getlist("tag")])

    @action(detail=True, url_path=r"lines/(?P<line>\d+)")
    def line(self, request, pk, line):
        return Response([pk, line])

    @posted(parser_classes=[parsers.MultiPartParser])
    def upload(self, request):
        return Response(request.FILES["file"].read().decode())

    @posted(parser_classes=[parsers.MultiPartParser], serializer_class=Uploads)
    def uploads(self, request):
        return Response([file.name for file in request.data.getlist("files")])

    @extend_schema(request={"multipart/form-data": BINARY})
    @posted(parser_classes=[parsers.MultiPartParser])
    def declared(self, request):
        return Response([file.name for file in request.FILES.values()])


@pytest.mark.parametrize(
    "name, arguments, expected",
    [
        ("bulk", {"data": [{"text": "a"}]}, [{"text": "a"}]),
        ("dotted", {"prefix": "a"}, {"prefix": "a"}),
        ("helped", {"text": "a"}, {"text": "a"}),
        ("more", {"prefix": "a", "notify": True}, True),
        ("create", {"prefix": "a"}, {"prefix": "a"}),
        ("destroy", {"id": 1, "reason": "old"}, "old"),
        ("find", {"q": "a", "tag": ["b", "c"]}, ["a", ["b", "c"]]),
        ("line", {"id": 1, "line": 2}, ["1", "2"]),
        ("upload", {"file": FILE}, "a"),
        ("uploads", {"files": [FILE, FILE]}, ["a.txt", "a.txt"]),
        ("declared", {"file": FILE}, ["a.txt"]),
    ],
)
def test_what_the_code_reads_is_what_the_tool_takes(registry, mcp, name, arguments, expected):
    register_viewset(ByHand, actions={name: {"name": "it"}}, registry=registry)
    assert listed(mcp)["it"].input_schema["properties"].keys() - {"only"} == arguments.keys()
    assert value(mcp.call_tool("it", arguments)) == expected


def test_a_body_that_cannot_be_worked_out_is_open(registry, mcp):
    register_viewset(ByHand, actions=["local"], registry=registry)
    assert value(mcp.call_tool("local_note", prefix="a")) == {"prefix": "a"}


class Paged(Notes):
    def page(self):
        rows = self.paginate_queryset(self.get_queryset())
        return self.get_paginated_response(NoteSerializer(rows, many=True).data)

    @action(detail=False)
    def helped(self, request):
        return self.page()

    @action(detail=False)
    def borrowed(self, request):
        return self.list(request)

    @posted()
    def search(self, request):
        return self.page()

    @action(detail=False)
    def own(self, request):
        pages = api.Pairs()
        rows = pages.paginate_queryset(self.get_queryset(), request)
        return pages.get_paginated_response(NoteSerializer(rows, many=True).data)


@pytest.mark.parametrize("name", ["helped", "borrowed", "search", "own"])
def test_the_next_page_can_always_be_reached(registry, mcp, name):
    Note.objects.bulk_create(Note(text=text) for text in "abc")
    register_viewset(Paged, actions={name: {"name": "it"}}, registry=registry)
    assert value(mcp.call_tool("it", value(mcp.call_tool("it"))["next"]))["results"] == [
        {"text": "c"}
    ]


def test_a_view_that_may_not_page_promises_no_page(registry, mcp):
    class Whole(Notes):
        def paginate_queryset(self, queryset):
            return None if self.request.user.is_active else super().paginate_queryset(queryset)

    register_viewset(Whole, actions=["list"], registry=registry)
    assert listed(mcp)["list_note"].output_schema is None
    assert value(mcp.call_tool("list_note")) == []


def test_a_serializer_that_needs_a_user_is_described_without_its_output(registry, mcp):
    class Own(api.TicketSerializer):
        def get_fields(self):
            fields = super().get_fields()
            fields["project"].queryset = Project.objects.filter(lead=self.context["request"].user)
            return fields

    viewset = type("Tickets", (api.TicketViewSet,), {"serializer_class": Own})
    register_viewset(viewset, actions=["create"], registry=registry)
    assert listed(mcp)["create_ticket"].output_schema is None
    foreign = Project.objects.create()
    assert "Invalid pk" in text_of(mcp.call_tool("create_ticket", title="T", project=foreign.pk))


def test_a_permission_that_depends_on_the_call_hides_nothing_and_listing_keeps_nothing(
    registry, mcp
):
    class SaysPlease(permissions.BasePermission):
        def has_permission(self, request, view):
            return request.data.get("text") == "please"

    class WasSetUp(permissions.BasePermission):
        def has_permission(self, request, view):
            return view.visit is not None

    class Logged(Notes):
        permission_classes, visit = [WasSetUp], None

        def initial(self, request, *args, **kwargs):
            self.visit = Note.objects.create()
            super().initial(request, *args, **kwargs)

    polite = type("Polite", (Notes,), {"permission_classes": [SaysPlease]})
    register_viewset(polite, actions=["create"], registry=registry)
    register_viewset(Logged, actions=["list"], registry=registry)
    assert list(listed(mcp)) == ["create_note", "list_note"] and not Note.objects.exists()
    assert mcp.call_tool("list_note").structured_content["count"] == 1
    denied = [mcp.call_tool("create_note", text=text).is_error for text in ("now", "please")]
    assert denied == [True, False]


@pytest.mark.parametrize("vary", [vary_on_cookie, vary_on_headers("Authorization")])
def test_a_page_cached_for_each_user_is_not_shared(registry, mcp, clerk, boss, vary):
    class Me(viewsets.ViewSet):
        @method_decorator([cache_page(60), vary])
        def list(self, request):
            return Response(request.user.email)

    register_viewset(Me, "me", registry=registry)
    for mcp.user in (boss, clerk):
        assert value(mcp.call_tool("list_me")) == mcp.user.email


def test_a_lookup_must_fit_its_route(registry, mcp, settings):
    class Reports(viewsets.ViewSet):
        lookup_value_regex = r"\d+"

        def retrieve(self, request, pk):
            return Response(pk)

    (router := routers.SimpleRouter()).register("reports", Reports, "report")
    settings.ROOT_URLCONF = urls(*router.urls)
    register_viewset(Reports, "report", registry=registry)
    assert value(mcp.call_tool("retrieve_report", id=7)) == "7"
    assert "No URL of this API" in text_of(mcp.call_tool("retrieve_report", id="../7"))


def test_a_null_in_a_patch_is_never_dropped(registry, mcp):
    register_viewset(Notes, registry=registry)
    result = mcp.call_tool("partial_update_note", id=Note.objects.create().pk, text=None)
    assert text_of(result) == "text: This field may not be null."
