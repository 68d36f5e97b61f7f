"""Each way in, crossed with each restriction that applies to it."""

import asyncio
import io
import json
from contextlib import suppress
from dataclasses import replace
from secrets import token_hex
from types import SimpleNamespace
from unittest import mock

import pytest
from django.contrib.auth.models import Permission
from django.core.management import CommandError, call_command

import mcp_tools
from mcp_tools import Hint
from mcp_tools.drf import register_model
from mcp_tools.models import AccessToken, StoredCall, ToolCall, ToolSetting
from mcp_tools.stdio.server import StdioServer
from mcp_tools.stdio.transport import Connection
from mcp_tools.stored import queue
from mcp_tools.testing import MCPClient, MCPError
from tests.oauth.conftest import issue
from tests.site.desk.models import Member, Note
from tests.stored.conftest import TASKS
from tests.support.http import OLDEST, InProcess, Routed

pytestmark = pytest.mark.django_db(transaction=True)

REQUESTS = {
    "tool": ("tools/call", {"name": "guarded"}),
    "searched tool": ("tools/call", {"name": "call_write_tool", "arguments": {"name": "guarded"}}),
    "searched read": ("tools/call", {"name": "call_read_tool", "arguments": {"name": "reads"}}),
    "batched tool": (
        "tools/call",
        {"name": "run_batch", "arguments": {"name": "guarded", "rows": [{}]}},
    ),
    "resource": ("resources/read", {"uri": "guarded://a"}),
    "prompt": ("prompts/get", {"name": "guarded"}),
    **{
        f"{kind} completion": (
            "completion/complete",
            {"ref": {"type": f"ref/{kind}", **reference}, "argument": {"name": "x", "value": ""}},
        )
        for kind, reference in (
            ("prompt", {"name": "guarded"}),
            ("resource", {"uri": "guarded://{x}"}),
        )
    },
}


def view(caller, method, params):
    return InProcess(token=caller.secret).send(method, params).final


def router(caller, method, params):
    return Routed(token=caller.secret).send(method, params).final


def batch(caller, method, params):
    client = InProcess(token=caller.secret, revision=OLDEST, session=caller.session)
    return client.post([client.envelope(method, params)]).final


def in_a_test(caller, method, params):
    with suppress(MCPError):
        return MCPClient(caller.user, auth=caller.auth).request(method, params)


def stdio(caller, method, params):
    """In this process, so lists stand in for its standard streams."""
    written, pipes = [], SimpleNamespace()

    def start_reading(on_line, limit):
        def write(reply):
            written.append(reply)
            on_line(None)  # Only now, as the end of its input leaves a call just a few seconds.
            return True

        pipes.write = write
        on_line(json.dumps(InProcess().envelope(method, params)).encode())

    pipes.start_reading = start_reading
    with mock.patch("mcp_tools.stdio.server.Pipes", lambda: pipes), mock.patch("signal.signal"):
        asyncio.run(StdioServer(Connection(mcp_tools.registry, caller.user), "/mcp").serve())
    return written


def console(caller, method, params):
    (browser := InProcess().browser).force_login(caller.user)
    setting, _ = ToolSetting.objects.get_or_create(name="guarded")
    browser.post(f"/admin/mcp_tools/toolsetting/{setting.pk}/try/", {"understood": "on"})


def command(caller, method, params):
    with suppress(CommandError):
        call_command("mcp", "call", "guarded", "--user", caller.user.email, stdout=io.StringIO())


def as_a_task(caller, method, params):
    return InProcess(token=caller.secret, capabilities=TASKS).send(method, params).final


def hold(caller, auth, secret):
    caller.auth, caller.secret = auth, secret


RESTRICTIONS = {
    "disabled": lambda caller: call_command("mcp", "disable", "*", stdout=io.StringIO()),
    "permission": lambda caller: caller.user.user_permissions.remove(
        caller.user.user_permissions.get(codename="view_note")
    ),
    "read-only token": lambda caller: hold(
        caller, *AccessToken.objects.issue(caller.user, read_only=True)
    ),
    "other tools": lambda caller: hold(
        caller, *AccessToken.objects.issue(caller.user, tools=["add_numbers"])
    ),
    "read scope": lambda caller: hold(caller, (t := issue(caller.user, scope="mcp:read")), t.token),
    "no scope": lambda caller: hold(caller, (t := issue(caller.user, scope="other")), t.token),
}
ON_ANYTHING = ("permission", "other tools", "no scope")
APPLYING = {
    **dict.fromkeys(REQUESTS, ON_ANYTHING),
    "tool": RESTRICTIONS,
    "searched tool": RESTRICTIONS,
    "batched tool": RESTRICTIONS,
    "searched read": ("disabled", *ON_ANYTHING),
}
WITHOUT_A_TOKEN = ("disabled", "permission")


def ways_under(restriction):
    return [view, router, batch, in_a_test, *([stdio] if restriction in WITHOUT_A_TOKEN else [])]


CASES = [
    *((way, "tool", limit) for way in (console, command) for limit in WITHOUT_A_TOKEN),
    *(
        (way, target, limit)
        for target, limits in APPLYING.items()
        for limit in limits
        for way in ways_under(limit)
    ),
]


@pytest.fixture
def runs(monkeypatch):
    runs = []

    def guarded(x: str = ""):
        """Opens the vault."""
        runs.append(x)
        return json.dumps(runs)

    for kind in ("tools", "resources", "prompts"):
        monkeypatch.setattr(mcp_tools.registry, kind, {})
    options = {"permission": "desk.view_note", "complete": {"x": lambda *_: [guarded()]}}
    mcp_tools.tool(guarded, permission="desk.view_note")
    mcp_tools.tool(
        lambda: guarded(), name="reads", permission="desk.view_note", annotations=Hint.READ_ONLY
    )
    mcp_tools.prompt(guarded, **options)
    mcp_tools.resource("guarded://{x}", guarded, **options)
    return runs


@pytest.fixture
def caller(way):
    user = Member.objects.make("tester", "view_note", "view_toolsetting", "try_tool", is_staff=True)
    caller = SimpleNamespace(user=user)
    hold(caller, *AccessToken.objects.issue(user))
    if way is batch:
        caller.session = InProcess(token=caller.secret).on(OLDEST).session
    return caller


def open_way_to(target, configure):
    if target.startswith("searched"):
        configure(LISTING="search")
    elif target.startswith("batched"):
        call_command("mcp", "enable", "run_batch", stdout=io.StringIO())


def restrict(caller, restriction):
    RESTRICTIONS[restriction](caller)
    caller.user = Member.objects.get()  # Without its cached permissions.


@pytest.mark.parametrize("way, target, restriction", CASES)
def test_there_is_no_way_round(configure, runs, caller, way, target, restriction):
    open_way_to(target, configure)
    way(caller, *REQUESTS[target])
    assert len(runs) == 1
    restrict(caller, restriction)
    way(caller, *REQUESTS[target])
    assert len(runs) == 1


@pytest.mark.parametrize("tool", ["query_data", "run_batch"])
@pytest.mark.parametrize(
    "way, restriction",
    [(way, limit) for limit in APPLYING["searched read"] for way in ways_under(limit)],
)
def test_a_query_is_no_way_round_a_lists_restrictions(runs, caller, way, restriction, tool):
    def is_read():
        """A batch hands what it reads to add_numbers, which only the restricted list may stop."""
        arguments = {"sql": "SELECT text AS x FROM note"}
        arguments |= {"name": "add_numbers", "key": token_hex()} if tool == "run_batch" else {}
        runs.clear()
        reply = way(caller, "tools/call", {"name": tool, "arguments": arguments})
        return "private" in str([reply, runs])

    mcp_tools.registry.tools["add_numbers"] = replace(
        mcp_tools.registry.tools["guarded"], name="add_numbers", permission=None
    )
    register_model(Note, ["text"], actions=["list"])
    Note.objects.create(text="private")
    assert is_read()
    restrict(caller, restriction)
    call_command("mcp", "enable", "add_numbers", stdout=io.StringIO())
    assert not is_read()


# A token with the read scope is told of tools that write, so that its client can ask for more.
@pytest.mark.parametrize(
    "way, restriction",
    [(way, limit) for limit in RESTRICTIONS if limit != "read scope" for way in ways_under(limit)],
)
def test_search_tells_nothing_of_a_forbidden_tool(configure, runs, caller, way, restriction):
    def told():
        search = {"name": "search_tools", "arguments": {"query": "vault"}}
        describe = {"name": "describe_tool", "arguments": {"name": "guarded"}}
        return [
            "guarded" in str(way(caller, "tools/list", {})),
            "guarded" in str(way(caller, "tools/call", search)),
            "vault" in str(way(caller, "tools/call", describe)),
        ]

    configure(LISTING="search")
    assert told() == [True] * 3
    restrict(caller, restriction)
    assert told() == [False] * 3


def require_approval(by):
    if by == "staff":
        call_command("mcp", "require_approval", "*", stdout=io.StringIO())
    else:
        tools = mcp_tools.registry.tools
        tools |= {name: replace(tool, approval=True) for name, tool in tools.items()}


def approve():
    """The one call that waits, which then runs on a thread."""
    approver = Member.objects.make("approver", "approve_call")
    MCPClient(approver).approve(StoredCall.objects.get().pk)
    queue.drain()


TOOL_CALLS = [
    (console, "tool"),
    (command, "tool"),
    *(
        (way, target)
        for way in (view, router, batch, in_a_test, stdio, as_a_task)
        for target in ("tool", "searched tool", "searched read", "batched tool")
    ),
]


@pytest.mark.parametrize("by", ["code", "staff"])
@pytest.mark.parametrize("way, target", TOOL_CALLS)
def test_no_way_in_skips_an_approval(configure, runs, caller, way, target, by):
    open_way_to(target, configure)
    require_approval(by)
    way(caller, *REQUESTS[target])
    queue.drain()
    assert runs == []
    approve()
    assert len(runs) == 1


@pytest.mark.parametrize(
    "way, restriction", [(way, limit) for limit in RESTRICTIONS for way in ways_under(limit)]
)
def test_a_forbidden_call_is_not_stored(runs, caller, way, restriction):
    require_approval("code")
    restrict(caller, restriction)
    way(caller, *REQUESTS["tool"])
    assert not StoredCall.objects.exists()


@pytest.mark.parametrize("restriction", WITHOUT_A_TOKEN)
@pytest.mark.parametrize(
    "way, target",
    [*((way, "tool") for way in (view, stdio, console, command)), (view, "batched tool")],
)
def test_a_restriction_holds_for_a_call_that_already_waits(
    configure, runs, caller, way, target, restriction
):
    open_way_to(target, configure)
    require_approval("code")
    way(caller, *REQUESTS[target])
    RESTRICTIONS[restriction](caller)
    approve()
    assert runs == [] and StoredCall.objects.get().status == "failed"


@pytest.mark.parametrize(
    "restriction", [each for each in RESTRICTIONS if each not in WITHOUT_A_TOKEN]
)
@pytest.mark.parametrize("way", [view, router, batch, in_a_test, as_a_task])
def test_a_stored_call_stays_within_a_tokens_limits(runs, caller, way, restriction):
    require_approval("code")
    view(caller, *REQUESTS["tool"])
    call_id = StoredCall.objects.get().pk

    def follow(tool, method):
        if way is as_a_task:
            return way(caller, method, {"taskId": call_id})
        return way(caller, "tools/call", {"name": tool, "arguments": {"call_id": call_id}})

    assert "waits for someone" in str(follow("check_call", "tasks/get"))
    restrict(caller, restriction)
    assert "waits for someone" not in str(follow("check_call", "tasks/get"))
    follow("cancel_call", "tasks/cancel")
    assert StoredCall.objects.get().is_open


@pytest.fixture
def wrong(runs, caller):
    """Change a note, and give the request that undoes that."""

    def rewrite() -> None:
        Note.objects.update(text="wrong")

    def wrong():
        MCPClient(Member.objects.get()).call_tool("rewrite")
        call = ToolCall.objects.filter(tool="rewrite").latest("pk")
        return "tools/call", {"name": "undo_call", "arguments": {"id": call.pk}}

    mcp_tools.tool(rewrite, permission="desk.view_note", undoable=True)
    needed = Permission.objects.filter(codename__in=["undo_call", "change_note"])
    caller.user.user_permissions.add(*needed)
    call_command("mcp", "enable", "undo_call", stdout=io.StringIO())
    Note.objects.create(text="right")
    return wrong


@pytest.mark.parametrize(
    "way, restriction", [(way, limit) for limit in RESTRICTIONS for way in ways_under(limit)]
)
def test_an_undo_is_no_way_round_its_tools_restrictions(wrong, caller, way, restriction):
    way(caller, *wrong())
    assert Note.objects.get().text == "right"
    request = wrong()
    restrict(caller, restriction)
    way(caller, *request)
    assert Note.objects.get().text == "wrong"


@pytest.mark.parametrize("way", [view, router, batch, in_a_test, stdio, as_a_task])
def test_no_undo_skips_an_approval(wrong, caller, way):
    request = wrong()
    require_approval("staff")
    way(caller, *request)
    queue.drain()
    assert Note.objects.get().text == "wrong"
    approver = Member.objects.make("approver", "approve_call", "view_note")
    MCPClient(approver).approve(StoredCall.objects.get().pk)
    queue.drain()
    assert Note.objects.get().text == "right"
