"""One call is one row with one ending, however many rounds it takes."""

import io
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from mcp_types import CallToolResult, TextContent

from mcp_tools import Context, ToolError, signals
from mcp_tools.calls import limits, rounds
from mcp_tools.calls.audit import Record
from mcp_tools.calls.state import CallState
from mcp_tools.database.internals import adopt_transactions
from mcp_tools.http import authentication
from mcp_tools.models import AccessToken, CallHistory, ToolCall, ToolSetting
from mcp_tools.models.audit import Outcome
from mcp_tools.protocol.clients import Client
from mcp_tools.server.local import LocalTransport
from mcp_tools.site.requests import make_request
from tests.server.test_audit import connect  # noqa: F401
from tests.site.desk.models import Note
from tests.support.http import SESSION, STATELESS


def story():
    """The outcome of the only row, and that of each round."""
    row = ToolCall.objects.get()
    return row.outcome, [each.outcome for each in row.rounds]


def answered(http, name, action="accept", **arguments):
    asked = http.call(name, **arguments)
    answers = {key: {"action": action} for key in asked["inputRequests"]}
    retry = {"requestState": asked["requestState"], "inputResponses": answers}
    return {"name": name, "arguments": arguments, **retry}


def lapse():
    CallHistory.objects.update(answer_by=timezone.now() - timedelta(seconds=1))


@pytest.mark.parametrize("revision", [SESSION, STATELESS])
@pytest.mark.parametrize("atomic", [True, False])
def test_rounds_share_one_row(registry, mcp, connect, revision, atomic):  # noqa: F811
    @registry.tool(confirm=True, atomic=atomic)
    def refund(ctx: Context, order: int):
        return ctx.ask("Really?").action

    def finished(call_id, call, **kwargs):
        sent.append((call_id, call))

    sent = []
    connect(signals.tool_finished, finished)
    mcp.revision, mcp.answers = revision, [True, True]
    mcp.call_tool("refund", order=7)
    assert story() == ("ok", ["asked", "asked", "ok"])
    row = ToolCall.objects.get()
    assert (row.arguments, row.started_at) == ({"order": 7}, row.rounds[-1].started_at)
    assert row.duration_ms == pytest.approx(sum(each.duration_ms for each in row.rounds))
    assert [(id, call.pk, call.outcome) for id, call in sent] == [
        (row.call_id, row.pk, outcome) for outcome in ("asked", "asked", "ok")
    ]


def test_a_call_that_asks_nothing_is_one_insert(registry, mcp):
    registry.tool(lambda: 1, name="one")
    with CaptureQueriesContext(connection) as queries:
        mcp.call_tool("one")
    statements = [query["sql"].split()[0] for query in queries if "call" in query["sql"]]
    assert statements == ["INSERT"] and story() == ("ok", [])
    assert len(ToolCall.objects.get().call_id) == 32


@pytest.mark.parametrize("atomic", [True, False])
def test_a_replay_is_listed_and_does_not_change_the_ending(http, declare, monkeypatch, atomic):
    monkeypatch.setattr(rounds, "MAX_LISTED", 4)
    declare(lambda: Note.objects.create().pk, name="refund", confirm=True, atomic=atomic)
    retry = answered(http, "refund")
    for _ in range(6):
        http.send("tools/call", retry)
    assert story() == ("ok", ["asked", "ok", "invalid", "invalid"])
    assert [each.number for each in ToolCall.objects.get().rounds] == [1, 2, 3, 7]


@pytest.mark.parametrize(
    "atomic, expected",
    [(True, ("ok", ["asked", "error", "ok"])), (False, ("error", ["asked", "error", "invalid"]))],
)
def test_a_failed_call_ends_as_its_last_real_run_did(http, declare, atomic, expected):
    failures = [ToolError("Try again.")]

    @declare(confirm=True, atomic=atomic)
    def refund():
        if failures:
            raise failures.pop()

    retry = answered(http, "refund")
    http.send("tools/call", retry), http.send("tools/call", retry)
    assert story() == expected


def test_a_later_round_that_is_refused_ends_the_same_row(http, declare):
    declare(lambda: 1, name="refund", confirm=True)
    retry = answered(http, "refund")
    ToolSetting.objects.create(name="refund", enabled=False)
    assert "Unknown tool" in http.send("tools/call", retry).refusal[2]
    assert story() == ("denied", ["asked", "denied"])


def test_a_state_that_is_not_this_calls_cannot_touch_its_row(http, declare, boss):
    declare(lambda: 1, name="refund", confirm=True)
    retry = answered(http, "refund")
    http.but(token=AccessToken.objects.issue(boss)[1]).send("tools/call", retry)
    assert [row.outcome for row in ToolCall.objects.order_by("pk")] == ["asked", "invalid"]


@pytest.mark.parametrize("by", ["cleanup", "a late answer", "another question", "the admin"])
def test_a_client_that_never_comes_back(
    http, declare, configure, monkeypatch, django_capture_on_commit_callbacks, client, boss, by
):
    declare(lambda: 1, name="refund", confirm=True)
    retry, row = answered(http, "refund"), ToolCall.objects.get()
    rounds.end_unanswered()
    assert story() == ("asked", ["asked"])
    lapse()
    if by == "cleanup":
        call_command("mcp", "cleanup", stdout=io.StringIO())
    elif by == "a late answer":
        configure(ASK_TIMEOUT=1e-6)
        assert "expired" in http.send("tools/call", retry).refusal[2]
    elif by == "the admin":
        client.force_login(boss)
        client.get("/admin/mcp_tools/toolcall/")
    else:
        monkeypatch.setattr("mcp_tools.database.rows._next_sweeps", {})
        with django_capture_on_commit_callbacks(execute=True):
            http.call("refund")
    row.refresh_from_db()
    assert (row.outcome, row.detail) == ("cancelled", "No answer came in time.")


def test_an_answer_that_was_in_time_counts_though_the_row_lapsed_meanwhile(http, declare):
    declare(lambda: 1, name="refund", confirm=True)
    retry = answered(http, "refund")
    lapse(), rounds.end_unanswered()
    http.send("tools/call", retry)
    assert story()[0] == "ok"


def test_too_many_open_questions_end_the_call(registry, mcp, configure, clerk):
    configure(MAX_STREAMS_PER_USER=1)
    registry.tool(lambda: 1, name="refund", confirm=True)
    with limits.question_slot(f"user-{clerk.pk}"):
        mcp.call_tool("refund")
    assert story() == ("cancelled", ["asked", "cancelled"])


@pytest.mark.parametrize(
    "answer, error, outcome",
    [
        (False, ToolError, "cancelled"),
        ("cancel", ToolError, "cancelled"),
        (True, ToolError, "error"),
        (False, RuntimeError, "error"),
    ],
)
def test_a_no_is_not_the_tools_failure(registry, mcp, answer, error, outcome):
    @registry.tool
    def refund(ctx: Context):
        ctx.ask("Refund it?")
        raise error("The order was kept.")

    mcp.answers = [answer]
    assert mcp.call_tool("refund").is_error
    assert story() == (outcome, ["asked", outcome])


def test_an_error_results_text_is_the_detail(registry, mcp):
    @registry.tool
    def sign_in(password: str):
        blocks = [TextContent(type="text", text=text) for text in ("No.", f"Not {password}.")]
        return CallToolResult(content=blocks, is_error=True)

    mcp.call_tool("sign_in", password="hunter2")
    assert ToolCall.objects.get().detail == "No.\nNot ********."


class TestWaiting:
    @pytest.fixture
    def record(self, registry, clerk):
        """A round of one and the same call, as another process would make it."""
        adopt_transactions()
        registry.tool(lambda: 1, name="refund")
        caller = LocalTransport(registry, make_request(clerk), Client("tests")).caller()
        entry, dumped = caller.catalog.entry(registry, registry.tools["refund"]), []

        def record():
            state = CallState()
            state.caller = caller
            state.answers.load(dumped[0]) if dumped else dumped.append(state.answers.dump())
            record = Record(state, "refund", entry, {})
            record.is_admitted = True
            return record

        return record

    def test_it_is_continued_with_its_approver(self, record):
        record().finish(Outcome.WAITING)
        rounds.end_unanswered()
        later = record()
        later.approver = "boss"
        later.save_in_transaction({})
        later.finish(Outcome.OK)
        assert story() == ("ok", ["waiting", "ok"])
        assert (ToolCall.objects.get().approver, ToolCall.objects.get()) == ("boss", later.row)

    def test_it_is_ended_from_outside_once(self, record):
        first = record()
        first.save_in_transaction({}, Outcome.WAITING)
        first.finish(Outcome.WAITING)
        assert rounds.end_call(first.row.call_id, Outcome.DENIED, "No.", approver="boss")
        assert not rounds.end_call(first.row.call_id, Outcome.CANCELLED, "Expired.")
        assert not rounds.end_call("unknown", Outcome.CANCELLED, "Expired.")
        assert story() == ("denied", ["waiting", "denied"])
        assert ToolCall.objects.values_list("detail", "approver").get() == ("No.", "boss")

    def test_a_question_stored_late_does_not_reopen_it(self, record):
        first, late = record(), record()
        first.finish(Outcome.ASKED)
        first._answers.rounds = 1
        first.end_question("The client left.")
        late.finish(Outcome.ASKED)
        assert story()[0] == "cancelled"

    def test_a_rehearsal_is_a_row_of_its_own(self, record):
        record().finish(Outcome.WAITING)
        record().finish(Outcome.REHEARSED)
        assert [row.outcome for row in ToolCall.objects.order_by("pk")] == ["waiting", "rehearsed"]


@pytest.mark.parametrize(
    "field, said",
    [("revoked_at", "The token was revoked."), ("expires_at", "The token has expired.")],
)
def test_attempts_with_a_dead_token_are_stored_at_a_bounded_rate(http, monkeypatch, field, said):
    monkeypatch.setattr(authentication, "ATTEMPTS_PER_MINUTE", 4)
    monkeypatch.setattr(limits, "_minute", lambda: 0)
    AccessToken.objects.update(**{field: timezone.now()})
    assert http.but(token="mcp_unknown").start("add_numbers").status == 401
    assert http.send("tools/list").status == 401
    assert http.start("write_note", text="x" * 10_000).status == 401
    for _ in range(5):
        assert http.start("write_note", text="secret").status == 401
    assert list(ToolCall.objects.order_by("pk").values_list("tool", "detail")) == [
        ("", f"{said} The request was tools/list."),
        ("", said),
        ("write_note", said),
        ("write_note", f"{said} Further attempts with it in this minute are not stored."),
    ]
    row = ToolCall.objects.latest("pk")
    assert (row.outcome, row.token_name, row.arguments) == ("denied", "laptop", {})
