"""A call to a routed view is a request for its URL, through the middleware and the decorators."""

import base64
import threading
from functools import partial, update_wrapper, wraps
from types import SimpleNamespace

import pytest
from asgiref.sync import sync_to_async
from django.contrib.auth.decorators import user_passes_test
from django.contrib.auth.middleware import RemoteUserMiddleware
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.http import HttpResponse, HttpResponseRedirect, JsonResponse
from django.urls import include, path
from django.utils import timezone, translation
from rest_framework import authentication, permissions, routers, serializers, views, viewsets
from rest_framework.decorators import action
from rest_framework.response import Response
from rest_framework.test import APIClient

import mcp_tools
from mcp_tools import Context
from mcp_tools.asgi import MCPRouter
from mcp_tools.drf import register_viewset
from mcp_tools.models import AccessToken, ToolCall
from tests.drf.test_viewsets import listed, value
from tests.site.desk import api
from tests.site.desk.models import Note, Ticket
from tests.support.http import InProcess, Routed, text_of
from tests.test_checks import urls

current, seen = threading.local(), []


class OverQuota(Exception):
    pass


class Teams:
    """Takes a tenant from the URL, and treats some of them in ways of their own."""

    def __init__(self, get_response):
        self.get_response = get_response

    def __call__(self, request):
        request.team = current.team = None
        list(request.GET)
        try:
            response = self.get_response(request)
        finally:
            current.team = None
        seen.append((request.method, request.path, response.status_code))
        return HttpResponse(status=409) if request.team == "late" else response

    def process_view(self, request, view, args, kwargs):
        request.team = current.team = kwargs.get("team")
        if request.team == "tokyo":
            timezone.activate("Asia/Tokyo")
            translation.activate("ja")
        if request.team == "out":
            request.user = AnonymousUser()
        return {
            "suspended": HttpResponse("Pay the bill.", status=402),
            "moved": HttpResponseRedirect("/elsewhere/"),
            "paused": HttpResponse("<p>Back soon.</p>"),
            "replayed": JsonResponse({}),
        }.get(request.team)

    def process_exception(self, request, exception):
        if isinstance(exception, OverQuota):
            return JsonResponse({"detail": "Over the quota."}, status=429)
        return HttpResponse("Sorry.")


class Desk(viewsets.ViewSet):
    authentication_classes = [authentication.SessionAuthentication]

    def list(self, request, team):
        return Response([getattr(request, "team", None), request.user.email, str(request.auth)])

    def retrieve(self, request, team, pk):
        return Response(pk)

    def create(self, request, team):
        Note.objects.create()
        if team == "asks":
            return Response(request.mcp_context.ask("Sure?").action)
        if error := {"full": OverQuota, "broken": KeyError}.get(team):
            raise error
        return Response("Made.", 201)

    @action(detail=False)
    def export(self, request, team):
        return Response("Everything.")


@pytest.fixture
def route(settings, registry):
    """Route a viewset under a team, behind the middleware, and declare its tools."""
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.Teams"]
    seen.clear()

    def route(viewset=Desk, decorator=None, registry=registry, **options):
        (router := routers.SimpleRouter()).register("desks", viewset, "desk")
        for pattern in router.urls if decorator else ():
            pattern.callback = decorator(pattern.callback)
        settings.ROOT_URLCONF = urls(
            path("", include("mcp_tools.urls")), path("api/<str:team>/", include(router.urls))
        )
        register_viewset(viewset, "desk", registry=registry, **options)

    return route


@pytest.mark.parametrize("way", [InProcess, Routed])
def test_both_entry_points_pass_through_the_middleware(
    route, declare, transactional_db, clerk, way, settings, monkeypatch
):
    router = partial(MCPRouter, skip_middleware=settings.MIDDLEWARE)
    monkeypatch.setattr("tests.support.http.MCPRouter", router)
    settings.ALLOWED_HOSTS = ["testserver"]
    route(registry=mcp_tools.registry)
    token, secret = AccessToken.objects.issue(clerk, "laptop")
    client = way(token=secret)
    assert client.call("list_desk", team="é")["structuredContent"] == {
        "result": ["é", clerk.email, str(token)]
    }
    assert seen[0] == ("GET", "/api/é/desks/", 200)
    assert "402" in text_of(client.call("list_desk", team="suspended"))


@pytest.mark.parametrize(
    "team, words",
    [
        ("suspended", "It answered 402 Payment Required. Pay the bill."),
        ("moved", "It answered 302 Found, a redirect to /elsewhere/."),
        ("paused", "It answered 200 OK."),
        ("replayed", "It answered 200 OK."),
        ("late", "It answered 409 Conflict once the tool had run."),
        ("out", "It signed the caller out."),
    ],
)
def test_what_the_middleware_stops_is_an_error_that_says_so(route, mcp, team, words):
    route()
    result = mcp.call_tool("create_desk", team=team)
    assert result.is_error and text_of(result) == f"The site's middleware refused the call. {words}"
    assert not Note.objects.exists() and ToolCall.objects.get().outcome == "denied"


def test_without_middleware_the_view_is_called_directly(route, mcp):
    route(middleware=False)
    assert value(mcp.call_tool("list_desk", team="suspended"))[0] is None
    assert not [path for _, path, _ in seen if path.startswith("/api/")]


class Guard:
    """A decorator that is no function."""

    def __init__(self, view):
        self.view = view
        update_wrapper(self, view)

    def __call__(self, request, **kwargs):
        return self.view(request, **kwargs) if request.user.is_staff else HttpResponse(status=403)


def async_guard(view):
    @wraps(view)
    async def guarded(request, **kwargs):
        return await sync_to_async(Guard(view))(request, **kwargs)

    return guarded


@pytest.mark.parametrize(
    "decorator", [Guard, async_guard, user_passes_test(lambda user: user.is_staff, "/login/")]
)
def test_a_decorator_in_the_urlconf_applies_and_so_do_the_tools_options(
    route, mcp, boss, decorator
):
    class Brief(serializers.ModelSerializer):
        class Meta:
            model, fields = Ticket, ["title"]

    class Tickets(viewsets.ReadOnlyModelViewSet):
        queryset, serializer_class = Ticket.objects.all(), api.TicketSerializer

    route(Tickets, decorator, actions={"list": {"serializer": Brief}})
    Ticket.objects.create(owner=boss, title="One")
    assert "refused the call" in text_of(mcp.call_tool("list_desk", team="a"))
    mcp.user = boss
    assert value(mcp.call_tool("list_desk", team="a")) == [{"title": "One"}]
    (browser := APIClient()).force_login(boss)
    assert "priority" in browser.get("/api/a/desks/").json()[0]


@pytest.mark.parametrize("id", ["export", "1/../export", "1.json"])
def test_an_id_cannot_lead_to_another_url(route, mcp, id):
    route()
    assert value(mcp.call_tool("retrieve_desk", team="a", id="a b?c")) == "a b?c"
    result = mcp.call_tool("retrieve_desk", team="a", id=id)
    assert result.is_error and "does not route" in text_of(result) and len(seen) == 1


@pytest.mark.parametrize("atomic_requests", [False, True])
def test_a_view_that_raises_is_logged_once_and_rolls_back(
    route, mcp, caplog, monkeypatch, atomic_requests
):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", atomic_requests)
    route()
    assert "An internal error" in text_of(mcp.call_tool("create_desk", team="broken"))
    assert [each.exc_info[0] for each in caplog.records if each.levelname == "ERROR"] == [KeyError]
    assert text_of(mcp.call_tool("create_desk", team="full")) == "Over the quota."
    assert not Note.objects.exists() and [status for *_, status in seen] == [500, 429]


def test_a_question_lets_the_middleware_finish(route, mcp):
    route()
    mcp.answers = [True]
    assert value(mcp.call_tool("create_desk", team="asks")) == "accept"
    assert Note.objects.count() == 1 and [status for *_, status in seen] == [400, 200]


def test_run_in_site_makes_no_second_pass(route, mcp, configure):
    configure(CALL_MIDDLEWARE=["mcp_tools.middleware.run_in_site"])
    route()
    assert value(mcp.call_tool("list_desk", team="a"))[0] == "a"
    assert seen == [("GET", "/api/a/desks/", 200)]


def test_a_view_that_a_tool_calls_in_the_site_still_sees_the_token(registry, mcp, clerk, configure):
    class Who(views.APIView):
        authentication_classes = [authentication.SessionAuthentication]

        def post(self, request):
            return Response(str(request.auth))

    @registry.tool
    def who(ctx: Context):
        return Who.as_view()(ctx.request).data

    configure(CALL_MIDDLEWARE=["mcp_tools.middleware.run_in_site"])
    mcp.auth = AccessToken.objects.issue(clerk, "laptop")[0]
    assert text_of(mcp.call_tool("who")) == str(mcp.auth)


def test_the_requests_language_and_time_zone_end_with_it(route, mcp):
    route()
    before = translation.get_language(), timezone.get_current_timezone_name()
    value(mcp.call_tool("list_desk", team="tokyo"))
    assert (translation.get_language(), timezone.get_current_timezone_name()) == before


def test_a_site_wide_cache_keeps_nothing_of_a_call(route, mcp, settings):
    settings.MIDDLEWARE = [
        "django.middleware.cache.UpdateCacheMiddleware",
        *settings.MIDDLEWARE,
        "django.middleware.cache.FetchFromCacheMiddleware",
    ]
    route()
    for _ in range(2):  # Nor does middleware that goes through the query count as reading it.
        assert "'tema': Unknown" in text_of(mcp.call_tool("list_desk", team="a", tema="b"))
    assert value(mcp.call_tool("list_desk", team="a"))[1] == mcp.user.email
    assert APIClient(HTTP_HOST="127.0.0.1").get("/api/a/desks/export/").json() == "Everything."
    assert value(mcp.call_tool("export_desk", team="a")) == "Everything."


class ByAttribute(permissions.BasePermission):
    def has_permission(self, request, view):
        return getattr(request, "team", None) == "red"


class ByThread(permissions.BasePermission):
    def has_permission(self, request, view):
        return getattr(current, "team", None) == "red"


@pytest.mark.parametrize("rule", [ByAttribute, ByThread, ByThread | permissions.IsAdminUser])
def test_a_permission_that_needs_the_middleware_decides_at_the_call(route, mcp, rule):
    route(type("Guarded", (Desk,), {"permission_classes": [rule]}))
    assert value(mcp.call_tool("list_desk", team="red"))[0] == "red"
    assert "permission" in text_of(mcp.call_tool("list_desk", team="blue"))


@pytest.mark.parametrize("rule", [permissions.IsAdminUser, permissions.DjangoModelPermissions])
def test_a_permission_that_does_not_need_it_keeps_a_tool_off_the_list(route, mcp, rule):
    class Tickets(api.TicketViewSet):
        permission_classes = [rule]

        def get_queryset(self):
            return Ticket.objects.filter(team=self.request.team)

    route(type("Guarded", (Tickets,), {"queryset": Ticket.objects.all()}), actions=["destroy"])
    assert listed(mcp) == {}


class SiteToken(permissions.BasePermission):
    def has_permission(self, request, view):
        return request.auth is None or "desks" in request.auth.areas


class Tokened(Desk):
    permission_classes = [SiteToken]


def test_a_permission_for_the_sites_own_token_names_the_option(route, mcp, clerk, caplog):
    route(Tokened)
    mcp.auth = AccessToken.objects.issue(clerk, "laptop")[0]
    assert mcp.call_tool("list_desk", team="a").is_error and "auth=None" in caplog.text


@pytest.mark.parametrize("middleware", [True, False])
def test_auth_is_what_the_view_sees(route, registry, mcp, clerk, middleware):
    asked = []

    def site_token(context):
        asked.append(context.auth)
        return SimpleNamespace(areas=[])

    route(Tokened, auth=None, middleware=middleware)
    register_viewset(Tokened, "other", auth=site_token, middleware=middleware, registry=registry)
    mcp.auth = AccessToken.objects.issue(clerk, "laptop")[0]
    # Through the middleware, the team in its URL may have a say.
    assert ("list_other" in listed(mcp)) is middleware and asked == [mcp.auth]
    if middleware:
        assert "permission" in text_of(mcp.call_tool("list_other", team="a"))
    assert value(mcp.call_tool("list_desk", team="a"))[2] == "None"
    with pytest.raises(ImproperlyConfigured, match="auth takes None, or a function"):
        register_viewset(Tokened, "wrong", auth="token", registry=registry)


def test_a_form_with_a_file_passes_a_decorator(route, mcp, boss):
    class Uploads(viewsets.ViewSet):
        parser_classes = [api.TicketViewSet.parser_classes[-1]]

        def create(self, request, team):
            return Response(request.FILES["file"].read().decode())

    route(Uploads, Guard)
    mcp.user, file = boss, {"name": "a.txt", "content": base64.b64encode(b"Hi").decode()}
    assert value(mcp.call_tool("create_desk", team="a", file=file)) == "Hi"


class ConfiguredHeader(RemoteUserMiddleware):
    header = property(lambda self: "HTTP_X_USER")


def test_a_remote_user_header_may_be_a_property(route, mcp, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.ConfiguredHeader"]
    route()
    assert value(mcp.call_tool("list_desk", team="a"))[1] == mcp.user.email
