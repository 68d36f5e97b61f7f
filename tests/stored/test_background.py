import asyncio
from decimal import Decimal

import pytest
from django.core.management import call_command
from pydantic import BaseModel, SecretStr

from mcp_tools import Context, Hint, Registry, ToolError
from mcp_tools.exceptions import DeclarationError
from mcp_tools.models import AccessToken, StoredCall, ToolSetting
from mcp_tools.stored import worker
from mcp_tools.testing import MCPClient, MCPError
from tests.site.desk.models import Member, Note
from tests.stored.conftest import age, notes, start, write
from tests.support.http import REVISIONS, SESSION, STATELESS, text_of


class Colour(BaseModel):
    colour: str


@pytest.mark.parametrize("throttle", [None, "5/min"])
def test_a_slow_calls_permission_has_a_session_each_time_it_is_asked(
    registry, mcp, recheck_after, throttle
):
    has_session = []

    def permission(ctx):
        has_session.append(hasattr(ctx.request, "session"))
        return True

    registry.tool(write, background=True, permission=permission, throttle=throttle)
    call_id = start(mcp, text="a")
    has_session.clear(), recheck_after(0)
    worker.run(call_id)
    assert len(has_session) > 1 and all(has_session) and notes() == ["a"]


@pytest.mark.parametrize("revision", REVISIONS)
def test_a_background_call_gives_its_status_and_then_its_result(registry, clerk, revision):
    registry.tool(write, background=True)
    mcp = MCPClient(clerk, revision, registry=registry)
    first = text_of(mcp.call_tool("write", text="a"))
    call_id = StoredCall.objects.get().pk
    assert call_id in first and "working" in first and "check_call" in first and notes() == []
    assert "clerk@example.com" in text_of(mcp.finish(call_id)) and notes() == ["a"]
    assert "clerk@example.com" in text_of(mcp.finish(call_id)) and notes() == ["a"]


def test_the_two_tools_are_listed_only_beside_one_that_can_be_deferred(registry, mcp, boss):
    registry.tool(write, background=True, permission="desk.add_note")
    assert mcp.list_tools() == []
    tools = {tool.name: tool for tool in MCPClient(boss, registry=registry).list_tools()}
    assert list(tools) == ["cancel_call", "check_call", "write"]
    assert tools["write"].output_schema is None and tools["check_call"].annotations.read_only_hint


def test_the_projects_own_check_call_keeps_its_name(registry, mcp):
    registry.tool(write, background=True)
    registry.tool(lambda: "ours", name="check_call")
    assert "mcp_check_call" in text_of(mcp.call_tool("write", text="a"))
    assert text_of(mcp.call_tool("check_call")) == "ours"
    assert not mcp.finish(StoredCall.objects.get().pk).is_error


def test_access_and_arguments_are_checked_before_anything_is_stored(registry, mcp):
    registry.tool(write, background=True)
    registry.tool(write, name="guarded", background=True, permission="desk.add_note")
    assert "text" in text_of(mcp.call_tool("write", txet="a"))
    with pytest.raises(MCPError):
        mcp.call_tool("guarded", text="a")
    assert not StoredCall.objects.exists()


def test_arguments_keep_every_digit_and_character(registry, mcp):
    @registry.tool(background=True)
    def echo(amount: Decimal, text: str) -> str:
        return f"{amount} {text}"

    arguments = '{"amount": 12345678901234567890.123456789, "text": "é\\u0000😀"}'
    result = mcp.request("tools/call", {"name": "echo", "arguments": arguments})
    finished = mcp.finish(result["structuredContent"]["call_id"])
    assert text_of(finished) == "12345678901234567890.123456789 é\0😀"


def test_an_async_tool_runs_in_the_background(registry, mcp):
    @registry.tool(background=True)
    async def later() -> int:
        await asyncio.sleep(0)
        return await Note.objects.acount()

    assert text_of(mcp.finish(start(mcp, "later"))) == "0"


def test_an_error_rolls_back_and_a_crash_gives_only_a_reference(registry, mcp):
    @registry.tool(background=True)
    def fail(deliberately: bool) -> str:
        Note.objects.create(text="a")
        raise ToolError("Out of stock.") if deliberately else KeyError("private")

    assert text_of(mcp.finish(start(mcp, "fail", deliberately=True))) == "Out of stock."
    crash = mcp.finish(start(mcp, "fail", deliberately=False))
    assert crash.is_error and "reference" in text_of(crash) and "private" not in text_of(crash)
    assert notes() == []


@pytest.mark.parametrize("revision", [SESSION, STATELESS])
def test_check_call_asks_the_open_questions(registry, clerk, revision):
    @registry.tool(background=True)
    def paint(ctx: Context) -> str:
        Note.objects.create(text="a")
        colour = ctx.ask("Which colour?", Colour).data.colour
        return colour if ctx.ask(f"Really {colour}?") else "none"

    mcp = MCPClient(
        clerk, revision, registry=registry, answers=[{"shade": 1}, {"colour": "red"}, True]
    )
    assert text_of(mcp.finish(start(mcp, "paint"))) == "red" and notes() == ["a"]
    assert "was not valid" in mcp.questions[1]["message"] and len(mcp.questions) == 3


def test_check_call_asks_over_http_with_a_request_state(declare, http):
    @declare(background=True)
    def paint(ctx: Context) -> str:
        return ctx.ask("Which colour?", Colour).data.colour

    call_id = http.call("paint")["structuredContent"]["call_id"]
    worker.run(call_id)
    params = {"name": "check_call", "arguments": {"call_id": call_id}}
    asked = http.result("tools/call", params)
    reply = {"action": "accept", "content": {"colour": "red"}}
    replies = dict.fromkeys(asked["inputRequests"], reply)
    again = {**params, "inputResponses": replies, "requestState": asked["requestState"]}
    assert http.result("tools/call", again)["structuredContent"]["status"] == "working"
    worker.run(call_id)
    assert http.text("check_call", call_id=call_id) == "red"


def test_a_confirmation_is_asked_once_before_the_call_is_stored(registry, mcp):
    registry.tool(write, background=True, confirm=True)
    mcp.answers = [False, True]
    assert mcp.call_tool("write", text="a").is_error and not StoredCall.objects.exists()
    assert not mcp.finish(start(mcp, text="b")).is_error and notes() == ["b"]


def test_a_confirmed_request_cannot_be_replayed_into_two_calls(declare, http):
    declare(write, background=True, confirm=True)
    params = {"name": "write", "arguments": {"text": "a"}}
    asked = http.result("tools/call", params)
    yes = {"action": "accept", "content": {"confirm": True}}
    replies = dict.fromkeys(asked["inputRequests"], yes)
    again = {**params, "inputResponses": replies, "requestState": asked["requestState"]}
    assert http.result("tools/call", again)["structuredContent"]["status"] == "working"
    assert "already used" in http.send("tools/call", again).refusal[2]


def test_a_tool_can_move_to_the_background_with_its_answers(registry, mcp):
    @registry.tool(background="on_demand")
    def paint(walls: int, ctx: Context) -> str:
        Note.objects.create(text=str(walls))
        colour = ctx.ask("Which colour?", Colour).data.colour
        if walls > 1:
            ctx.defer()
        return colour

    mcp.answers = [{"colour": "red"}, {"colour": "blue"}]
    assert text_of(mcp.call_tool("paint", walls=1)) == "red"
    call_id = start(mcp, "paint", walls=9)
    assert notes() == ["1"]
    assert text_of(mcp.finish(call_id)) == "blue" and notes() == ["1", "9"]


def test_defer_in_an_ordinary_tool_names_the_option(registry, mcp, caplog):
    @registry.tool
    def plain(ctx: Context) -> None:
        ctx.defer()

    assert mcp.call_tool("plain").is_error and "background='on_demand'" in caplog.text


def test_cancelling_stops_a_call_that_waits_but_not_one_that_has_ended(registry, mcp):
    registry.tool(write, background=True)
    waiting, done = start(mcp, text="a"), start(mcp, text="b")
    assert "changed nothing" in text_of(mcp.call_tool("cancel_call", call_id=waiting))
    assert "cancelled" in text_of(mcp.finish(waiting)) and not mcp.finish(done).is_error
    assert mcp.call_tool("cancel_call", call_id=done).is_error and notes() == ["b"]


def test_a_call_does_not_exist_for_others_or_past_a_tokens_limits(registry, mcp, clerk, boss):
    registry.tool(write, background=True)
    call_id = start(mcp, text="a")
    tokens = [
        AccessToken.objects.issue(clerk, **limits)[0]
        for limits in ({"read_only": True}, {"tools": ["test:other"]})
    ]
    others = [
        MCPClient(boss, registry=registry),
        MCPClient(registry=registry),
        MCPClient(clerk, registry=Registry("other")),
        *(MCPClient(auth=token, registry=registry) for token in tokens),
    ]
    for other in others:
        for tool in ("check_call", "cancel_call"):
            assert "You have no call" in text_of(other.call_tool(tool, call_id=call_id))
    assert "You have no call" in text_of(mcp.call_tool("check_call", call_id="\0"))
    assert not mcp.finish(call_id).is_error


def redeclare(registry):
    def write(text: str, loudly: bool = True) -> None:
        Note.objects.create(text=text)

    del registry.tools["write"]
    registry.tool(write, background=True)


@pytest.mark.parametrize(
    "change, reason",
    [
        (
            lambda r, t: ToolSetting.objects.create(registry="test", name="write", enabled=False),
            "disabled",
        ),
        (lambda r, t: r.tools.pop("write"), "removed"),
        (lambda r, t: redeclare(r), "changed"),
        (lambda r, t: t.revoke(), "no longer valid"),
        (lambda r, t: t.delete(), "no longer valid"),
        (lambda r, t: AccessToken.objects.update(expires_at=t.created_at), "no longer valid"),
        (lambda r, t: AccessToken.objects.update(read_only=True), "read-only"),
        (lambda r, t: Member.objects.update(is_active=False), "no longer valid"),
        (lambda r, t: t.user.user_permissions.clear(), "lacks permission"),
    ],
)
def test_what_was_withdrawn_while_it_waited_means_no_run(registry, db, change, reason):
    registry.tool(write, background=True, permission="desk.add_note")
    user = Member.objects.make("writer", "add_note")
    token = AccessToken.objects.issue(user)[0]
    call_id = start(MCPClient(auth=token, registry=registry), text="a")
    change(registry, token)
    result = MCPClient(user, registry=registry).finish(call_id)
    assert result.is_error and reason in text_of(result) and "changed nothing" in text_of(result)
    assert notes() == []


def test_a_worker_sees_the_requests_host_and_headers_but_not_its_token(declare, http):
    @declare(background=True, annotations=Hint.READ_ONLY)
    def where(ctx: Context) -> list:
        headers = ctx.request.headers
        return [ctx.request.get_host(), headers["X-Team"], hasattr(ctx.request, "session")]

    client = http.but(headers={"X-Team": "blue", "Host": "localhost"})
    call_id = client.call("where")["structuredContent"]["call_id"]
    assert http.token not in str(StoredCall.objects.values().get())
    worker.run(call_id)
    result = http.call("check_call", call_id=call_id)
    assert result["structuredContent"]["result"] == ["localhost", "blue", True]


def test_secrets_are_masked_and_then_erased(registry, mcp):
    @registry.tool(background=True)
    def sign_in(phrase: SecretStr) -> int:
        return len(phrase.get_secret_value())

    call_id = start(mcp, "sign_in", phrase="open sesame")
    assert "sesame" not in str(StoredCall.objects.get().shown_arguments)
    assert text_of(mcp.finish(call_id)) == "11"
    assert "sesame" not in str(StoredCall.objects.values().get())


def test_open_calls_are_capped_for_each_user(registry, mcp, approver, configure):
    configure(MAX_STORED_CALLS_PER_USER=2)
    registry.tool(write, background=True)
    first, _ = start(mcp, text="a"), start(mcp, text="b")
    assert "which is the limit" in text_of(mcp.call_tool("write", text="c"))
    assert start(approver, text="d")
    age(first, "expires_at", seconds=1)
    assert start(mcp, text="e")


def test_results_expire_and_cleanup_removes_them(registry, mcp):
    registry.tool(write, background=True)
    old, new = start(mcp, text="a"), start(mcp, text="b")
    mcp.finish(old), mcp.finish(new)
    age(old, "expires_at", seconds=1)
    assert "expired" in text_of(mcp.call_tool("check_call", call_id=old))
    call_command("mcp", "cleanup")
    assert [call.pk for call in StoredCall.objects.all()] == [new]


def test_a_caller_who_is_not_in_the_database_is_told_so(registry, clerk):
    registry.tool(write, background=True)
    result = MCPClient(clerk, auth=object(), registry=registry).call_tool("write", text="a")
    assert "cannot be checked again" in text_of(result) and not StoredCall.objects.exists()


@pytest.mark.parametrize(
    "options",
    [{"background": "later"}, {"approval": "manager"}, {"rehearse": True, "atomic": False}],
)
def test_a_wrong_option_stops_start_up(registry, options):
    with pytest.raises(DeclarationError):
        registry.tool(write, **options)
