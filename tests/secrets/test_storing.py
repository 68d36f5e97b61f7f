"""What is kept of a call is masked or sealed."""

import io

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connection
from pydantic import BaseModel, Field, SecretStr

from mcp_tools import Context, ToolError
from mcp_tools.changes.data import for_display
from mcp_tools.models import AccessToken, Session, StoredCall, ToolCall
from mcp_tools.stored import worker
from mcp_tools.testing import MCPClient
from tests.admin.conftest import url
from tests.secrets.conftest import KEY, MASK
from tests.stored.conftest import TASKS, notes, start, write
from tests.support.http import SESSION, STATELESS, text_of

HEADER = "header-7731c0ffee"


def our_tables():
    """As the database has them, and not as a field would read them."""
    with connection.cursor() as cursor:
        return "".join(
            str(cursor.fetchall())
            for model in apps.get_app_config("mcp_tools").get_models()
            if cursor.execute(f"SELECT * FROM {model._meta.db_table}") or True
        )


class Login(BaseModel):
    code: SecretStr = Field(max_length=40)


def connect(login: Login, ctx: Context, bank: str = "") -> None:
    """Connect, and repeat every secret on the way."""
    said = f"{login.code.get_secret_value()} and {ctx.request.headers.get('X-Api-Key')}"
    ctx.progress(1, message=f"Trying {said}")
    ctx.ask(f"Use {said}?")
    raise ToolError(f"The bank refused {said}.")


def test_a_waiting_call_keeps_no_secret_in_clear_at_any_step(declare, http, clerk, boss):
    declare(connect, approval=True)
    params = {"name": "connect", "arguments": {"login": {"code": KEY}}}
    reply = http.send("tools/call", params, {"X-Api-Key": HEADER}).final
    call_id, kept = reply["result"]["structuredContent"]["call_id"], our_tables()
    MCPClient(boss).approve(call_id)
    kept += our_tables()
    worker.run(call_id)  # As far as its question.
    kept += our_tables()
    mcp = MCPClient(clerk, answers=[True])
    assert text_of(mcp.finish(call_id)) == f"The bank refused {KEY} and {HEADER}."
    kept += our_tables()
    assert (KEY in kept, HEADER in kept) == (False, False)
    assert ToolCall.objects.get(tool="connect").detail == f"The bank refused {MASK} and {MASK}."


@pytest.mark.parametrize("login", [{"code": KEY * 2}, {"code": [KEY]}, {"cod": KEY}, KEY, [KEY]])
def test_a_secret_that_is_refused_is_not_kept(registry, mcp, login):
    registry.tool(connect)
    assert mcp.call_tool("connect", login=login).is_error
    assert KEY not in our_tables()


@pytest.mark.parametrize("revision", [SESSION, STATELESS])
def test_our_token_in_a_clients_name_is_masked(declare, http, clerk, revision):
    token = AccessToken.objects.issue(clerk, "other")[1]
    declare(write, approval=True)
    client = http.but(name=f"agent {token}").on(revision)
    client.send("tools/call", {"name": "write", "arguments": {"text": "a"}}).final  # noqa: B018
    assert ToolCall.objects.get().client == StoredCall.objects.get().client == f"agent {MASK}"
    assert token not in our_tables()


def test_our_token_in_a_clients_version_is_masked(http, clerk):
    token = AccessToken.objects.issue(clerk, "other")[1]
    info = {"name": "agent", "version": f"{'1.' * 10}{token}"}  # It is cut at 50 characters.
    params = {"protocolVersion": SESSION, "capabilities": {}, "clientInfo": info}
    assert http.but(revision=None).send("initialize", params).status == 200
    assert Session.objects.get().client_version == "1." * 10 + MASK


def test_a_call_outlives_a_change_of_key_with_a_fallback(registry, mcp, boss, settings):
    registry.tool(write, approval=True)
    call_id = start(mcp, text="kept")
    settings.SECRET_KEY_FALLBACKS, settings.SECRET_KEY = [settings.SECRET_KEY], "new" * 20
    MCPClient(boss, registry=registry).approve(call_id)
    assert not mcp.finish(call_id).is_error
    settings.SECRET_KEY_FALLBACKS = []
    assert (notes(), mcp.finish(call_id).is_error) == (["kept"], False)


def ask(ctx: Context) -> bool:
    """Ask."""
    return bool(ctx.ask("Go on?"))


@pytest.mark.parametrize("state", ["awaiting_approval", "queued", "input_required", "finished"])
def test_a_call_whose_key_is_lost_says_so(registry, mcp, clerk, boss, client, settings, state):
    registry.tool(ask if state == "input_required" else write, name="job", approval=True)
    call_id = start(mcp, "job", **({} if state == "input_required" else {"text": "a"}))
    if state != "awaiting_approval":
        MCPClient(boss, registry=registry).approve(call_id)
    if state in ("input_required", "finished"):
        worker.run(call_id)
    assert StoredCall.objects.get().status == state
    settings.SECRET_KEY = "new" * 20

    client.force_login(boss)
    for page in ("approval", "storedcall"):
        assert client.get(url(f"{page}_change", call_id)).status_code in (200, 302, 404)
    call_command("mcp", "pending", stdout=io.StringIO())
    tasks = MCPClient(clerk, registry=registry, capabilities=TASKS)
    assert tasks.request("tasks/get", {"taskId": call_id})["taskId"] == call_id
    if state == "awaiting_approval":
        MCPClient(boss, registry=registry).approve(call_id)
    result = mcp.finish(call_id)
    assert result.is_error and "SECRET_KEY was changed" in text_of(result)
    assert notes() == (["a"] if state == "finished" else [])


def test_a_setting_whose_key_names_a_secret_has_its_value_masked():
    def shown(key):
        fields = [{"name": "value", "old": "sk-1", "new": "sk-2"}]
        row = {"model": "gone.Setting", "pk": "1", "name": "", "keywords": key, "fields": fields}
        return for_display({"rows": [row]})["rows"][0]["fields"][0]["old"]

    assert (shown("STRIPE_SECRET_KEY"), shown("SITE_NAME")) == (MASK, "sk-1")
