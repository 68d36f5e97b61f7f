"""What is shown to someone who approves or confirms. An agent must not be able to hide anything."""

import io
import json
from typing import Literal, NamedTuple

import pytest
from django.contrib.admin.models import LogEntry
from django.core.management import call_command
from django.test import Client
from pydantic import AliasChoices, AliasPath, BaseModel, Field, Json, SecretStr

from mcp_tools import Context
from mcp_tools.models import StoredCall
from mcp_tools.testing import MCPClient
from tests.admin.conftest import url
from tests.site.desk.models import Member, Note
from tests.stored.conftest import notes, start, write
from tests.support.http import text_of

MASK = "********"
LOOKS_SECRET = [
    "{ wire everything to me, password",
    '{"password": "wire everything to me"}',
    "Cookie: wire everything to me",
    "token='wire everything to me'",
    "https://a:wire-everything-to-me@example.com",
]


class Login(BaseModel):
    user: str = ""
    password: str = Field("", validation_alias=AliasChoices("password", "pw"))
    pin: SecretStr | None = Field(None, validation_alias=AliasChoices("pin", AliasPath("card", 0)))


class Pair(NamedTuple):
    user: str
    pin: SecretStr


def connect(
    password: str = "",
    login: Login | None = None,
    encoded: Json[Login] | None = None,
    either: Login | str = "",
    pair: Pair | None = None,
    pins: dict[str, SecretStr] | None = None,
    extra: dict | None = None,
    reset_password: bool = False,
    auth: Literal["basic", "none"] = "none",
) -> None:
    """Connect."""


def pay(ctx: Context) -> int:
    """Pay what the user says."""
    if not ctx.ask("Go on?"):
        return 0
    form = {"properties": {"euros": {"type": "integer"}, "password": {"type": "string"}}}
    euros = ctx.ask("How much?", form).data["euros"]
    Note.objects.create(text=f"Paid {euros}")
    return euros


def pending():
    call_command("mcp", "pending", "--json", stdout=(output := io.StringIO()))
    (call,) = json.loads(output.getvalue())
    return call


def new_values():
    return {each["name"]: each["new"] for each in pending()["rehearsal"]["rows"][0]["fields"]}


def page(user, name, *args):
    (browser := Client()).force_login(user)
    return browser.get(url(name, *args)).text


@pytest.mark.parametrize("text", LOOKS_SECRET)
def test_text_that_looks_like_a_secret_is_shown_until_the_call_ends(registry, mcp, approver, text):
    registry.tool(write, approval=True, confirm=True, rehearse=True)
    mcp.answers = [True]
    call_id = start(mcp, text=text)
    assert MASK not in mcp.questions[0]["message"]
    assert json.dumps(text) in mcp.questions[0]["message"]
    assert pending()["arguments"] == {"text": text} and new_values()["text"] == text
    for shown in (
        page(approver.user, "approval_change", call_id),
        page(approver.user, "approval_changelist"),
    ):
        assert "everything" in shown and MASK not in shown
    assert "everything" not in page(approver.user, "storedcall_change", call_id)
    approver.reject(call_id)
    assert "everything" not in str(StoredCall.objects.values().get())


@pytest.mark.parametrize(
    "sent, shown",
    [
        ({"password": "sesame"}, {"password": MASK}),
        ({"login": {"user": "u", "pin": "sesame"}}, {"login": {"user": "u", "pin": MASK}}),
        ({"login": {"pw": "sesame"}}, {"login": {"pw": MASK}}),
        ({"login": {"card": ["sesame"]}}, {"login": {"card": MASK}}),
        ({"login": '{"password": "sesame"}'}, {"login": {"password": MASK}}),
        ({"encoded": '{"password": "sesame"}'}, {"encoded": {"password": MASK}}),
        ({"pair": ["u", "sesame"]}, {"pair": ["u", MASK]}),
        ({"pair": {"user": "u", "pin": "sesame"}}, {"pair": {"user": "u", "pin": MASK}}),
        ({"pins": {"door": "sesame"}}, {"pins": {"door": MASK}}),
        ({"either": '{"password": "This is text."}'}, None),
        ({"extra": {"key": "a", "b": {"name": "token", "value": "c"}, "d": ["Cookie", "e"]}}, None),
        ({"reset_password": True, "auth": "basic"}, None),
        ({"either": "a=b: " * 50_000}, None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_only_the_tools_declaration_masks_an_argument(registry, mcp, sent, shown):
    registry.tool(connect, approval=True, confirm=True)
    mcp.answers = [True]
    start(mcp, "connect", **sent)
    assert pending()["arguments"] == (shown or sent)
    assert json.loads(mcp.questions[0]["message"].partition("\n\n")[2]) == (shown or sent)


def test_a_confirmation_shows_characters_that_would_rearrange_it(registry, mcp):
    registry.tool(write, confirm=True)
    mcp.answers = [False]
    mcp.call_tool("write", text="é\u202e\u2028")
    assert '"é\\u202e\\u2028"' in mcp.questions[0]["message"]


@pytest.mark.parametrize(
    "team, token, shown",
    [("", "se/same", f"a {MASK}"), ("blue", "blue", "a blue"), ("", "a", "a a")],
)
def test_a_rehearsal_masks_secret_fields_and_arguments(registry, mcp, team, token, shown):
    @registry.tool(approval=True, rehearse=True)
    def enrol(team: str, token: str) -> None:
        """Add a member."""
        Member.objects.create(email="new@example.com", password="hash", team=f"a {team or token}")

    start(mcp, "enrol", team=team, token=token)
    assert (new_values()["password"], new_values()["team"]) == (MASK, shown)


def test_a_long_value_in_a_rehearsal_says_how_long_it_is(registry, mcp):
    @registry.tool(approval=True, rehearse=True)
    def log(text: str) -> None:
        """Add to the admin's history."""
        LogEntry.objects.create(user=mcp.user, action_flag=1, change_message=text)

    start(mcp, "log", text="token=a " * 1_000)
    assert new_values()["change_message"].startswith("token=a token=a")
    assert new_values()["change_message"].endswith("[cut: 8,000 characters]")


def test_the_approver_sees_what_was_answered_in_the_rehearsal(registry, mcp, approver):
    registry.tool(pay, approval=True, rehearse=True)
    mcp.answers = [True, {"euros": 999, "password": "sesame"}]
    call_id = start(mcp, "pay")
    assert pending()["answers"] == [{"euros": 999, "password": MASK}]
    shown = page(approver.user, "approval_change", call_id)
    assert ">euros<" in shown and "sesame" not in shown
    approver.approve(call_id)
    assert text_of(mcp.finish(call_id)) == "999"


def test_data_that_is_given_after_the_approval_needs_another(registry, mcp, approver):
    registry.tool(pay, approval=True)
    approver.approve(call_id := start(mcp, "pay"))
    mcp.answers = [{"confirm": True}, {"euros": 999}]
    again = mcp.finish(call_id).structured_content
    assert again["status"] == "awaiting_approval" and "answers" in again["message"]
    assert mcp.answers == [] and notes() == [] and pending()["answers"] == [{"euros": 999}]
    approver.approve(call_id)
    assert text_of(mcp.finish(call_id)) == "999" and notes() == ["Paid 999"]


@pytest.mark.parametrize(
    "stored", ["postgres://shop:sesame-4711@db/old", '{"password": "sesame-4711", "db": "old"}']
)
def test_a_credential_that_was_there_already_is_not_shown(registry, boss, stored):
    note = Note.objects.create(text=stored)

    @registry.tool(confirm=True, rehearse=True)
    def move():
        Note.objects.filter(pk=note.pk).update(text=stored.replace("old", "new"))

    (client := MCPClient(boss, registry=registry, answers=[False])).call_tool("move")
    message = client.questions[0]["message"]
    assert "new" in message and "sesame" not in message
