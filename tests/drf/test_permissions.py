"""Which views a caller has tools for: their permissions, and who can sign in to them."""

from functools import wraps

import pytest
from django.contrib.auth.models import Group
from django.core import checks, mail
from django.core.exceptions import ImproperlyConfigured
from django.urls import include, path
from django.utils.decorators import method_decorator
from django.views.decorators.cache import cache_page
from rest_framework import (
    authentication,
    permissions,
    routers,
    serializers,
    throttling,
    views,
    viewsets,
)
from rest_framework.response import Response

from mcp_tools.drf import register_api, register_model, register_viewset
from mcp_tools.testing import MCPError
from tests.drf.conftest import current, handled, passes
from tests.drf.test_awkward_views import at
from tests.drf.test_viewsets import listed, value
from tests.site.desk.models import Member, Note
from tests.support.http import text_of


class IsRed(permissions.BasePermission):
    def has_permission(self, request, view):
        return getattr(current, "team", None) == "red"


class Who(views.APIView):
    def get(self, request, **kwargs):
        handled.append(request.path)
        return Response([str(request.user), str(request.auth)])

    post = get


def red(route, name):
    return path(f"api/{route}/", Who.as_view(permission_classes=[IsRed]), name=name)


def test_a_listing_asks_inside_the_site_and_runs_no_handler(tenants, serve, mcp, clerk):
    serve(*(red(f"v{n}", f"v{n}") for n in range(30)))
    assert len(listed(mcp)) == 60 and len(passes) == 2
    assert value(mcp.call_tool("get_v7"))[0] == clerk.email
    passes.clear()
    mcp.user = Member.objects.make("rival", team="blue")
    assert listed(mcp) == {} and [method for method, _ in passes] == ["GET", "GET"]
    with pytest.raises(MCPError, match="Unknown tool"):
        mcp.call_tool("post_v7")
    assert handled == ["/api/v7/"]


def test_the_tables_are_named_without_asking_about_other_tools(site_built_ins, tenants, serve, mcp):
    asked = []

    class Noting(permissions.BasePermission):
        def has_permission(self, request, view):
            asked.append(view.action)
            return True

    class Notes(viewsets.ModelViewSet):
        class serializer_class(serializers.ModelSerializer):
            class Meta:
                model, fields = Note, ["id"]

        queryset, permission_classes = Note.objects.all(), [Noting]

    router = routers.SimpleRouter()
    for number in range(9):
        router.register(f"n{number}", type(f"Notes{number}", (Notes,), {}), f"n{number}")
    serve(path("api/", include(router.urls)))
    assert len(value(mcp.call_tool("describe_data"))["tables"]) == 9
    assert asked == ["list"] * 9


def test_a_path_without_a_tenant_does_not_answer_for_one_with(tenants, serve, mcp):
    serve(
        path("api/about/", Who.as_view(permission_classes=[~IsRed]), name="about"),
        red("archive/old", "archive"),
        red("orders", "orders"),
        red("shop/carts", "carts"),
    )
    assert {name for name in listed(mcp) if name.startswith("get_")} == {
        *("get_about", "get_carts", "get_orders")
    }


@pytest.mark.parametrize("variable", ["team", "pk"])
def test_a_tenant_may_come_from_a_url_variable(tenants, serve, mcp, variable):
    below = path(f"api/teams/<{variable}>/more/", type("More", (Who,), {}).as_view())
    serve(red(f"teams/<{variable}>", "team"), below)
    name = "id" if variable == "pk" else variable
    assert "get_team" in listed(mcp) and value(mcp.call_tool("get_team", {name: "red"}))
    assert "permission" in text_of(mcp.call_tool("get_team", {name: "blue"}))


def test_a_rows_own_key_does_not_get_its_tool_listed(tenants, serve, mcp):
    serve(red("orders/<int:pk>", "order"))
    assert "get_order" in listed(mcp)
    mcp.user = Member.objects.make("rival", team="blue")
    assert listed(mcp) == {}


def test_a_decorator_in_the_urlconf_may_set_the_tenant(serve, mcp):
    view = Who.as_view(permission_classes=[IsRed])

    @wraps(view)
    def decorated(request):
        current.team = "red"
        try:
            return view(request)
        finally:
            current.team = None

    serve(path("api/it/", decorated, name="it"))
    assert "get_it" in listed(mcp) and value(mcp.call_tool("get_it"))


@pytest.mark.parametrize(
    "look",
    [
        lambda request, view: request.query_params.get("team") == "red",
        lambda request, view: Member.objects.filter(team=view.kwargs["team"]).exists(),
        lambda request, view: request.path.endswith("/red/"),
        lambda request, view: request.resolver_match.kwargs.get("team") in {"red"},
    ],
)
def test_a_look_at_an_argument_counts_though_its_error_is_caught(serve, mcp, look):
    class Careful(permissions.BasePermission):
        def has_permission(self, request, view):
            try:
                return look(request, view)
            except Exception:
                return False

    serve(path("api/<team>/", Who.as_view(permission_classes=[Careful]), name="it"))
    assert "get_it" in listed(mcp)


def test_a_listing_leaves_no_row_mail_page_or_used_up_limit(serve, mcp, clerk):
    class Once(throttling.UserRateThrottle):
        rate = "1/day"

    @method_decorator(cache_page(60), name="dispatch")
    class Busy(Who):
        permission_classes, throttle_classes = [~IsRed], [Once]

        def initial(self, request, *args, **kwargs):
            Note.objects.create()
            mail.send_mail("Seen", "", None, ["someone@example.com"])
            super().initial(request, *args, **kwargs)

    serve(at(Busy))
    assert "get_it" in listed(mcp) and not Note.objects.exists() and mail.outbox == []
    assert mcp.call_tool("get_it").structured_content["result"][0] == clerk.email


class PartnerKey(authentication.BaseAuthentication):
    def authenticate(self, request):
        return None


class OtherTable(authentication.TokenAuthentication):
    model = Group


class OwnLookup(authentication.TokenAuthentication):
    def authenticate_credentials(self, key):
        return Member(), None


class Bearer(authentication.TokenAuthentication):
    """Only its keyword differs."""

    keyword: str = "Bearer"


class NoCSRF(authentication.SessionAuthentication):
    def enforce_csrf(self, request):
        pass


@pytest.mark.parametrize(
    "classes, is_offered",
    [
        ([PartnerKey], False),
        ([OtherTable], False),
        ([OwnLookup], False),
        ([Bearer], True),
        ([NoCSRF], True),
        ([PartnerKey, authentication.TokenAuthentication], True),
    ],
)
@pytest.mark.parametrize("way", ["attribute", "initkwargs", "getter"])
def test_a_view_is_offered_only_if_users_can_sign_in(
    serve, registry, mcp, classes, is_offered, way
):
    attributes = {
        "attribute": {"authentication_classes": classes},
        "getter": {"get_authenticators": lambda self: [kind() for kind in classes]},
    }
    initkwargs = {"authentication_classes": classes} if way == "initkwargs" else {}
    serve(at(type("Feed", (Who,), attributes.get(way, {})), **initkwargs))
    assert ("get_it" in listed(mcp)) is is_offered
    assert (classes[0].__name__ in str(registry.left_out)) is not is_offered


@pytest.mark.parametrize("way", ["class", "path", "default"])
def test_the_site_may_name_further_authenticators(site, registry, mcp, clerk, settings, way):
    dotted = f"{__name__}.PartnerKey"
    if way == "default":
        settings.REST_FRAMEWORK = {"DEFAULT_AUTHENTICATION_CLASSES": [dotted]}
    site(at(Who, authentication_classes=[PartnerKey]))
    named = {"class": [PartnerKey], "path": [dotted]}.get(way, [])
    register_api("api/", authenticators=named, registry=registry)
    assert value(mcp.call_tool("get_it"))[0] == clerk.email
    with pytest.raises(ImproperlyConfigured, match="authenticators takes"):
        register_api("api/", authenticators=[IsRed], registry=registry)


@pytest.mark.parametrize("middleware", [True, False])
def test_a_view_with_no_authenticators_runs_anonymously(site, registry, mcp, middleware):
    closed = Who.as_view(
        authentication_classes=[], permission_classes=[permissions.IsAuthenticated]
    )
    site(at(Who, authentication_classes=[]), path("api/closed/", closed))
    register_api("api/", middleware=middleware, registry=registry)
    mcp.auth = "token"
    assert list(listed(mcp)) == ["get_it"]
    assert value(mcp.call_tool("get_it")) == ["AnonymousUser", "None"]


def test_authenticators_that_depend_on_the_request_are_judged_at_the_call(serve, mcp, clerk):
    class Mixed(Who):
        def get_authenticators(self):
            return {"bank": [PartnerKey()], "open": []}.get(self.kwargs.get("kind"), [Bearer()])

    serve(path("api/<kind>/", Mixed.as_view(), name="it"))
    assert value(mcp.call_tool("get_it", kind="own"))[0] == clerk.email
    assert value(mcp.call_tool("get_it", kind="open"))[0] == "AnonymousUser"
    assert text_of(mcp.call_tool("get_it", kind="bank")) == "Users cannot sign in to this view."


@pytest.mark.parametrize("is_routed", [True, False])
def test_a_viewset_that_is_registered_by_hand_is_held_to_the_same(
    site, declare, mcp_client, is_routed
):
    class Feed(viewsets.ViewSet):
        authentication_classes = [PartnerKey]

        def list(self, request):
            """The feed."""
            return Response(["news"])

    (router := routers.SimpleRouter()).register("feed", Feed, "feed")
    site(*[path("api/", include(router.urls))] * is_routed)
    register_viewset(Feed, "feed")
    register_viewset(Feed, "named", authenticators=[PartnerKey])
    (warning,) = checks.run_checks(tags=["mcp_tools"])
    assert warning.id == "mcp_tools.W015" and "PartnerKey" in warning.hint
    assert "list_feed" not in listed(mcp_client)
    assert value(mcp_client.call_tool("list_named")) == ["news"]


def test_a_model_needs_none_of_the_sites_authenticators(registry, mcp, boss, monkeypatch):
    monkeypatch.setattr(views.APIView, "authentication_classes", [])
    register_model(Note, ["text"], registry=registry)
    mcp.user = boss
    assert value(mcp.call_tool("list_note"))["count"] == 0
