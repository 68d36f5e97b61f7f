"""Which operations register_ninja() offers, to whom, and under whose credential."""

from collections.abc import Callable

import pytest
from django.contrib.auth import login
from django.contrib.auth.models import AnonymousUser
from django.contrib.sessions.models import Session
from django.core import checks
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.core.management import CommandError, call_command
from django.http import HttpResponseForbidden
from django.urls import path
from ninja import Header, ModelSchema, NinjaAPI, Router, Schema
from ninja.pagination import paginate
from ninja.security import (
    APIKeyQuery,
    HttpBearer,
    SessionAuth,
    django_auth,
    django_auth_superuser,
)
from ninja.throttling import UserRateThrottle

import mcp_tools
from mcp_tools.models import AccessToken, ToolSetting
from mcp_tools.ninja import register_ninja
from mcp_tools.secrets.masking import MASK
from mcp_tools.testing import MCPClient, MCPError
from tests.drf.test_viewsets import listed, value
from tests.ninja.test_arguments import Named, failure
from tests.site.desk.models import Member, Note

KEY = "the-own-key-of-"


class Keys(HttpBearer):
    def authenticate(self, request, token):
        return Member.objects.filter(email=token.removeprefix(KEY)).first()


class InQuery(APIKeyQuery):
    def authenticate(self, request, key):
        return key


def anonymous(request):
    return AnonymousUser()


def bearer(email):
    return {"Authorization": f"Bearer {KEY}{email}"}


def guard(get_response):
    def middleware(request):
        if request.path.startswith("/api/closed"):
            raise PermissionDenied
        request.shop = "north"
        return get_response(request)

    return middleware


def closed(get_response):
    return lambda request: HttpResponseForbidden("Not on this host.")


@pytest.fixture
def warnings(monkeypatch, registry):
    def warnings():
        monkeypatch.setattr(mcp_tools.registry, "tools", registry.tools)
        monkeypatch.setattr(mcp_tools.registry, "left_out", registry.left_out)
        found = checks.run_checks(tags=["mcp_tools"])
        return {each.obj: each.hint for each in found if each.id == "mcp_tools.W015"}

    return warnings


def test_names_switches_and_options(api, serve, registry):
    class Sessions(ModelSchema):
        class Meta:
            model, fields = Session, ["expire_date"]

    for prefix, operation_id in [("rooms", None), ("desks", None), ("halls", "halls_index")]:
        api.add_router(prefix, router := Router())

        @router.get("/", operation_id=operation_id)
        def index(request): ...

    @api.api_operation(["GET", "POST", "HEAD"], "/both")
    def both(request): ...

    @api.get("/private", include_in_schema=False)
    def private(request): ...

    @api.get("/sessions", response=list[Sessions])
    @paginate
    def sessions(request): ...

    @api.get("/me/api-key")
    def mine(request): ...

    @api.get("/export")
    def export_all(request): ...

    serve(writes=False, exclude=["export_*"], options={"both_p*": {"confirm": True}})
    assert {name: tool.enabled for name, tool in registry.tools.items()} == {
        "both_get": True,
        "both_post": False,
        "mine": False,
        "index_api_rooms": True,
        "index_api_desks": True,
        "halls_index": True,
    }
    assert registry.tools["both_post"].confirm and not registry.left_out


def test_a_tool_that_a_clash_renames_keeps_its_exclusion_and_safeguards(api, site, registry):
    later = NinjaAPI(urls_namespace="later")
    for each in (api, later):

        @each.delete("/pages", operation_id="pages_delete")
        @each.delete("/notes", operation_id="notes_delete")
        def delete(request): ...

        @each.get("/export")
        def export(request): ...

        @each.get("/tides")
        def tides(request): ...

    site(path("v1/", api.urls), path("v2/", later.urls))
    options = {"delete_*": {"approval": True, "enabled": True}, "tides": {"enabled": False}}
    register_ninja(api, registry=registry)
    register_ninja(later, exclude=["export"], options=options, registry=registry)
    second = {name: tool for name, tool in registry.tools.items() if tool.handler.api is later}
    assert {name: (bool(tool.approval), tool.enabled) for name, tool in second.items()} == {
        "delete_v2_pages": (True, True),
        "delete_v2_notes": (True, True),
        "tides_v2_tides": (False, False),
    }


def test_an_operation_id_does_not_escape_a_safeguard(api, serve, registry):
    @api.delete("/pages", operation_id="pages_delete")
    @api.delete("/notes", operation_id="notes_delete")
    def delete(request): ...

    serve(writes=False, options={"delete_*": {"approval": True, "enabled": True}})
    tool = registry.tools["pages_delete"]
    assert tool.approval and not tool.enabled


def test_a_session_that_a_view_opens_is_masked(api, serve, mcp):
    @api.post("/browser")
    def browser(request):
        login(request, request.user, "django.contrib.auth.backends.ModelBackend")
        request.session.save()
        return {"value": request.session.session_key}

    serve()
    assert value(mcp.call_tool("browser")) == {"value": MASK}


def test_the_command_blames_the_middleware_that_refused(api, serve, settings, boss, monkeypatch):
    monkeypatch.setattr(mcp_tools.registry, "tools", {})
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "tests.ninja.test_api.closed"]

    @api.get("/tides")
    def tides(request): ...

    serve(registry=mcp_tools.registry)
    with pytest.raises(CommandError, match=r"middleware refused .* Not on this host"):
        call_command("mcp", "call", "tides", "--user", boss.get_username())


def test_session_callbacks_decide(api, serve, mcp, boss):
    class Blue(SessionAuth):
        def authenticate(self, request, key):
            return request.user.team == "blue"

    @api.post("/anyone", auth=None)
    def anyone(request): ...

    @api.post("/member", auth=[Keys(), django_auth])
    def member(request):
        return [request.auth.email]

    @api.post("/boss", auth=django_auth_superuser)
    def superuser(request): ...

    @api.post("/blue", auth=Blue())
    def blue(request):
        Note.objects.create()

    serve()
    assert {*listed(mcp)} == {"anyone", "member", "blue"}
    assert value(mcp.call_tool("member")) == ["clerk@example.com"]
    assert failure(mcp.call_tool("blue")) == "Unauthorized" and not Note.objects.exists()
    with pytest.raises(MCPError):
        mcp.call_tool("superuser")
    mcp.user = boss
    assert not mcp.call_tool("superuser").is_error


@pytest.mark.parametrize("is_async", [False, True])
def test_headers_give_the_callers_own_credential(api, serve, mcp, clerk, boss, is_async):
    ran, given = [], {"now": bearer(clerk.email)}

    def who(request):
        ran.append(request.auth)
        return [request.auth.email, request.headers["Authorization"]]

    async def who_async(request):
        return who(request)

    view = who_async if is_async else who
    api.get("/who", auth=[Keys(), anonymous])(view)
    serve(headers=lambda ctx: given["now"], options={"*": {"name": "who"}})
    assert value(mcp.call_tool("who")) == [clerk.email, f"Bearer {MASK}"]
    given["now"] = bearer("revoked")
    assert "anonymous visitor" in failure(mcp.call_tool("who"))
    given["now"] = bearer(boss.email)
    assert "another user's" in failure(mcp.call_tool("who"))
    given["now"] = None
    assert listed(mcp) == {} and ran == [clerk]


def test_over_http_the_site_runs_and_the_mcp_token_stays_behind(
    api, serve, http, clerk, settings, monkeypatch
):
    monkeypatch.setattr(mcp_tools.registry, "tools", {})
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "tests.ninja.test_api.guard"]
    seen = []

    @api.post("/note", throttle=UserRateThrottle("1/d"))
    def note(request, body: Named):
        seen.append(repr(request.META))
        return [request.shop, Note.objects.create(text=body.name).text]

    @api.get("/closed")
    def closed(request): ...

    serve(registry=mcp_tools.registry)
    reader = http.but(token=AccessToken.objects.issue(clerk, "reads", read_only=True)[1])
    assert "note" not in reader.tools()
    assert http.text("note", name="a") == '["north","a"]' and http.token not in seen[0]
    assert http.call("note", name="b")["isError"] and Note.objects.count() == 1
    assert "middleware refused" in str(http.call("closed"))


def test_the_core_gives_batches_rehearsed_approval_and_undo(
    api, serve, mcp, registry, boss, site_built_ins
):
    @api.put("/notes/{id}")
    def reword(request, id: int, body: Named):
        Note.objects.filter(pk=id).update(text=body.name)

    api.post("/held/{id}", operation_id="held")(reword)
    serve(options={"reword": {"undoable": True}, "held": {"approval": True, "rehearse": True}})
    ToolSetting.objects.create(registry=registry.key, name="undo_call", enabled=True)
    mcp.user, note = boss, Note.objects.create(text="first")
    rows = [{"id": note.pk, "name": "second"}, {"id": note.pk, "name": "far too long"}]
    assert "at most 8" in failure(mcp.call_tool("run_batch", name="reword", rows=rows))
    assert Note.objects.get().text == "first"
    mcp.call_tool("reword", rows[0])
    (call,) = value(mcp.call_tool("recent_calls"))["calls"]
    assert Note.objects.get().text == "second"
    assert not mcp.call_tool("undo_call", id=call["id"]).is_error
    call_id = value(mcp.call_tool("held", id=note.pk, name="third"))["call_id"]
    assert Note.objects.get().text == "first"
    other = Member.objects.make("other", is_superuser=True, is_staff=True)
    MCPClient(other, registry=registry).approve(call_id)
    assert not mcp.finish(call_id).is_error and Note.objects.get().text == "third"


def test_the_checks_say_why_an_operation_is_not_offered(api, serve, mcp, warnings):
    @api.get("/keys", auth=Keys())
    def keys(request): ...

    @api.get("/public", auth=[Keys(), anonymous])
    def public(request): ...

    @api.get("/query", auth=InQuery())
    def query(request): ...

    @api.get("/tenant")
    def tenant(request, tenant: Header[str]): ...

    @api.post("/text", openapi_extra={"requestBody": {"content": {"text/plain": {}}}})
    def text(request): ...

    api.add_router("", router := Router())

    @router.post("/keys")
    def shadowed(request): ...

    serve()
    found = {where.rpartition(" ")[2].rpartition(".")[2]: why for where, why in warnings().items()}
    assert {name: why[:22] for name, why in found.items()} == {
        "public": "It does not take a ses",
        "query": "It takes its key only ",
        "tenant": "It needs the header or",
        "text": "Its body is text/plain",
        "shadowed": "Django serves an earli",
    }
    assert "register_ninja('NinjaAPI'): keys, public" in warnings() and listed(mcp) == {}


def test_a_schema_is_built_on_first_use_and_not_by_the_checks(api, serve, mcp, warnings, caplog):
    class Odd(Schema):
        kind: Callable[[], int]

    @api.post("/odd")
    def odd(request, data: Odd): ...

    @api.get("/plain")
    def plain(request): ...

    serve()
    assert warnings() == {}
    assert list(listed(mcp)) == ["plain"] and "cannot be described" in caplog.text


def test_a_stream_is_not_offered(api, serve, warnings):
    streaming = pytest.importorskip("ninja.streaming")

    @api.get("/events", response=streaming.SSE[Named])
    def events(request):
        yield

    serve()
    assert "It streams" in warnings()["register_ninja('NinjaAPI'): events"]


def test_mistakes_in_the_declaration(api, site, registry, warnings):
    site()
    register_ninja(api, registry=registry)
    assert "Add its urls" in warnings()["register_ninja('NinjaAPI')"]
    with pytest.raises(ImproperlyConfigured, match="a function of the context"):
        register_ninja(api, headers={"Authorization": "Bearer shared"})
    with pytest.raises(ImproperlyConfigured, match="takes a NinjaAPI"):
        register_ninja(Router())
    register_ninja("tests.ninja.test_api.KEY", registry=registry)
    with pytest.raises(ImproperlyConfigured, match="not a NinjaAPI"):
        _ = registry.tools
