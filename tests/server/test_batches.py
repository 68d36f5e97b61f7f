"""run_batch, over hand-written tools. tests/modeladmin and tests/drf have it over the others."""

import json

import pytest
from django.core import mail
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.utils.html import escape
from pydantic import BaseModel, SecretStr

from mcp_tools import Context, Hint, ToolError
from mcp_tools.builtin import batch
from mcp_tools.calls import catalog
from mcp_tools.calls.callers import Caller
from mcp_tools.models import AccessToken, StoredCall, ToolCall, ToolSetting
from mcp_tools.testing import MCPClient, MCPError
from tests.site.desk.models import Member, Note
from tests.stored.conftest import notes
from tests.support.http import text_of


def write(text: str) -> dict:
    if text == "bad":
        raise ToolError("That text is bad.")
    mail.send_mail(text, "", None, ["a@example.com"])
    return {"id": Note.objects.create(text=text).pk, "parts": [text]}


def rename(id: int, text: str) -> None:
    Note.objects.filter(pk=id).update(text=text)


def count() -> int:
    return Note.objects.count()


@pytest.fixture(autouse=True)
def tools(registry, db):
    ToolSetting.objects.create(registry="test", name="run_batch", enabled=True)
    registry.tool(write)
    registry.tool(rename)
    registry.tool(count, annotations=Hint.READ_ONLY)


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def rows(*texts):
    return [{"text": text} for text in texts]


def value(client, **arguments):
    result = client.call_tool("run_batch", arguments)
    assert not result.is_error, text_of(result)
    return result.structured_content


def failure(client, **arguments):
    result = client.call_tool("run_batch", arguments)
    assert result.is_error, text_of(result)
    return text_of(result)


def test_it_starts_off_among_hand_written_tools(mcp):
    assert "run_batch" in [tool.name for tool in mcp.list_tools()]
    ToolSetting.objects.all().delete()
    catalog.invalidate()
    assert [tool.name for tool in mcp.list_tools()] == ["count", "rename", "write"]


def test_it_is_not_listed_to_someone_who_cannot_write(registry, clerk):
    client = MCPClient(
        registry=registry, auth=AccessToken.objects.issue(clerk, tools=["test:count"])[0]
    )
    assert not {"run_batch", "check_call"} & {tool.name for tool in client.list_tools()}


def test_calls_run_in_order_with_one_entry_in_the_log(mcp):
    first = {"$result": "0.id"}
    calls = [call("write", text="a"), call("rename", id=first, text="b"), {"name": "count"}]
    result = value(mcp, calls=calls)
    key = Note.objects.get(text="b").pk
    assert result == {
        "calls": 3,
        "tools": {"write": 1, "rename": 1, "count": 1},
        "ids": {"0": key},
        "results": {"0": {"id": key, "parts": ["a"]}, "2": 1},
    }
    entry = ToolCall.objects.get()
    assert (entry.tool, entry.tools, entry.outcome) == ("run_batch", "write rename count", "ok")
    assert [change.action for change in entry.changes.all()] == ["created"]
    assert [each.progress for each in mcp.progress] == [1, 2, 3] and len(mail.outbox) == 1


def test_a_failure_keeps_nothing_and_names_its_call(mcp):
    message = failure(mcp, name="write", rows=rows("a", "bad", "c"))
    assert "rows.1 (write) failed" in message and "That text is bad." in message
    assert "outside the database has happened" in message
    assert (notes(), mail.outbox, ToolCall.objects.get().outcome) == ([], [], "error")
    assert "text: Field required" in failure(mcp, name="write", rows=[{"text": "a"}, {}])


def test_a_crash_shows_only_its_reference(mcp, registry):
    registry.tool(lambda: {}["private"], name="crash")
    message = failure(mcp, calls=[call("write", text="a"), call("crash")])
    assert ToolCall.objects.get().reference in message and "private" not in message
    assert notes() == []


@pytest.mark.parametrize(
    "arguments",
    [
        {"name": "write", "rows": '[{"text": "a"}]'},
        {"name": "write", "rows": ['{"text": "a"}'], "calls": [], "sql": "", "key": None},
        {"calls": [{"name": "write", "arguments": '{"text": "a"}'}], "name": "null", "key": 7},
    ],
)
def test_it_reads_arguments_as_clients_send_them(mcp, arguments):
    assert value(mcp, **arguments)["calls"] == 1 and notes() == ["a"]


@pytest.mark.parametrize(
    "arguments, problem",
    [
        ({}, "Send either"),
        ({"name": "write", "rows": []}, "Send either"),
        ({"name": "write", "rows": rows("a"), "calls": [call("count")]}, "Send either"),
        ({"name": "write", "row": []}, "Unknown argument"),
        ({"calls": [{"name": "write", "text": "a"}]}, "calls.0.text"),
        ({"calls": [{}]}, "calls.0.name: Field required"),
        ({"name": "write", "rows": ["a"]}, "rows.0: Input should be an object"),
        ({"name": "write", "rows": rows("a") * 2001}, "2,001 calls, and a batch takes 2,000"),
        ({"calls": [call("write", text="a"), call("wirte")]}, "Unknown tool"),
        ({"calls": [call("run_batch")]}, "run_batch cannot be in a batch"),
        ({"calls": [call("check_call")]}, "Name the tool that does the work"),
        ({"calls": [call("write", text="a"), call("loose")]}, "It has no transaction"),
        ({"name": "write", "rows": rows({"$result": "0.id"})}, "number of an earlier call"),
        ({"name": "write", "rows": rows("a", {"$result": "0.pk"})}, "0 has id, parts"),
        ({"name": "write", "rows": rows("a", {"$result": "0.parts.1"})}, "has 1 items"),
    ],
)
def test_a_mistake_is_named(mcp, registry, arguments, problem):
    registry.tool(write, name="loose", atomic=False)
    assert problem in failure(mcp, **arguments) and notes() == []


def test_a_hidden_tool_passes_for_a_missing_one(mcp, registry):
    missing = failure(mcp, calls=[call("vault")])
    registry.tool(count, name="vault", permission="desk.view_note")
    assert failure(mcp, calls=[call("vault")]) == missing


def test_a_permission_is_asked_before_each_call(mcp, registry):
    registry.tool(write, name="twice", permission=lambda ctx: Note.objects.count() < 2)
    assert "rows.2 (twice) failed" in failure(mcp, name="twice", rows=rows("a", "b", "c"))


def test_each_call_counts_against_its_tools_rate(mcp, registry):
    registry.tool(write, name="rare", throttle="3/day")
    assert "is 3/day, and these are 4" in failure(mcp, name="rare", rows=rows(*"abcd"))
    value(mcp, name="rare", rows=rows("a", "b"))
    assert "no room for 2 calls" in failure(mcp, name="rare", rows=rows("c", "d"))
    assert [mcp.call_tool("rare", text="e").is_error for _ in range(2)] == [False, True]


def test_a_read_keeps_nothing(mcp, registry):
    registry.tool(write, name="adds", annotations=Hint.READ_ONLY)
    registry.tool(rename, name="edits", annotations=Hint.READ_ONLY)
    result = value(mcp, calls=[call("write", text="a"), call("adds", text="b"), call("count")])
    assert (notes(), result["results"]["2"], len(mail.outbox)) == (["a"], 1, 1)
    assert "Nothing was kept" in result["notices"][0]["text"]
    assert ToolCall.objects.get().changes.count() == 1
    assert "may only read" in failure(mcp, calls=[call("edits", id=result["ids"]["0"], text="c")])


def test_an_async_tool_joins_the_transaction(mcp, registry):
    @registry.tool
    async def later(text: str) -> None:
        await Note.objects.acreate(text=text)

    failure(mcp, calls=[call("later", text="a"), call("write", text="bad")])
    value(mcp, name="later", rows=rows("b", "c"))
    assert notes() == ["b", "c"] and ToolCall.objects.latest("pk").changes.count() == 2


def test_a_tools_own_timeout_holds(mcp, registry, advance_timers):
    @registry.tool(timeout=0.01)
    def slow(ctx: Context) -> None:
        advance_timers(0.01)
        while not ctx.cancelled:
            pass

    assert "timed out after 0.01" in failure(mcp, calls=[call("write", text="a"), call("slow")])
    assert notes() == []


def test_a_call_cannot_ask_a_question(mcp, registry):
    @registry.tool
    def asks(ctx: Context) -> bool:
        return ctx.ask("Sure?", default=True).accepted

    assert "called on its own" in failure(mcp, calls=[call("asks")])


def test_commit_hooks_wait_for_the_whole_batch(mcp, registry, transactional_db):
    found = []
    registry.tool(lambda: transaction.on_commit(lambda: found.append(notes())), name="hook")
    failure(mcp, calls=[call("hook"), call("write", text="bad")])
    value(mcp, calls=[call("hook"), call("write", text="a")])
    assert found == [["a"]]


def test_long_results_of_writes_are_left_out_with_a_notice(mcp):
    result = value(mcp, name="write", rows=rows("a" * 200) * 12)
    assert len(result["ids"]) == 12 and "results" not in result
    assert "too long" in result["notices"][0]["text"]


def test_a_key_makes_a_retry_safe(mcp, registry, boss):
    registry.tool(write, name="once", throttle="2/day", confirm=True)
    mcp.answers = [True]
    first, again = (value(mcp, name="once", rows=rows("a"), key="k") for _ in range(2))
    assert first == again and notes() == ["a"] and mcp.questions == []
    assert "other arguments" in failure(mcp, name="once", rows=rows("b"), key="k")
    value(MCPClient(boss, registry=registry), name="write", rows=rows("c"), key="k")
    failure(mcp, name="write", rows=rows("bad"), key="free")
    value(mcp, name="write", rows=rows("d"), key="free")
    assert notes() == ["a", "c", "d"]


def test_a_key_finds_the_waiting_batch_of_a_caller_with_a_long_identity(mcp, registry, monkeypatch):
    identify = Caller.__post_init__

    def in_a_tenant(caller):  # A UUID and a schema's name together can outgrow the column.
        identify(caller)
        caller.identity += "@" + "t" * 100

    monkeypatch.setattr(Caller, "__post_init__", in_a_tenant)
    registry.tool(write, name="guarded", approval=True)
    first, again = (value(mcp, name="guarded", rows=rows("a"), key="k") for _ in range(2))
    assert again["call_id"] == first["call_id"] == StoredCall.objects.get().pk


def test_one_confirmation_shows_every_call(mcp, registry):
    registry.tool(write, name="careful", confirm="Really write it?", throttle="2/day")
    calls = [call("careful", text="a"), call("write", text="b"), call("careful", text="c")]
    mcp.answers = [True]
    value(mcp, calls=calls)
    (question,) = mcp.questions
    lines = question["message"].splitlines()
    assert "careful: Really write it?" in lines
    assert [json.loads(line.strip(" ,")) for line in lines if '"text"' in line] == calls


def test_nobody_confirms_a_batch_that_cannot_work(mcp, registry):
    registry.tool(write, name="careful", confirm=True)
    assert "Field required" in failure(mcp, name="careful", rows=[{"text": "a"}, {}])
    calls = [call("count"), call("careful", text={"$result": "0"})]
    assert "Make the read first" in failure(mcp, calls=calls)
    mcp.answers = [False]
    assert "declined" in failure(mcp, name="careful", rows=rows("a")) and notes() == []


def test_its_approver_must_hold_every_permission(mcp, registry):
    registry.tool(write, name="one", approval="desk.add_note")
    registry.tool(write, name="other", approval=True)
    arguments = {"calls": [call("one", text="a"), call("other", text="b")], "key": "k"}
    call_id = value(mcp, **arguments)["call_id"]
    assert value(mcp, **arguments)["call_id"] == call_id and notes() == []
    for name in ("add_note", "approve_call"):
        with pytest.raises(PermissionDenied, match="add_note and mcp_tools"):
            MCPClient(Member.objects.make(name, name)).approve(call_id)
    MCPClient(Member.objects.make("both", "add_note", "approve_call")).approve(call_id)
    assert mcp.finish(call_id).structured_content == value(mcp, **arguments)
    assert notes() == ["a", "b"]


def test_a_tool_that_comes_to_need_approval_holds_up_a_stored_batch(mcp, registry, boss):
    registry.tool(write, name="one", approval="desk.add_note")
    call_id = value(mcp, calls=[call("one", text="a"), call("write", text="b")])["call_id"]
    MCPClient(boss).approve(call_id)
    ToolSetting.objects.create(registry="test", name="write", approval=True)
    catalog.invalidate()
    assert mcp.finish(call_id).structured_content["status"] == "awaiting_approval"
    assert notes() == []


def test_it_is_rehearsed_only_if_each_of_its_tools_may_be(mcp, registry, boss):
    registry.tool(write, name="shown", approval=True, rehearse=True)
    calls = [call("shown", text="a"), call("write", text="b")]
    assert "write cannot be" in failure(mcp, calls=calls)
    call_id = value(mcp, name="shown", rows=rows("a", "b"), key="k")["call_id"]
    assert len(json.loads(StoredCall.objects.get().rehearsal)["mail"]) == 2
    assert (notes(), mail.outbox) == ([], [])
    MCPClient(boss).approve(call_id)
    assert mcp.finish(call_id).structured_content["calls"] == 2 and len(mail.outbox) == 2


def test_a_large_batch_runs_in_the_background(registry, clerk, monkeypatch):
    monkeypatch.setattr(batch, "MAX_IN_FOREGROUND", 2)
    token = AccessToken.objects.issue(clerk, tools=["test:write"])[0]
    client = MCPClient(registry=registry, auth=token)
    started = value(client, name="write", rows=rows("a", "b", "c"))
    assert (started["status"], notes()) == ("working", [])
    assert client.finish(started["call_id"]).structured_content["calls"] == 3
    client.auth = AccessToken.objects.issue(clerk, tools=["test:rename"])[0]
    assert "no call" in text_of(client.call_tool("check_call", call_id=started["call_id"]))


@pytest.mark.parametrize("seconds", [0, 3600])
def test_a_worker_asks_a_permission_inside_the_middleware(mcp, registry, recheck_after, seconds):
    def has_a_session(ctx):
        return not StoredCall.objects.exists() or hasattr(ctx.request, "session")

    registry.tool(write, name="slow", background=True, permission=has_a_session)
    recheck_after(seconds)
    call_id = value(mcp, name="slow", rows=rows("a"))["call_id"]
    assert mcp.finish(call_id).structured_content["calls"] == 1


seen = []


def no_renaming(call_next):
    def middleware(call):
        seen.append(call.tool)
        if call.tool == "rename":
            raise ToolError("No renaming.")
        return call_next(call)

    return middleware


def test_call_middleware_sees_the_batch_and_each_call(mcp, configure):
    configure(CALL_MIDDLEWARE=[f"{__name__}.no_renaming"])
    calls = [call("write", text="a"), call("rename", id=1, text="b")]
    assert "No renaming." in failure(mcp, calls=calls)
    assert (seen, notes()) == (["run_batch", "write", "rename"], [])


def test_a_tool_that_requires_tasks_still_does(mcp, registry):
    registry.tool(write, name="task", background="required")
    with pytest.raises(MCPError):
        mcp.call_tool("run_batch", name="task", rows=rows("a"))


class Tree(BaseModel):
    pin: SecretStr
    below: "list[Tree]" = []


def plant(tree: Tree, text: str = "") -> None:
    Note.objects.create(text=tree.below[0].pin.get_secret_value())


def test_each_calls_secrets_stay_out_of_the_log(mcp, registry):
    registry.tool(plant, confirm=True)
    tree = {"pin": "first-hidden", "below": [{"pin": "second-hidden"}]}
    mcp.answers = [True]
    value(mcp, calls=[call("write", text="plain"), call("plant", tree=tree)])
    asked = mcp.questions[0]["message"]
    failure(mcp, name="plnat", rows=[{"x": "third-hidden"}])
    failure(mcp, name="plant", rows=json.dumps([{"tree": tree, "text": []}]))
    logged = str([(each.arguments, each.detail) for each in ToolCall.objects.all()])
    changes = str(list(ToolCall.objects.values_list("changes__fields", "changes__name")))
    assert "plain" in asked and "plain" in logged and "hidden" not in asked + logged + changes
    calls = [call("write", text="a"), call("plant", tree={"pin": {"$result": "0.parts.0"}})]
    mcp.answers = [True]
    assert "A secret cannot come from" in failure(mcp, calls=calls)
    many = [{"tree": {"pin": str(number)}} for number in range(201)]
    assert "at most 200 secrets" in failure(mcp, name="plant", rows=many)


def test_its_approval_page_has_a_line_for_each_call(mcp, registry, client):
    registry.tool(write, name="one", approval="desk.add_note")
    registry.tool(write, name="other", approval="desk.change_note")
    calls = [call("one", text="<b>a</b>"), call("other", text="b")]
    page = f"/admin/mcp_tools/approval/{value(mcp, calls=calls)['call_id']}/change/"
    client.force_login(Member.objects.make("half", "add_note", is_staff=True))
    assert client.get(page).status_code != 200
    client.force_login(Member.objects.make("both", "add_note", "change_note", is_staff=True))
    shown = client.get(page).text
    assert all(escape(json.dumps(each)) in shown for each in calls) and 'value="approve"' in shown
