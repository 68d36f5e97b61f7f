import io
import json
import os
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.utils import timezone

from mcp_tools.models import AccessToken, Session, ToolCall
from tests.support.http import OLDEST, SESSION

pytestmark = pytest.mark.django_db


def mcp(*arguments):
    call_command("mcp", *arguments, stdout=(output := io.StringIO()))
    return output.getvalue()


def test_list_disable_and_enable(http):
    def line(name):
        return next(row.split()[1:3] for row in mcp("list").splitlines() if row.startswith(name))

    assert line("add_numbers") == line("staff:count_members") == ["on", "reads"]
    mcp("disable", "add_numbers")
    assert line("add_numbers") == ["off", "reads"] and "add_numbers" not in http.tools()
    mcp("enable", "add_numbers")
    assert "add_numbers" in http.tools()


def test_show_prints_what_the_model_gets_and_advice(http, declare):
    def process(data: dict): ...

    declare(process, title="Do it")
    shown = mcp("show", "process", "--revision", OLDEST)
    assert json.JSONDecoder().raw_decode(shown)[0] == http.on(OLDEST).tools()["process"]
    for advice in ("is vague", "no hints", "“data” has no description", "“data” is untyped"):
        assert advice in shown
    assert "Advice" not in mcp("show", "add_numbers")


def test_call_runs_as_a_user_and_is_audited(clerk):
    assert mcp("call", "add_numbers", '{"a": 2}', "--user", clerk.email) == "3\n"
    assert ToolCall.objects.get().username == clerk.email


def test_call_puts_questions_to_the_terminal(monkeypatch):
    keyboard = io.StringIO("typed\ny\n")
    keyboard.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", keyboard)
    assert mcp("call", "name_note") == "typed\n"


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["disable", "add_number"], "Did you mean add_numbers"),
        (["call", "add_numbers"], "a: Field required"),
        (["call", "add_numbers", "{a: 1}"], '"arguments" must be an object'),
        (["call", "add_numbers", "{bad"], "not valid JSON: .* column 2"),
        (["call", "delete_notes"], "lacks permission. Choose a user with --user"),
        (["call", "name_note"], "needs elicitation"),
        (["token", "nobody"], "no user named 'nobody'"),
        (["config", "cursor", "--registry", "nope"], "No endpoint"),
    ],
)
def test_a_mistake_names_its_cause(arguments, cause):
    with pytest.raises(CommandError, match=cause):
        mcp(*arguments)


def test_token_prints_only_the_token(http, boss):
    secret = mcp("token", boss.email, "--days", "1", "--read-only", "--tool", "add_numbers")
    assert list(http.but(token=secret.removesuffix("\n")).tools()) == ["add_numbers"]
    assert AccessToken.objects.get(user=boss).expires_at < timezone.now() + timedelta(days=1)


def test_config_is_ready_to_paste():
    options = ["--url", "https://example.com/", "--token", "T"]
    server = {"url": "https://example.com/mcp", "headers": {"Authorization": "Bearer T"}}
    assert json.loads(mcp("config", "cursor", *options)) == {"mcpServers": {"django": server}}
    assert json.loads(mcp("config", "vscode", *options)) == {
        "servers": {"django": {"type": "http", **server}}
    }
    assert mcp("config", "claude-code", "--registry", "staff", *options) == (
        "claude mcp add --transport http staff https://example.com/staff/mcp "
        '--header "Authorization: Bearer T"\n'
    )


def test_cleanup_removes_only_what_is_stale(http, configure):
    configure(AUDIT_RETENTION_DAYS=30)
    http.on(SESSION)
    Session.objects.update(expires_at=timezone.now())
    ages = [29] + [31] * 1200
    ToolCall.objects.bulk_create(
        ToolCall(started_at=timezone.now() - timedelta(age)) for age in ages
    )
    report = mcp("cleanup")
    assert "expired sessions: 1\n" in report and "older than 30 days: 1,200\n" in report
    assert (Session.objects.count(), ToolCall.objects.count()) == (0, 1)


def test_call_takes_pairs_that_need_no_quoting_of_json(declare):
    def echo(count: int, text: str, sizes: list[int], code: str) -> list:
        return [count, text, sizes, code]

    declare(echo)
    sent = ["count=2", "text=a = b", "sizes=[1,2]", "code=007"]
    assert json.loads(mcp("call", "echo", *sent)) == [2, "a = b", [1, 2], "007"]
    for word, problem in (("count=3", "given twice"), ("stray", "not NAME=VALUE")):
        with pytest.raises(CommandError, match=problem):
            mcp("call", "echo", *sent, word)


def test_a_closed_pipe_neither_stops_an_action_nor_shows_a_traceback(sites, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with sites() as site, open(writer, "w") as closed, (tmp_path / "errors").open("w+") as errors:
        for _token in range(2):
            site.manage("mcp", "token", "clerk@example.com", "--name", "x" * 100)
        for action in ("list", "--help", "show add_numbers", "revoke clerk@example.com --all"):
            command = ["-m", "django", "mcp", *action.split()]
            assert site.start(*command, stdout=closed, stderr=errors).wait() == 0
        assert site.manage("mcp", "tokens", "clerk@example.com").strip() == "Nothing is connected."
    assert (tmp_path / "errors").read_text() == ""
