"""A file that a view sends in parts. tests/browser/test_views.py has the view itself."""

import base64
import hashlib
import json
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.utils import timezone

from mcp_tools.models import StoredFile, ToolCall, ToolSetting
from mcp_tools.testing import MCPClient
from tests import test_uploads
from tests.declarations.test_views import SHOWS_VIEWS
from tests.support.http import text_of
from tests.test_uploads import weigh

stored = test_uploads.stored  # Its limit on a request's body makes a part 6,666 bytes.

FILE = bytes(range(251)) * 60
PARTS = [FILE[start : start + 6_666] for start in range(0, len(FILE), 6_666)]


@pytest.fixture
def chat(registry, clerk):
    registry.tool(weigh)
    return MCPClient(clerk, registry=registry, capabilities=SHOWS_VIEWS)


@pytest.fixture
def upload(chat):
    result = chat.call_tool("request_upload", name="scan.pdf")
    assert result.meta["django-mcp-tools/drop"] == {"tool": "send_upload_part", "part_size": 6_666}
    return result.structured_content["upload"]


def send(client, upload, index, **changes):
    content = base64.b64encode(PARTS[index]).decode()
    arguments = {"upload": upload, "attempt": "0" * 8, "name": "mine.bin", "size": len(FILE)}
    arguments |= {"index": index, "content": content, **changes}
    return text_of(client.call_tool("send_upload_part", arguments))


def test_only_a_client_that_shows_views_is_told_of_the_view_and_its_tool(chat):
    tools = {each.name: each.meta for each in chat.list_tools()}
    assert tools["send_upload_part"] == {"ui": {"visibility": ["app"]}}
    assert chat.read_resource(tools["request_upload"]["ui"]["resourceUri"]).contents[0].text
    chat.capabilities = {}
    assert {each.name: each.meta for each in chat.list_tools()} == {
        "request_upload": None,
        "weigh": None,
    }
    assert "is shown" not in text_of(chat.call_tool("request_upload", name="scan.pdf"))


def test_the_parts_become_the_upload_and_leave_nothing_behind(chat, upload, stored, configure):
    configure(MAX_UPLOAD_BYTES_PER_USER=len(FILE))
    assert [send(chat, upload, n) for n in (0, 1, 1)][1:] == ['{"arrived":13332}'] * 2
    assert "not arrived yet" in text_of(chat.call_tool("weigh", scan={"upload": upload}))
    checksum = json.loads(send(chat, upload, 2))["sha256"]
    name, _, _, read = json.loads(text_of(chat.call_tool("weigh", scan={"upload": upload})))
    assert (name, read) == ("mine.bin", checksum) and checksum == hashlib.sha256(FILE).hexdigest()
    assert len(stored()) == StoredFile.objects.count() == 1
    assert "has been used" in send(chat, upload, 0)
    logged = ToolCall.objects.filter(tool="send_upload_part")
    assert {each.arguments["content"] for each in logged} == {"********"}


def test_a_part_that_does_not_fit_is_refused(chat, upload, boss, registry, configure):
    assert "expired" in send(MCPClient(boss, registry=registry), upload, 0)
    assert "not base64" in send(chat, upload, 0, content="é")
    assert "6,666 bytes" in send(chat, upload, 0, content="VGVh")
    assert "arrived" in send(chat, upload, 0)
    assert "is missing" in send(chat, upload, 2)
    assert "is missing" in send(chat, upload, 1, attempt="1" * 8)
    configure(MAX_UPLOAD_SIZE=len(FILE) - 1)
    assert "MAX_UPLOAD_SIZE" in send(chat, upload, 1)


def test_a_batch_that_is_rolled_back_leaves_no_part_in_the_storage(chat, upload, registry, stored):
    registry.tool(test_uploads.attach)
    ToolSetting.objects.create(registry=registry.key, name="run_batch", enabled=True)
    part = {"upload": upload, "attempt": "0" * 8, "name": "mine.bin", "size": len(FILE)}
    part |= {"index": 0, "content": base64.b64encode(PARTS[0]).decode()}
    failing = {"scan": {"name": "a.txt", "text": "Tea"}, "fail": True}
    calls = [
        {"name": "send_upload_part", "arguments": part},
        {"name": "attach", "arguments": failing},
    ]
    reply = text_of(chat.call_tool("run_batch", calls=calls))
    assert stored() == [] and "on its own" in reply


def test_parts_count_against_the_users_total_until_they_are_cleaned_up(
    chat, upload, stored, configure
):
    configure(MAX_UPLOAD_BYTES_PER_USER=len(FILE))
    send(chat, upload, 0)
    other = chat.call_tool("request_upload", name="other.pdf").structured_content["upload"]
    assert "MAX_UPLOAD_BYTES_PER_USER" in send(chat, other, 0)
    assert len(stored()) == 1
    StoredFile.objects.update(expires_at=timezone.now() - timedelta(seconds=1))
    call_command("mcp", "cleanup")
    assert stored() == []
