"""register_api()."""

import pytest
from django.conf.urls.i18n import i18n_patterns
from django.contrib.auth.models import Group
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError
from django.http import HttpResponse
from django.urls import include, path, re_path
from django.views.decorators.cache import never_cache
from drf_spectacular.utils import extend_schema
from drf_spectacular.views import SpectacularAPIView
from rest_framework import generics, routers, serializers, views, viewsets
from rest_framework.decorators import api_view
from rest_framework.response import Response

import mcp_tools
from mcp_tools.drf import register_api, register_viewset
from mcp_tools.testing import MCPError
from tests.drf.test_viewsets import listed, value
from tests.site.desk.models import Tag
from tests.support.http import text_of


class Named(serializers.Serializer):
    name = serializers.CharField()


class Row(serializers.ModelSerializer):
    class Meta:
        model, fields = Tag, ["id", "name"]


class Key(serializers.Serializer):
    id = serializers.IntegerField()


class Tags(viewsets.ReadOnlyModelViewSet):
    queryset, serializer_class = Tag.objects.order_by("pk"), Row

    def bulk_update(self, request):
        Key(data=request.data, many=True).is_valid(raise_exception=True)
        for row in request.data:
            serializer = self.get_serializer(Tag.objects.get(pk=row["id"]), data=row)
            serializer.is_valid(raise_exception=True)
            serializer.save()
        return Response(status=204)


class BulkRouter(routers.DefaultRouter):
    first, *others = routers.DefaultRouter.routes
    routes = [first._replace(mapping={**first.mapping, "put": "bulk_update"}), *others]


class Labels(generics.ListCreateAPIView):
    queryset, serializer_class = Tag.objects.order_by("pk"), Row


class Label(generics.RetrieveUpdateDestroyAPIView):
    queryset, serializer_class = Tag.objects.all(), Row


class Greeting(views.APIView):
    """Greets people."""

    word = "Hello"

    def get(self, request, **kwargs):
        return Response([self.word, *kwargs.values()])

    @extend_schema(request=Named, summary="Greet by name.")
    def post(self, request):
        return Response(f"{self.word}, {request.data['name']}")


@api_view(["POST"])
def shout(request):
    """Say it louder."""
    return Response(request.data["text"].upper() + request.query_params.get("end", ""))


def routed(viewset, basename):
    (router := BulkRouter()).register("tags", viewset, basename)
    for pattern in router.urls:
        pattern.callback = never_cache(pattern.callback)
    return include(router.urls)


@pytest.fixture
def site(site):
    site(
        path("api/", routed(Tags, "tag")),
        path("api/labels/", Labels.as_view(), name="labels"),
        path("api/labels/<int:pk>/", Label.as_view(), name="label"),
        path("api/greeting/", Greeting.as_view(word="Hi"), name="say-hi"),
        re_path(r"^api/shout/?$", shout),
        path("api/schema/", SpectacularAPIView.as_view()),
        path("api/page/", lambda request: HttpResponse()),
        path("api-old/greeting/", Greeting.as_view(), name="old"),
    )
    return site


READS = {"list_tag", "retrieve_tag", "get_labels", "get_label", "get_say_hi"}
WRITES = {"bulk_update_tag", "post_labels", "put_label", "patch_label", "delete_label"}
WRITES |= {"post_say_hi", "post_api_shout"}


@pytest.mark.parametrize("prefix", ["api/", "/api/", "api"])
def test_every_view_under_the_prefix_is_a_tool_and_writes_start_off(site, registry, mcp, prefix):
    register_api(prefix, registry=registry)
    assert set(registry.tools) == READS | WRITES and set(listed(mcp)) == READS
    with pytest.raises(MCPError, match="Unknown tool"):
        mcp.call_tool("post_labels", name="a")


def test_each_kind_of_view_can_be_called(site, registry, mcp):
    register_api("api/", writes=True, registry=registry)
    id = value(mcp.call_tool("post_labels", name="a"))["id"]
    assert value(mcp.call_tool("patch_label", id=id, name="b")) == {"id": id, "name": "b"}
    assert text_of(mcp.call_tool("bulk_update_tag", data=[{"id": id, "name": "c"}])) == "Done."
    rows = [{"id": id, "name": "c"}]
    assert value(mcp.call_tool("get_labels")) == value(mcp.call_tool("list_tag")) == rows
    assert text_of(mcp.call_tool("delete_label", id=id)) == "Done." and not Tag.objects.exists()
    assert value(mcp.call_tool("get_say_hi")) == ["Hi"]
    assert value(mcp.call_tool("post_say_hi", name="Ann")) == "Hi, Ann"
    assert value(mcp.call_tool("post_api_shout", text="a", end="!")) == "A!"
    tools = listed(mcp)
    row = tools["bulk_update_tag"].input_schema["properties"]["data"]["items"]
    assert set(row["properties"]) == {"id", "name"}
    assert tools["get_label"].output_schema and tools["delete_label"].annotations.destructive_hint


def test_a_summary_is_the_first_paragraph_and_needs_no_contract(site, registry, mcp):
    register_api("api/", writes=True, registry=registry)
    summaries = {name: tool.handler.summary for name, tool in registry.tools.items()}
    assert not any("contract" in vars(tool.handler) for tool in registry.tools.values())
    assert summaries == {n: t.description.partition("\n\n")[0] for n, t in listed(mcp).items()}
    assert [summaries[name] for name in ("get_labels", "get_say_hi", "post_say_hi")] == [
        "List tags.",
        "Get say hi. Greets people.",
        "Greet by name.",
    ]
    assert summaries["post_api_shout"].endswith("Say it louder.")


def test_exclude_and_options_take_patterns(site, registry, mcp):
    options = {"*_label": {"confirm": True}, "delete_*": {"enabled": True}}
    options["list_tag"] = {"name": "tags", "serializer": Named}
    register_api("api/", exclude=["*_say_hi", "get_*"], options=options, registry=registry)
    assert set(listed(mcp)) == {"tags", "retrieve_tag", "delete_label"}
    tag = Tag.objects.create(name="a")
    assert value(mcp.call_tool("tags")) == [{"name": "a"}]
    mcp.answers = [False]
    assert mcp.call_tool("delete_label", id=tag.pk).is_error and Tag.objects.exists()
    with pytest.raises(ImproperlyConfigured, match="no option 'confrim'"):
        register_api("api/", options={"*": {"confrim": True}}, registry=registry)


def test_names_that_collide_gain_the_app_or_else_the_url(site, registry, mcp):
    class Groups(viewsets.GenericViewSet):
        queryset = Group.objects.all()

        def list(self, request):
            return Response("Groups.")

    site(
        path("api/desk/", routed(Tags, "tag")),
        path("api/auth/", routed(Groups, "tag")),
        path("api/v1/hi/", Greeting.as_view(word="1", http_method_names=["get"]), name="hi"),
        path("api/v2/hi/", Greeting.as_view(word="2", http_method_names=["get"]), name="hi"),
        path("api/v2/hi/<who>", Greeting.as_view(word="3", http_method_names=["get"]), name="hi"),
    )
    register_api("api/", registry=registry)
    assert set(listed(mcp)) == {
        *("list_desk_tag", "retrieve_desk_tag", "list_auth_tag"),
        *("get_api_v1_hi", "get_api_v2_hi", "get_api_v2_hi_by_who"),
    }
    assert value(mcp.call_tool("list_auth_tag")) == "Groups."
    assert [value(mcp.call_tool(f"get_api_v{n}_hi")) for n in "12"] == [["1"], ["2"]]
    assert value(mcp.call_tool("get_api_v2_hi_by_who", who="me")) == ["3", "me"]


def test_a_tool_that_is_declared_already_is_kept(site, registry, mcp):
    registry.tool(lambda: "Mine.", name="get_labels", description="Mine.")
    register_api("api/", registry=registry)
    register_api("api/labels/", registry=registry)
    limited = {"list": {"name": "tags", "permission": "desk.view_tag"}}
    register_viewset(Tags, actions=limited, registry=registry)
    assert set(listed(mcp)) == READS - {"list_tag"} | {"get_api_labels"}
    assert text_of(mcp.call_tool("get_labels")) == "Mine."


def test_a_language_prefix_and_regular_expressions(site, settings, registry, mcp):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.middleware.locale.LocaleMiddleware"]
    settings.LANGUAGE_CODE = "en"
    inner = [re_path(r"^(?P<kind>(a|b)\.c)/(?P<format>\w+)$", Greeting.as_view(), name="odd")]
    site(*i18n_patterns(re_path(r"^my\-api/", include(inner))))
    register_api("my-api/", registry=registry)
    assert "does not route" in text_of(mcp.call_tool("get_odd", kind="z", format="json"))
    assert value(mcp.call_tool("get_odd", kind="b.c", format="json")) == ["Hello", "b.c", "json"]


def test_what_cannot_be_offered_is_a_warning(site, declare, mcp_client):
    class Needy(generics.CreateAPIView):
        def get_serializer_class(self):
            return self.request.user.profile.serializer

    site(
        path("api/needy/", Needy.as_view(), name="needy"),
        re_path(r"^api/(\d+)/$", shout),
        path("api/labels/", Labels.as_view(), name="labels"),
    )
    register_api("api/", writes=True)
    register_api("apj/")
    problems = checks.run_checks(tags=["mcp_tools"])
    assert {each.id for each in problems} == {"mcp_tools.W015"}
    unnamed, nothing, needy = problems
    assert "shout.post" in unnamed.obj and "groups without names" in unnamed.hint
    assert "apj/" in nothing.obj and "POST /api/needy/" in needy.obj
    assert "swagger_fake_view" in needy.hint
    assert "contract" not in vars(mcp_tools.registry.tools["post_labels"].handler)
    assert "post_labels" in listed(mcp_client) and "post_needy" not in listed(mcp_client)


def test_a_missing_table_is_no_warning(site, declare):
    class Early(Labels):
        def get_serializer_context(self):
            raise OperationalError("no such table")

    site(path("api/early/", Early.as_view(), name="early"))
    register_api("api/")
    assert checks.run_checks(tags=["mcp_tools"]) == []
