"""Each way in, crossed with each restriction that applies to it."""

import io
import json
from contextlib import suppress
from types import SimpleNamespace

import pytest
from django.core.management import CommandError, call_command

import mcp_tools
from mcp_tools.models import AccessToken, ToolSetting
from mcp_tools.testing import MCPClient, MCPError
from tests.oauth.conftest import issue
from tests.site.desk.models import Member
from tests.support.http import OLDEST, InProcess, Routed

pytestmark = pytest.mark.django_db(transaction=True)

REQUESTS = {
    "tool": ("tools/call", {"name": "guarded"}),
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
    InProcess(token=caller.secret).send(method, params)


def router(caller, method, params):
    Routed(token=caller.secret).send(method, params)


def batch(caller, method, params):
    client = InProcess(token=caller.secret, revision=OLDEST, session=caller.session)
    client.post([client.envelope(method, params)])


def in_a_test(caller, method, params):
    with suppress(MCPError):
        MCPClient(caller.user, auth=caller.auth).request(method, params)


def console(caller, method, params):
    (browser := InProcess().browser).force_login(caller.user)
    setting, _ = ToolSetting.objects.get_or_create(name="guarded")
    browser.post(f"/admin/mcp_tools/toolsetting/{setting.pk}/try/", {"understood": "on"})


def command(caller, method, params):
    with suppress(CommandError):
        call_command("mcp", "call", "guarded", "--user", caller.user.email, stdout=io.StringIO())


def hold(caller, auth, secret):
    caller.auth, caller.secret = auth, secret


RESTRICTIONS = {
    "disabled": lambda caller: call_command("mcp", "disable", "guarded", stdout=io.StringIO()),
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
CASES = [
    *((way, "tool", limit) for way in (console, command) for limit in ("disabled", "permission")),
    *(
        (way, target, limit)
        for way in (view, router, batch, in_a_test)
        for target in REQUESTS
        for limit in (
            RESTRICTIONS if target == "tool" else ("permission", "other tools", "no scope")
        )
    ),
]


@pytest.mark.parametrize("way, target, restriction", CASES)
def test_there_is_no_way_round(monkeypatch, way, target, restriction):
    runs = []

    def guarded(x: str = ""):
        runs.append(x)
        return json.dumps(runs)

    for kind in ("tools", "resources", "prompts"):
        monkeypatch.setattr(mcp_tools.registry, kind, {})
    options = {"permission": "desk.view_note", "complete": {"x": lambda *_: [guarded()]}}
    mcp_tools.tool(guarded, permission="desk.view_note")
    mcp_tools.prompt(guarded, **options)
    mcp_tools.resource("guarded://{x}", guarded, **options)
    user = Member.objects.make("tester", "view_note", "view_toolsetting", "try_tool", is_staff=True)
    caller = SimpleNamespace(user=user)
    hold(caller, *AccessToken.objects.issue(user))
    caller.session = InProcess(token=caller.secret).on(OLDEST).session

    way(caller, *REQUESTS[target])
    assert len(runs) == 1
    RESTRICTIONS[restriction](caller)
    caller.user = Member.objects.get()  # Without its cached permissions.
    way(caller, *REQUESTS[target])
    assert len(runs) == 1
