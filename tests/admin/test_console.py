from decimal import Decimal
from typing import Literal

import pytest
from django.core.files.base import ContentFile
from django.db import connection
from django.test import Client

from mcp_tools import Hint
from mcp_tools.models import ToolCall
from tests.admin.conftest import tool_url, url
from tests.site.desk.models import Note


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
    assert (shown["blocks"], shown["structured"]) == ([{"text": '["12345678901234567.89"]'}], False)


def test_a_large_file_is_a_link(
    browser,
    declare,
):
    declare(lambda: ContentFile(b"a" * 200_000, "<a>.csv"), name="dump", annotations=Hint.READ_ONLY)
    browser.get(url("toolsetting_changelist"))
    page = browser.post(tool_url("try", "dump"), {}).text
    assert '<a href="http://testserver/' in page and "&lt;a&gt;.csv</a>" in page
