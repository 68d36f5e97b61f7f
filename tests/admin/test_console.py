import json
from decimal import Decimal
from html import unescape
from typing import Literal

import pytest
from django.core import signing
from django.core.cache import cache
from django.core.files.base import ContentFile
from django.db import connection
from django.test import Client
from django.utils.html import strip_tags
from pydantic import BaseModel, SecretStr

from mcp_tools import Context, Hint
from mcp_tools.admin.console import SALT
from mcp_tools.models import StoredCall, ToolCall, ToolSetting
from tests.admin.conftest import tool_url, url
from tests.site.desk.models import Note


def text_of(page):
    return " ".join(unescape(strip_tags(page.text)).split())


def test_the_form_is_built_from_the_schema(browser):
    sent = {
        "argument-seats": "2",
        "argument-size": '"large"',
        "argument-window": "true",
        "argument-day": "2026-01-02",
        "argument-extras": '["tea"]',
    }
    response = browser.post(tool_url("try", "echo_booking"), sent)
    assert 'type="password" name="argument-pin"' in response.text
    row = ToolCall.objects.get()
    assert row.arguments == {
        "seats": 2,
        "size": "large",
        "window": True,
        "day": "2026-01-02",
        "extras": ["tea"],
    }
    assert (row.username, row.client, row.outcome) == ("boss@example.com", "Django admin", "ok")
    assert '"region": "north"' in response.context["structured"]


def test_raw_json_replaces_the_fields(browser):
    page = tool_url("try", "add_numbers")
    assert browser.post(page, {"raw": '{"a": 41}'}).context["blocks"] == [{"text": "42"}]
    assert "a: Field required" in browser.post(page, {"raw": "{}"}).text
    assert "not valid JSON" in browser.post(page, {"raw": "{", "argument-a": "1"}).text
    assert "Enter an object" in browser.post(page, {"raw": "[]"}).text


def test_a_tool_that_writes_runs_only_past_a_warning_and_a_csrf_check(browser, boss, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    page, sent = tool_url("try", "write_note"), {"argument-text": "x"}
    assert "not read-only" in browser.post(page, sent).text
    (forger := Client(enforce_csrf_checks=True)).force_login(boss)
    assert forger.post(page, {**sent, "understood": "on"}).status_code == 403
    assert not Note.objects.exists()
    browser.post(page, {**sent, "understood": "on"})
    assert Note.objects.count() == 2


@pytest.mark.parametrize("action, notes", [("accept", ["named"]), ("decline", [])])
def test_a_question_is_answered_on_the_page(browser, action, notes):
    page = tool_url("try", "name_note")
    asked = browser.post(page, {"understood": "on"}).context["asked"]
    assert "is required" in browser.post(page, {"asked": asked, "action": "accept"}).text
    assert "altered" in browser.post(page, {"asked": asked + "x", "action": "accept"}).text
    for _reload in range(2):
        browser.post(page, {"asked": asked, "action": action, "answer0-text": "named"})
    assert list(Note.objects.values_list("text", flat=True)) == notes


def test_a_choice_among_other_values_is_not_a_closed_list(browser, declare):
    @declare(annotations=Hint.READ_ONLY)
    def take(count: int | Literal["all"] = "all"):
        return count

    browser.get(url("toolsetting_changelist"))
    response = browser.post(tool_url("try", "take"), {"argument-count": "5"})
    assert response.context["blocks"] == [{"text": "5"}]


def test_a_yes_or_no_is_one_click(browser, declare):
    declare(lambda: "ran", name="go", confirm=True, annotations=Hint.READ_ONLY)
    browser.get(url("toolsetting_changelist"))
    page = tool_url("try", "go")
    question = browser.post(page, {})
    assert "answer0-" not in question.text
    answered = browser.post(page, {"asked": question.context["asked"], "action": "accept"})
    assert answered.context["blocks"] == [{"text": "ran"}]


def test_a_number_keeps_its_digits_and_its_result_is_shown_once(browser, declare):
    @declare(annotations=Hint.READ_ONLY)
    def total(amounts: list[Decimal]):
        return amounts

    sent = {"argument-amounts": "[12345678901234567.89]"}
    browser.get(url("toolsetting_changelist"))
    shown = browser.post(tool_url("try", "total"), sent).context
    assert (shown["blocks"], shown["structured"]) == (
        [{"text": '[\n  "12345678901234567.89"\n]'}],
        False,
    )


def test_a_large_file_is_a_link(browser, declare):
    declare(lambda: ContentFile(b"a" * 200_000, "<a>.csv"), name="dump", annotations=Hint.READ_ONLY)
    browser.get(url("toolsetting_changelist"))
    page = browser.post(tool_url("try", "dump"), {}).text
    assert '<a href="http://testserver/' in page and "&lt;a&gt;.csv</a>" in page


def test_a_form_that_is_sent_again_shows_its_first_run(browser):
    page = tool_url("try", "write_note")
    sent = {
        "form_id": browser.get(page).context["form_id"],
        "argument-text": "x",
        "understood": "on",
    }
    first, second = browser.post(page, sent), browser.post(page, sent)
    assert second.context["structured"] == first.context["structured"]
    assert "has not run again" in second.text and "has not run again" not in first.text
    cache.clear()  # As on another worker.
    assert "The run succeeded." in browser.post(page, sent).text
    assert Note.objects.count() == 2
    browser.post(page, {**sent, "argument-text": "y"})
    browser.post(page, {**sent, "form_id": first.context["form_id"]})
    assert Note.objects.count() == 6


def test_a_second_accept_shows_the_finished_result(browser):
    page = tool_url("try", "name_note")
    asked = browser.post(page, {"understood": "on"}).context["asked"]
    for action in ("accept", "accept", "decline"):
        shown = browser.post(page, {"asked": asked, "action": action, "answer0-text": "done"})
        assert shown.context["blocks"] == [{"text": "done"}] and "error" not in shown.context


def test_a_cancel_that_overtakes_its_run_prevents_it(browser):
    page = tool_url("try", "write_note")
    sent = {"form_id": "one", "argument-text": "x", "understood": "on"}
    for each in ({**sent, "stop": "yes"}, sent):
        assert "The call was cancelled. It changed nothing." in browser.post(page, each).text
    assert not Note.objects.exists()


def test_a_question_keeps_what_was_typed_and_carries_no_secret(browser, declare):
    @declare(confirm=True, annotations=Hint.READ_ONLY)
    def unlock(door: str, pin: SecretStr):
        return f"{door} {len(pin.get_secret_value())}"

    browser.get(url("toolsetting_changelist"))
    page, sent = tool_url("try", "unlock"), {"argument-door": "front", "argument-pin": "hunter2"}
    question = browser.post(page, sent)
    answer = {"asked": question.context["asked"], "action": "accept"}
    assert 'value="front"' in question.text
    assert "hunter2" not in question.text + repr(signing.loads(answer["asked"], salt=SALT))
    assert "is required" in browser.post(page, {**answer, "argument-door": "front"}).text
    assert "other arguments" in browser.post(page, {**answer, **sent, "argument-door": "back"}).text
    done = browser.post(page, {**answer, **sent})
    assert done.context["blocks"] == [{"text": "front 7"}] and 'value="front"' in done.text


def test_fields_that_raw_json_replaces_keep_their_text(browser):
    shown = browser.post(tool_url("try", "add_numbers"), {"raw": '{"a": 1}', "argument-b": "7.5"})
    assert shown.context["blocks"] == [{"text": "2"}]
    assert 'value="7.5"' in shown.text and "errorlist" not in shown.text


@pytest.mark.parametrize(
    "text, shown",
    [
        (
            '{"a":[0.12345678901234567890,{}],"b":[ ]}',
            '{\n  "a": [\n    0.12345678901234567890,\n    {}\n  ],\n  "b": [ ]\n}',
        ),
        (r'["a, \"{b}\": é\\"]', "[\n  " + r'"a, \"{b}\": é\\"' + "\n]"),
        ("[1] is no JSON, {really}", "[1] is no JSON, {really}"),
    ],
)
def test_json_is_indented_and_otherwise_unchanged(browser, declare, text, shown):
    declare(lambda: text, name="say", annotations=Hint.READ_ONLY)
    browser.get(url("toolsetting_changelist"))
    assert browser.post(tool_url("try", "say"), {}).context["blocks"] == [{"text": shown}]


class Part(BaseModel):
    sku: str
    size: Literal["small", "large"]
    weight: float
    count: int = 1
    parts: list["Part"] = []


def test_lists_and_objects_get_a_skeleton_and_their_choices(browser, declare):
    @declare(annotations=Hint.READ_ONLY)
    def pack(parts: list[Part], spare: Part | None = None, days: list[Literal[1, 7]] | None = None):
        return spare

    browser.get(url("toolsetting_changelist"))
    page = browser.get(tool_url("try", "pack"))
    form = page.context["fields"]
    part = {"sku": "", "size": "small | large", "weight": None, "count": 1, "parts": []}
    assert json.loads(form["parts"].value()) == [part]
    assert (form["spare"].value(), json.loads(form.fields["spare"].skeleton)) == ("", part)
    text = text_of(page)
    assert '[].size string required One of: "small", "large"' in text
    assert "[] integer One of: 1, 7" in text


def test_a_tool_that_needs_approval_is_stored_once_and_does_not_run(browser):
    ToolSetting.objects.filter(name="write_note").update(approval=True)
    sent = {"form_id": "one", "argument-text": "x", "understood": "on"}
    for _reload in range(2):
        assert "Awaiting approval" in browser.post(tool_url("try", "write_note"), sent).text
    assert (StoredCall.objects.count(), Note.objects.count()) == (1, 0)


def test_a_call_that_waits_is_not_shown_as_done(browser):
    ToolSetting.objects.filter(name="write_note").update(approval=True)
    page = browser.post(tool_url("try", "write_note"), {"argument-text": "x", "understood": "on"})
    assert "Result Awaiting approval" in text_of(page) and "What it changed" not in page.text


def test_a_call_that_waits_is_followed_by_its_own_user_alone(browser, become):
    ToolSetting.objects.filter(name="write_note").update(approval=True)
    page = tool_url("try", "write_note")
    waiting = browser.post(page, {"argument-text": "x", "understood": "on"})
    call = StoredCall.objects.get()
    assert f'href="?call={call.pk}"' in waiting.text
    assert "waits for someone else" in text_of(browser.get(page, {"call": call.pk}))
    elsewhere = browser.get(tool_url("try", "add_numbers"), {"call": call.pk})
    assert "is not yours" in text_of(elsewhere)

    become("view_toolsetting", "try_tool", "approve_call")
    assert "is not yours" in text_of(browser.get(page, {"call": call.pk}))
    decision = {"decision": "reject", "version": call.version, "reason": "Not today."}
    browser.post(url("approval_change", call.pk), decision)
    browser.force_login(call.user)
    assert "Not today." in text_of(browser.get(page, {"call": call.pk}))


def test_a_tool_that_is_off_is_not_called_unknown(browser):
    ToolSetting.objects.filter(name="add_numbers").update(enabled=False)
    text = text_of(browser.post(tool_url("try", "add_numbers"), {"argument-a": "1"}))
    assert "The tool is disabled. The tool has not run." in text and "Unknown tool" not in text


def test_a_run_shows_its_own_changes_and_values_only_to_who_may_view_them(browser, become):
    page = tool_url("try", "name_note")

    def changes_shown(text):
        question = browser.post(page, {"understood": "on"})
        assert "What it changed" not in question.text
        answer = {"asked": question.context["asked"], "action": "accept", "answer0-text": text}
        return browser.post(page, answer).text.partition("What it changed")[2]

    assert "Alpha" in changes_shown("Alpha")
    assert "Bravo" in (shown := changes_shown("Bravo")) and "Alpha" not in shown
    become("view_toolsetting", "try_tool")
    assert "Hidden from you" in (shown := changes_shown("Charlie")) and "Charlie" not in shown


def test_rehearse_shows_what_would_change_and_changes_nothing(browser, declare):
    @declare(approval=True, rehearse=True)
    def rewrite(ctx: Context) -> int:
        return Note.objects.update(text="new") if ctx.ask("Sure?") else 0

    Note.objects.create(text="old")
    ToolSetting.objects.create(name="rewrite")
    page = tool_url("try", "rewrite")
    assert 'name="rehearse"' in browser.get(page).text
    assert 'name="rehearse"' not in browser.get(tool_url("try", "write_note")).text
    asked = browser.post(page, {"rehearse": "yes"})
    assert '<input type="hidden" name="rehearse"' in asked.text
    answer = {"rehearse": "yes", "asked": asked.context["asked"], "action": "accept"}
    shown = browser.post(page, answer).text
    assert "What it would change" in shown and "<bdi>new</bdi>" in shown
    assert Note.objects.get().text == "old" and not StoredCall.objects.exists()
    assert set(ToolCall.objects.values_list("outcome", flat=True)) == {"rehearsed"}


@pytest.mark.parametrize("typed, received", [("null", None), ('""', ""), (" ", ["new"])])
def test_typed_json_is_sent_even_if_it_is_null(browser, declare, typed, received):
    @declare(annotations=Hint.READ_ONLY)
    def label(tags: list[str] | str | None = ["new"]):  # noqa: B006
        return f"Got {tags!r}"

    browser.get(url("toolsetting_changelist"))
    page = browser.post(tool_url("try", "label"), {"argument-tags": typed})
    assert page.context["blocks"] == [{"text": f"Got {received!r}"}]


def test_a_default_keeps_its_line_breaks(browser, declare):
    @declare(annotations=Hint.READ_ONLY)
    def sign(footer: str = "Yours,\nThe shop"):
        return f"Got {footer!r}"

    browser.get(url("toolsetting_changelist"))
    assert "Yours,\nThe shop</textarea>" in browser.get(tool_url("try", "sign")).text
    page = browser.post(tool_url("try", "sign"), {"argument-footer": "Yours,\r\nThe shop"})
    assert page.context["blocks"] == [{"text": r"Got 'Yours,\nThe shop'"}]


def test_choices_and_alternatives_can_be_told_apart(browser, declare):
    class Card(BaseModel):
        number: str

    class Cash(BaseModel):
        tendered: int

    @declare(annotations=Hint.READ_ONLY)
    def pay(means: Card | Cash, till: Literal[1, "1"], gap: Literal[" ", "-"]):
        return "Paid."

    browser.get(url("toolsetting_changelist"))
    text = text_of(browser.get(tool_url("try", "pay")))
    assert "alternative 1 of 2 number string required alternative 2 of 2 tendered" in text
    assert 'till --------- 1 "1" gap --------- " " "-"' in text


def test_a_small_file_is_shown_or_downloaded(browser, declare):
    @declare(annotations=Hint.READ_ONLY)
    def export():
        return [ContentFile("a,b\n<i>,2", name="Café.csv"), ContentFile(b"\xff\0", name="b.bin")]

    browser.get(url("toolsetting_changelist"))
    page = browser.post(tool_url("try", "export"), {"form_id": "one"})
    assert "Café.csv" in page.text and ">a,b\n&lt;i&gt;,2</pre>" in page.text
    assert 'href="data:application/octet-stream;base64,/wA=" download="b.bin"' in page.text
