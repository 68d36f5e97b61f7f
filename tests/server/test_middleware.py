"""CALL_MIDDLEWARE, and running tools inside the site's own middleware."""

import threading
from contextlib import suppress
from contextvars import ContextVar
from datetime import date
from typing import Annotated

import pytest
from asgiref.sync import iscoroutinefunction
from django.contrib.auth import logout
from django.contrib.sessions.models import Session as LoginSession
from django.core.exceptions import MiddlewareNotUsed
from django.core.handlers.wsgi import WSGIRequest
from django.db import IntegrityError, transaction
from django.http import HttpResponseForbidden, HttpResponseRedirect
from django.utils.decorators import async_only_middleware, sync_and_async_middleware
from mcp_types import CallToolResult, TextContent
from pydantic import AfterValidator, BaseModel

from mcp_tools import Context, ToolError
from mcp_tools.models import ToolCall
from mcp_tools.testing import MCPError
from tests.site.desk.models import Note, Tag
from tests.support.http import Routed, text_of

RUN_IN_SITE = "mcp_tools.middleware.run_in_site"


@pytest.fixture
def named(monkeypatch, request):
    """Gives a function a dotted path of its own."""

    def named(function):
        name = f"{function.__name__}_{abs(hash(request.node.nodeid))}"
        monkeypatch.setitem(globals(), name, function)
        return f"{__name__}.{name}"

    return named


@pytest.fixture
def around(configure, named):
    """Install one function of (call, call_next)."""

    def around(function):
        def factory(call_next):
            return lambda call: function(call, call_next)

        configure(CALL_MIDDLEWARE=[named(factory)])

    return around


class Stay(BaseModel):
    day: date
    nights: int = 1


def test_it_sees_each_run_with_validated_arguments_on_the_handlers_thread(registry, mcp, around):
    seen = []

    @registry.tool
    def book(stay: Stay, ctx: Context):
        ctx.ask("Sure?")
        return threading.get_ident()

    @around
    def watch(call, call_next):
        seen.append((call.id, call.tool, call.arguments, call.context.user))
        result = call_next(call)
        assert text_of(result) == str(threading.get_ident())
        return result

    assert mcp.call_tool("book", day="soon").is_error and seen == []
    mcp.answers = [True, True]
    assert not any(mcp.call_tool("book", day="2026-03-01", nights="2").is_error for _ in range(2))
    assert seen[0][1:] == ("book", {"day": date(2026, 3, 1), "nights": 2}, mcp.user)
    assert seen[0] == seen[1] and seen[2] == seen[3] and seen[0][0] != seen[2][0]


def refuse_afterwards(call, call_next):
    call_next(call)
    raise ToolError("No.")


def turn_into_an_error(call, call_next):
    return call_next(call).model_copy(update={"is_error": True})


def forget_to_return(call, call_next):
    call_next(call)


def change_the_arguments(call, call_next):
    call.arguments["nights"] = 9
    return call_next(call)


def break_the_schema(call, call_next):
    result = call_next(call)
    del result.structured_content["day"]
    return result


@pytest.mark.parametrize(
    "function, said",
    [
        (refuse_afterwards, "No."),
        (turn_into_an_error, "2026"),
        (forget_to_return, "must return a CallToolResult"),
        (change_the_arguments, "cannot change the arguments"),
        (break_the_schema, "broke the tool's output schema"),
    ],
)
def test_a_refusal_or_a_mistake_rolls_back(registry, mcp, around, configure, function, said):
    @registry.tool
    def book(stay: Stay) -> Stay:
        Note.objects.create()
        return stay

    around(function)
    configure(EXPOSE_ERRORS=True)
    result = mcp.call_tool("book", day="2026-03-01")
    assert result.is_error and said in text_of(result) and not Note.objects.exists()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("kinds", [("both",), ("async", "both"), ("sync", "async", "unused")])
def test_each_kind_wraps_each_kind_of_tool_in_order(http, configure, named, kinds):
    def marked(result, mark):
        return CallToolResult(content=[TextContent(text=f"{mark}({text_of(result)})")])

    def make(kind):
        def factory(call_next):
            async def on_loop(call):
                return marked(await call_next(call), kind)

            if kind == "unused":
                raise MiddlewareNotUsed
            if iscoroutinefunction(call_next):
                return on_loop
            assert kind != "async"
            return lambda call: marked(call_next(call), kind)

        factory.__name__ = kind
        mark = {"both": sync_and_async_middleware, "async": async_only_middleware}.get(kind)
        return named(mark(factory) if mark else factory)

    configure(CALL_MIDDLEWARE=[make(kind) for kind in kinds])
    used = [kind for kind in kinds if kind != "unused"]
    for client in (http, Routed(token=http.token)):
        for tool, arguments, text in (
            ("add_numbers", {"a": 1}, "2"),
            ("report_tenant", {}, "None"),
        ):
            expected = "".join(f"{kind}(" for kind in used) + text + ")" * len(used)
            assert client.text(tool, **arguments) == expected


def test_its_savepoint_does_not_hide_a_swallowed_database_error(registry, mcp, around):
    @registry.tool
    def write():
        Tag.objects.create(name="twice")
        with suppress(IntegrityError):
            Tag.objects.create(name="twice")
        return "saved"

    around(lambda call, call_next: transaction.atomic(call_next)(call))
    assert mcp.call_tool("write").is_error and not Tag.objects.exists()


def test_text_that_it_rewrites_leaves_no_copy_behind(registry, mcp, around):
    registry.tool(lambda: ["public", "secret"], name="read")
    cut = [TextContent(text='["public"]')]
    around(lambda call, call_next: call_next(call).model_copy(update={"content": cut}))
    assert "secret" not in mcp.call_tool("read").model_dump_json()


class TestRunInSite:
    @pytest.fixture
    def in_site(self, settings, configure, named):
        configure(CALL_MIDDLEWARE=[RUN_IN_SITE])

        def in_site(function):
            def factory(get_response):
                return lambda request: function(request, get_response)

            settings.MIDDLEWARE = [*settings.MIDDLEWARE, named(factory)]

        return in_site

    def test_the_caller_is_signed_in_with_no_stored_session(self, http, clerk, declare, in_site):
        @in_site
        def greet(request, get_response):
            if request.user.is_authenticated:
                request.session["seen"] = request.greeting = f"{request.user} {request.auth}"
            return get_response(request)

        @declare
        async def report(ctx: Context):
            request = ctx.request
            assert await request.auser() == clerk
            return [request.greeting, request.build_absolute_uri(), request.resolver_match.url_name]

        reply = http.but(path="/mcp?a=b", headers={"Host": "localhost"}).text("report")
        assert reply == '["clerk@example.com laptop","http://localhost/mcp?a=b","mcp"]'
        assert not LoginSession.objects.exists()

    @pytest.mark.parametrize(
        "response, said",
        [
            (HttpResponseForbidden, "refused the call. It answered 403 Forbidden"),
            (lambda: HttpResponseRedirect("/terms/"), "a redirect to /terms/"),
            (lambda: 1 / 0, "An internal error"),
        ],
    )
    def test_its_refusal_fails_the_call(self, mcp_client, in_site, response, said):
        in_site(lambda request, get_response: response())
        assert said in text_of(mcp_client.call_tool("write_note", text="x"))
        assert not Note.objects.exists()

    def test_its_crash_on_the_way_out_rolls_back(self, mcp_client, in_site):
        in_site(lambda request, get_response: get_response(request) and 1 / 0)
        assert mcp_client.call_tool("write_note", text="x").is_error
        assert not Note.objects.exists() and ToolCall.objects.get().outcome == "error"

    def test_it_sees_a_question_or_a_failure_as_a_400(self, mcp_client, in_site, caplog):
        statuses = []

        @in_site
        def note(request, get_response):
            statuses.append((request.path, (response := get_response(request)).status_code))
            return response

        mcp_client.answers = [{"text": "named"}]
        assert text_of(mcp_client.call_tool("name_note")) == "named"
        assert "failed after" in text_of(mcp_client.call_tool("write_note", text="x", fail=True))
        assert statuses == [("/mcp", 400), ("/mcp", 200), ("/mcp", 400)] and not caplog.records

    def test_it_may_give_the_request_another_class(self, mcp_client, in_site):
        @in_site
        def reclass(request, get_response):
            request.__class__ = type("Tracked", (WSGIRequest,), {})
            return get_response(request)

        assert mcp_client.call_tool("write_note", text="x").structured_content == {"before": 0}

    def test_it_does_not_get_the_objects_of_its_first_pass(self, http, in_site):
        found = []

        @in_site
        def keep(request, get_response):
            found.append("kept" in request.META)
            request.META["kept"] = object()
            return get_response(request)

        assert http.text("add_numbers", a=1) == "2" and found == [False, False]

    @pytest.mark.parametrize("signs_out", [False, True])
    def test_the_caller_stays_signed_in_or_is_refused(
        self, mcp, registry, settings, in_site, signs_out
    ):
        remote = "django.contrib.auth.middleware.RemoteUserMiddleware"
        settings.MIDDLEWARE = [*settings.MIDDLEWARE, remote]

        @in_site
        def guard(request, get_response):
            if signs_out:
                logout(request)
            return get_response(request)

        @registry.tool
        def report(ctx: Context):
            return str(ctx.request.user)

        said = "signed the caller out" if signs_out else "clerk@example.com"
        assert said in text_of(mcp.call_tool("report"))


team = ContextVar("team", default=None)
passes = []


def choose_team(get_response):
    def middleware(request):
        passes.append(request.path)
        token = team.set(getattr(request.user, "team", None))
        try:
            return get_response(request)
        finally:
            team.reset(token)

    return middleware


class TestOwnMiddleware:
    """With nothing in CALL_MIDDLEWARE."""

    @pytest.fixture(autouse=True)
    def _install(self, settings):
        settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.choose_team"]
        passes.clear()

    def test_everything_that_the_project_wrote_runs_inside_it(self, registry, mcp):
        def report(checked: Annotated[str, AfterValidator(lambda _: team.get())]) -> str:
            return f"{checked} {team.get()}"

        async def report_async() -> str:
            return team.get()

        is_red = {"permission": lambda ctx: team.get() == "red"}
        registry.tool(report, **is_red)
        registry.tool(report_async, **is_red)
        registry.resource("team://name", report_async, **is_red)
        registry.prompt(report, complete={"checked": lambda *typed: [team.get()]}, **is_red)
        assert text_of(mcp.call_tool("report", checked="")) == "red red" and len(passes) == 1
        assert text_of(mcp.call_tool("report_async")) == "red"
        assert mcp.read_resource("team://name").contents[0].text == "red"
        assert mcp.get_prompt("report", checked="x").messages[0].content.text == "red red"
        asked = {"ref": {"type": "ref/prompt", "name": "report"}, "argument": {"name": "checked"}}
        assert mcp.request("completion/complete", asked)["completion"]["values"] == ["red"]

    def test_a_listing_does_not_make_a_pass_for_each_tool(self, registry, mcp):
        for name in ("red", "green", "blue", "grey"):
            registry.tool(lambda: None, name=name, permission=lambda ctx, n=name: team.get() == n)
        assert [tool.name for tool in mcp.list_tools()] == ["red"] and len(passes) == 2

    def test_no_limit_gives_a_hidden_tool_away(self, registry, mcp, configure):
        configure(THROTTLE="1/day")
        registry.tool(lambda: None, name="hidden", permission=lambda ctx: False)
        for _ in range(2):
            with pytest.raises(MCPError, match="Unknown tool"):
                mcp.call_tool("hidden")
