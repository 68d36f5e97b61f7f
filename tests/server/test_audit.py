import json
import logging
from typing import Annotated

import pytest
from django.db.models.signals import pre_save
from pydantic import AfterValidator, BaseModel, Secret, SecretStr, field_validator

from mcp_tools import Context, Hint, ToolError, signals
from mcp_tools.models import AccessToken, ToolCall
from mcp_tools.testing import MCPError
from tests.site.desk.models import Note, Tag
from tests.support.http import text_of


@pytest.fixture
def connect():
    connected = []

    def connect(signal, receiver, **options):
        signal.connect(receiver, **options)
        connected.append((signal, receiver, options))

    yield connect
    for signal, receiver, options in connected:
        signal.disconnect(receiver, **options)


def test_a_row_says_who_did_what_and_outlives_them(http, clerk):
    http.call("add_numbers", a=40, b=2)
    clerk.delete()
    row = ToolCall.objects.get()
    assert (row.tool, row.arguments, row.outcome) == ("add_numbers", {"a": 40, "b": 2}, "ok")
    assert (row.username, row.token_name, row.user, row.token) == (
        "clerk@example.com",
        "laptop",
        None,
        None,
    )
    assert (row.client, row.revision, row.detail) == ("tests", "2026-07-28", "")
    assert row.result_size == len(
        '{"content":[{"type":"text","text":"42"}],"structuredContent":{"result":42}}'
    )


def test_every_kind_of_attempt_is_recorded(registry, mcp):
    registry.tool(lambda: 1, name="guarded", permission="desk.view_note")
    registry.tool(lambda: 1, name="careful", confirm=True)
    for name in ("guarded", "missing"):
        with pytest.raises(MCPError):
            mcp.call_tool(name)
    mcp.answers = [False]
    mcp.call_tool("careful")
    mcp.call_tool("careful", extra=1)
    outcomes = ToolCall.objects.order_by("pk").values_list("outcome", flat=True)
    assert list(outcomes) == ["denied", "invalid", "cancelled", "invalid"]


def test_a_write_does_not_commit_without_its_row(registry, mcp, connect):
    def refuse(**kwargs):
        raise RuntimeError("No room.")

    registry.tool(lambda: Note.objects.create().pk, name="write")
    registry.tool(lambda: "read", name="read", annotations=Hint.READ_ONLY)
    connect(pre_save, refuse, sender=ToolCall)
    assert mcp.call_tool("write").is_error and not Note.objects.exists()
    assert text_of(mcp.call_tool("read")) == "read"


@pytest.mark.django_db(transaction=True)
def test_a_tool_may_delete_its_own_caller(registry, mcp, clerk):
    @registry.tool
    def leave(ctx: Context):
        type(ctx.user).objects.filter(pk=ctx.user.pk).delete()

    mcp.auth = AccessToken.objects.issue(clerk)[0]
    assert not mcp.call_tool("leave").is_error


@pytest.mark.parametrize(
    "mode, stored", [("all", ["read", "write"]), ("writes", ["write"]), ("off", [])]
)
def test_the_setting_chooses_what_is_stored(registry, mcp, configure, mode, stored):
    configure(AUDIT=mode)
    registry.tool(lambda: 1, name="read", annotations=Hint.READ_ONLY)
    registry.tool(lambda: 1, name="write")
    mcp.call_tool("read")
    mcp.call_tool("write")
    assert sorted(ToolCall.objects.values_list("tool", flat=True)) == stored


class Card(BaseModel):
    pin: SecretStr | None = None
    label: str = ""

    @field_validator("pin")
    @classmethod
    def is_short(cls, pin):
        raise ValueError(f"{pin.get_secret_value()!r} is too long")


@pytest.mark.parametrize("encode", [lambda value: value, json.dumps])
def test_secrets_are_masked_at_any_depth_and_in_messages(registry, mcp, encode):
    @registry.tool
    def pay(cards: list[Card], options: dict): ...

    cards, options = (
        [{"pin": "hunter2\n", "label": "mine"}],
        {"deep": [{"API_Key": {"v": "hunter3"}}]},
    )
    assert "hunter2" in text_of(mcp.call_tool("pay", cards=encode(cards), options=encode(options)))
    row = ToolCall.objects.get()
    assert row.arguments == {
        "cards": [{"pin": "********", "label": "mine"}],
        "options": {"deep": [{"API_Key": "********"}]},
    }
    assert "'********' is too long" in row.detail


def test_large_arguments_are_cut_with_a_mark(http):
    deep = json.loads("[" * 90 + "]" * 90)
    http.call("add_numbers", text="x" * 50_000, deep=deep, huge=10**30, many=["y" * 500] * 500)
    stored = ToolCall.objects.get().arguments
    assert stored["text"].endswith("… [cut: 50,000 characters]")
    assert stored["many"][-1].startswith("[cut: ") and "nested too deeply" in json.dumps(
        stored["deep"]
    )
    assert len(json.dumps(stored)) < 25_000


def test_signals_and_one_log_record_and_a_failing_receiver_breaks_nothing(
    registry, mcp, connect, caplog
):
    seen = []

    def called(sender, context, arguments, **kwargs):
        seen.append((sender.name, context.user.get_username(), arguments))
        raise RuntimeError

    def finished(call, **kwargs):
        seen.append(call.outcome)
        raise RuntimeError

    @registry.tool
    async def sign_in(password: str):
        return "in"

    connect(signals.tool_called, called)
    connect(signals.tool_finished, finished)
    with caplog.at_level(logging.INFO, "mcp_tools.calls"):
        assert text_of(mcp.call_tool("sign_in", password="hunter2")) == "in"
    assert seen == [("sign_in", "clerk@example.com", {"password": "********"}), "ok"]
    (record,) = [record for record in caplog.records if record.name == "mcp_tools.calls"]
    assert (record.mcp_call["tool"], record.mcp_call["outcome"]) == ("sign_in", "ok")


def test_a_name_cannot_forge_a_log_line(mcp, caplog):
    with caplog.at_level(logging.INFO, "mcp_tools.calls"), pytest.raises(MCPError):
        mcp.call_tool("x\nINFO forged")
    assert "\n" not in caplog.records[0].getMessage()


@pytest.mark.parametrize(
    "arguments", [{"pin": "9182"}, {"PIN": "9182"}, {"args": {"pin": "9182"}}], ids=str
)
def test_a_secret_is_masked_even_under_the_wrong_name(registry, mcp, arguments):
    @registry.tool
    def unlock(pin: Secret[str]): ...

    mcp.call_tool("unlock", arguments)
    assert ToolCall.objects.get().arguments == dict.fromkeys(arguments, "********")


@pytest.mark.parametrize("atomic", [True, False])
def test_tool_called_is_only_for_runs_and_shares_an_id_with_tool_finished(
    registry, mcp, connect, atomic
):
    events = []

    def called(call_id, **kwargs):
        events.append((call_id, "called"))
        Note.objects.create(text="by the receiver")

    def finished(call_id, call, **kwargs):
        events.append((call_id, call.outcome))

    @registry.tool(confirm=True, atomic=atomic)
    def pay(amount: int):
        raise ToolError("No funds.")

    connect(signals.tool_called, called)
    connect(signals.tool_finished, finished)
    mcp.answers = [False, True]
    for amount in ("lots", 1, 1):
        mcp.call_tool("pay", amount=amount)
    ids, names = zip(*events, strict=True)
    assert names == ("invalid", "asked", "cancelled", "asked", "called", "error")
    assert [ids.index(id) for id in ids] == [0, 1, 1, 3, 3, 3]
    assert Note.objects.count() == (not atomic)


def test_a_tool_called_receiver_changes_nothing_about_the_call(registry, mcp, connect):
    validated = []

    def clash(**kwargs):
        Tag.objects.create(name="twice")
        Tag.objects.create(name="twice")

    @registry.tool
    def write(text: Annotated[str, AfterValidator(lambda text: validated.append(text) or text)]):
        Note.objects.create(text=text)

    connect(signals.tool_called, lambda **kwargs: Note.objects.create(text="by a receiver"))
    mcp.call_tool("write", text="once")
    assert validated == ["once"]
    assert [each.name for each in ToolCall.objects.get().changes.all()] == ["once"]
    connect(signals.tool_called, clash)
    assert not mcp.call_tool("write", text="again").is_error
    assert Note.objects.filter(text="again").exists()
