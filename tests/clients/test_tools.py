"""Each real client, set up from `manage.py mcp config`, against a stand-in model."""

import hashlib
import json
import re

import pytest

from tests.clients.attended import ATTEND
from tests.clients.model import Own
from tests.clients.programs import ClaudeCode, Codex, GeminiCLI, Opencode
from tests.clients.tools import notes

pytestmark = pytest.mark.clients

NOTES = "SELECT text FROM desk_note ORDER BY id"
DISMISSED = "The user dismissed the confirmation, so nothing was done."
DECLINED = "The user declined the confirmation, so nothing was done."
CANNOT_ASK = "This call needs elicitation, which the client does not offer here."


@pytest.mark.parametrize(
    "kind, revision, unconfirmed",
    [
        (ClaudeCode, "2026-07-28", DISMISSED),
        (Codex, "2025-06-18", DISMISSED),
        (GeminiCLI, "2025-11-25", CANNOT_ASK),
        (Opencode, "2025-11-25", CANNOT_ASK),
    ],
    ids=["claude-code", "codex", "gemini-cli", "opencode"],
)
def test_a_client_lists_reads_writes_and_is_refused(client, site, revision, unconfirmed):
    added, invalid, deleted, listed, count, postcode, archived, parcel = client.converse(
        ("add_note", {"text": "Olá, José"}),
        ("add_note", {"text": "BUY EGGS"}),
        ("delete_notes", {}),
        ("list_notes", {}),
        ("count_notes", {}),
        ("get_postcode", {}),
        ("is_archived", {}),
        ("track_parcel", {"recipient": "José", "code": "LIS-42"}),
    )

    assert client.model.tools.keys() == {
        *notes.tools,
        "check_call",
        "cancel_call",
        "request_upload",
    }
    schema = client.model.tools["track_parcel"]
    assert schema["required"] == ["recipient", "code"]
    assert schema["properties"]["max_price"]["type"] == "number"

    assert json.loads(added) == {"text": "Olá, José"}
    assert "text: " in invalid and "Do not write in capitals" in invalid
    assert unconfirmed in deleted
    assert site.sql(NOTES) == ["Buy milk", "Olá, José"]

    assert value_of(listed) == ["Buy milk", "Olá, José"]
    assert value_of(count) == 2
    assert postcode == "10115" or json.loads(postcode) == {"result": "10115"}
    assert value_of(archived) is False
    assert json.loads(parcel) == {
        "recipient": "José",
        "code": "LIS-42",
        "transit": "PT1.5S",
        "tracking": "https://parcels.example/?codes=LIS|42",
        "insured": True,
    }
    assert site.sql("SELECT DISTINCT revision FROM mcp_tools_toolcall") == [revision]


def value_of(text):
    """Some clients give the model a result's text, and others its structured content."""
    value = json.loads(text)
    return value["result"] if isinstance(value, dict) else value


@pytest.mark.parametrize("kind", [ClaudeCode])
def test_claude_code_attaches_a_file_from_its_disk(client):
    scan, name = bytes(range(256)) * 12_000, "José's scan [1].pdf"
    (client.project / name).write_bytes(scan)

    def given(field):
        return lambda results: {field: json.loads(results[0])[field]}

    _, sent, weighed = client.converse(
        ("request_upload", {"name": name}),
        (Own("Bash"), given("command")),
        ("weigh_scan", lambda results: {"scan": given("upload")(results)}),
        options=["Bash(curl:*)"],
    )

    checksum = hashlib.sha256(scan).hexdigest()
    assert json.loads(sent)["size"] == len(scan)
    assert f"{name} {checksum}" in weighed


@pytest.mark.parametrize("kind", [Codex])
def test_codex_does_not_confirm_by_itself_when_set_never_to_ask(client, site):
    never = ["-c", 'approval_policy="never"', "--sandbox", "danger-full-access"]
    assert client.converse(("delete_notes", {}), options=never) == [DECLINED]
    assert site.sql(NOTES) == ["Buy milk"]


@pytest.mark.parametrize("kind", [GeminiCLI, Opencode])
def test_a_client_that_cannot_ask_gets_the_result_of_an_approved_call(client, site):
    before = []

    def once_approved(results):
        call_id = re.search(r'"call_id": ?"(\w+)"', results[0])[1]
        before.extend(site.sql(NOTES))
        site.manage("mcp", "approve", call_id, "--user", "boss@example.com")
        return {"call_id": call_id, "wait": 30}

    asked, result = client.converse(
        ("rewrite_notes", {"text": "Buy tea"}), ("check_call", once_approved)
    )

    assert json.loads(asked)["status"] == "awaiting_approval" and before == ["Buy milk"]
    assert result == "Rewrote 1."
    assert site.sql(NOTES) == ["Buy tea"]


@pytest.mark.parametrize("kind", ATTEND)
def test_a_person_is_asked_and_their_answer_decides(client, site, kind):
    answers, seen = iter([False, True]), []

    def answer(question, schema):
        (field,) = schema["required"]
        seen.append(
            (question.splitlines()[0], schema["properties"][field]["type"], site.sql(NOTES))
        )
        return {field: next(answers)}

    client.model.expect(client.prefix, [("delete_notes", {}), ("delete_notes", {})])
    ATTEND[kind](client, answer)

    assert seen == [("Delete every note?", "boolean", ["Buy milk"])] * 2
    assert client.results() == [DECLINED, "Deleted 1."]
    assert site.sql(NOTES) == []
