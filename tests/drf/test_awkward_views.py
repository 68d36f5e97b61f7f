"""Views and serializers that take their input in ways of their own."""

from collections import OrderedDict, UserDict

import pytest
from django.contrib.auth.models import Group
from django.urls import path, re_path
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import parsers, serializers, views, viewsets
from rest_framework.decorators import api_view
from rest_framework.response import Response

from tests.drf.test_viewsets import listed, value
from tests.drf.test_whole_api import Named
from tests.support.http import text_of

FILE = {"name": "a.txt", "content": "YWJj"}


def at(view, **initkwargs):
    return path("api/it/", view.as_view(**initkwargs), name="it")


class Reference(Named):
    def to_internal_value(self, data):
        return Group.objects.get(**data).name


class Nicknamed(Named):
    def to_internal_value(self, data):
        return {**super().to_internal_value(data), "nickname": data.get("nickname")}


class Setting(serializers.Serializer):
    class Value(serializers.Field):
        def get_value(self, dictionary):
            return dictionary

        def to_internal_value(self, data):
            return [data["code"], data["value"]]

    value = Value()


class Codes(serializers.ListSerializer):
    def to_internal_value(self, data):
        return [item["code"] for item in data]


class Member(serializers.Serializer):
    group = Reference(required=False)
    groups = Reference(many=True, required=False)
    friend = Nicknamed(required=False)
    setting = Setting(required=False)
    codes = Codes(child=Named(), required=False)

    def to_internal_value(self, data):
        return super().to_internal_value(dict(data))

    def validate(self, values):
        return {**values, "why": self.initial_data.get("why")}


class Join(views.APIView):
    input_class = Member

    def post(self, request):
        serializer = self.input_class(data=request.data)
        serializer.is_valid(raise_exception=True)
        return Response(serializer.validated_data)


def test_a_serializer_takes_the_keys_that_its_own_code_reads(serve, mcp):
    serve(at(Join))
    red = {"id": Group.objects.create(name="red").pk}
    friend = {"name": "a", "nickname": "b"}
    result = value(mcp.call_tool("post_it", group=red, groups=[red], friend=friend, why="c"))
    assert result == {"group": "red", "groups": ["red"], "friend": friend, "why": "c"}
    fields = listed(mcp)["post_it"].input_schema["properties"]
    assert "required" not in fields["group"] and fields["friend"]["required"] == ["name"]


@pytest.mark.parametrize("sent", [1, True, "1", {"a": [1]}])
def test_a_field_or_a_list_of_the_projects_own_gets_what_was_sent(serve, mcp, sent):
    serve(at(Join))
    row = {"code": "x", "value": sent}
    result = value(mcp.call_tool("post_it", setting=row, codes=[row]))
    assert result["codes"] == ["x"] and repr(result["setting"]["value"]) == repr(["x", sent])


@pytest.mark.parametrize("arguments", [{"gruop": {}}, {"friend": {"name": "a", "nick": "b"}}])
def test_a_misspelt_key_is_still_refused(serve, mcp, arguments):
    serve(at(Join))
    assert "Unknown argument" in text_of(mcp.call_tool("post_it", arguments))


def test_a_declared_list_of_which_the_view_reads_one_value_is_refused(serve, mcp):
    class Splitting(views.APIView):
        @extend_schema(parameters=[OpenApiParameter(name, str, many=True) for name in "ab"])
        def get(self, request):
            return Response([request.GET.get("a", "").split(","), request.GET.getlist("b")])

    serve(at(Splitting))
    assert "joined with commas" in text_of(mcp.call_tool("get_it", a=["x", "y"]))
    assert value(mcp.call_tool("get_it", a="x,y", b=["x", "y"])) == [["x", "y"]] * 2


def test_a_view_that_copies_its_query_gets_what_it_would_over_rest(serve, mcp, client):
    class Copying(views.APIView):
        permission_classes = []

        @extend_schema(parameters=[OpenApiParameter("a", str, many=True)])
        def get(self, request):
            query = request.GET
            by_key = {key: query[key] for key in query.keys()}  # noqa: SIM118
            copies = [kind(query) for kind in (dict, OrderedDict, OrderedDict, UserDict, dict)]
            keys = [query.keys(), query.keys() - {"b"}, list(reversed(query.keys()))]
            return Response([copies, {**query}, by_key, query.dict(), query["a"], keys])

    serve(at(Copying))
    over_rest = client.get("/api/it/?a=12&a=34", SERVER_NAME="localhost").json()
    assert value(mcp.call_tool("get_it", a=["12", "34"])) == over_rest
    assert over_rest[1:3] == [{"a": ["12", "34"]}, {"a": "34"}]


def test_a_view_that_reads_a_form_gets_one(serve, mcp):
    class Form(views.APIView):
        def post(self, request):
            return Response([request.POST["n"], request.POST["on"], request.POST.getlist("tags")])

    serve(at(Form))
    result = mcp.call_tool("post_it", n=1, on=True, tags=["a", "b"])
    assert value(result) == ["1", "true", ["a", "b"]]


def test_a_body_that_nothing_describes_may_be_an_object_or_a_list(serve, mcp):
    class Raw(views.APIView):
        def post(self, request):
            return Response({"sent": request.body.decode()})

    serve(at(Raw))
    assert value(mcp.call_tool("post_it", a=1)) == {"sent": '{"a":1}'}
    assert value(mcp.call_tool("post_it", body_as_list=[{"a": 1}])) == {"sent": '[{"a":1}]'}
    assert "a: It cannot be sent" in text_of(mcp.call_tool("post_it", body_as_list=[], a=1))


@pytest.mark.parametrize("parser", [parsers.MultiPartParser, parsers.FileUploadParser])
def test_a_file_may_be_read_from_the_data(serve, mcp, parser):
    class Upload(views.APIView):
        def put(self, request):
            return Response([request.data["file"].read().decode(), request.data.get("note")])

    serve(at(Upload, parser_classes=[parser]))
    assert value(mcp.call_tool("put_it", file=FILE, note="hi")) == ["abc", "hi"]


@api_view()
def echo(request, **kwargs):
    return Response({"port": request.get_port(), **kwargs})


def test_an_optional_part_of_a_url_is_an_optional_argument(serve, mcp):
    serve(re_path(r"^api/news/(?:(?P<year>\d{4})/)?$", echo, name="news"))
    assert value(mcp.call_tool("get_news")) == {"port": "80"}
    assert value(mcp.call_tool("get_news", year=2020)) == {"port": "80", "year": "2020"}


def test_a_call_without_http_has_the_port_of_its_scheme(serve, mcp, settings):
    settings.SECURE_SSL_REDIRECT = True
    serve(path("api/it/", echo, name="it"))
    assert value(mcp.call_tool("get_it")) == {"port": "443"}


def test_a_url_that_cannot_be_made_is_warned_of(serve, registry):
    serve(re_path(r"^api/(?:x|y)/$", echo), re_path(r"^api/(?P<kind>a|b)/$", echo, name="kind"))
    assert set(registry.tools) == {"get_kind"}
    assert ["cannot reverse" in reason for reason in registry.left_out.values()] == [True]


def test_a_viewset_with_only_a_model_is_named_after_it(serve, mcp):
    class Groups(viewsets.GenericViewSet):
        model = Group

        def listing(self, request):
            return Response([])

    serve(path("api/groups/", Groups.as_view({"get": "listing"}), name="index"))
    assert listed(mcp)["listing_group"].description == "Listing (group)."
