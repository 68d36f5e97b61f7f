import copy
import re
import secrets

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission
from django.core.mail import send_mail
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from pydantic import SecretStr

from mcp_tools import ToolError
from mcp_tools.models import Heartbeat, StoredCall, ToolCall, ToolSetting
from mcp_tools.testing import MCPClient
from tests.admin.conftest import url
from tests.site.desk.models import Note, Tag, Ticket
from tests.stored.conftest import age, notes, start, write
from tests.support.http import text_of

LIST = "approval_changelist"


@pytest.fixture
def call_id(registry, mcp):
    registry.tool(write, approval="desk.delete_note")
    return start(mcp, text="a")


def decide(browser, call_id, decision, version=0, **data):
    data = {"decision": decision, "version": version, **data}
    return browser.post(url("approval_change", call_id), data, follow=True)


def status(call_id):
    return StoredCall.objects.get(pk=call_id).status


def test_the_calls_own_permission_is_enough_to_find_and_approve_it(browser, become, mcp, call_id):
    keeper = become("delete_note")
    assert "Approvals (1)" in browser.get("/admin/").text
    assert "Approvals (1)" in browser.get("/other/mcp_tools/").text
    assert url("approval_change", call_id) in browser.get(url(LIST)).text
    page = browser.get(url("approval_change", call_id)).text
    assert "clerk@example.com" in page and "mcp_tools.testing" in page and "&quot;a&quot;" in page

    assert "You approved this call." in decide(browser, call_id, "approve").text
    assert not mcp.finish(call_id).is_error and notes() == ["a"]
    assert StoredCall.objects.get().approver == keeper.get_username()
    assert "Finished" in browser.get(LogEntry.objects.get().get_admin_url()).text
    assert call_id not in browser.get(url(LIST)).text
    assert "Approvals" not in browser.get("/admin/").text


def add_nonce(request):
    return {"csp_nonce": "once"}


def test_every_stylesheet_and_script_has_the_sites_nonce(browser, registry, mcp, settings):
    templates = copy.deepcopy(settings.TEMPLATES)
    templates[0]["OPTIONS"]["context_processors"].append(f"{__name__}.add_nonce")
    settings.TEMPLATES = templates
    registry.tool(write, approval=True, rehearse=True)
    page = browser.get(url("approval_change", start(mcp, text="a"))).text
    tags = re.findall(r"<(?:link|script) [^>]*/mcp_tools/[^>]*>", page)
    assert "in a rehearsal" in page and tags
    assert [tag for tag in tags if 'nonce="once"' not in tag] == []


def test_staff_see_only_what_they_may_decide_or_view(browser, become, registry, mcp, call_id):
    registry.tool(write, name="general", approval=True)
    general = start(mcp, "general", text="b")
    become()
    assert "Approvals" not in browser.get("/admin/").text
    for address in (url(LIST), url("approval_change", call_id), url("approval_states")):
        assert browser.get(address).status_code == 403

    become("approve_call")
    listed = browser.get(url(LIST)).text
    assert general in listed and call_id not in listed
    assert "not yours to see" in decide(browser, call_id, "approve").text
    states = browser.get(url("approval_states"), {"id": [call_id, general, "\0"]})
    assert list(states.json()) == [general]

    become("view_storedcall")
    assert call_id in browser.get(url(LIST)).text and "(2)" not in browser.get("/admin/").text
    assert 'name="decision"' not in browser.get(url("approval_change", call_id)).text
    assert "needs the permission" in decide(browser, call_id, "approve").text
    assert status(call_id) == "awaiting_approval"


def test_a_declared_permission_opens_the_page_before_any_call(browser, become, declare):
    declare(write, approval="desk.delete_note")
    become("delete_note")
    assert browser.get(url(LIST)).status_code == 200


def test_ones_own_call_is_not_counted_and_cannot_be_decided(browser, registry, boss, call_id):
    own = start(MCPClient(boss, registry=registry), text="b")
    assert "Approvals (1)" in browser.get("/admin/").text
    page = browser.get(url("approval_change", own)).text
    assert "their own call" in page and 'name="decision"' not in page
    decide(browser, own, "approve")
    assert status(own) == "awaiting_approval"


def test_only_an_index_pays_for_the_count(browser, become, call_id):
    become("delete_note", "view_group")
    for address, expected in (("/admin/", 1), ("/admin/auth/", 0), ("/admin/auth/group/", 0)):
        with CaptureQueriesContext(connection) as queries:
            assert browser.get(address).status_code == 200
        assert sum("mcp_tools_storedcall" in each["sql"] for each in queries) == expected


def test_a_rejection_gives_the_agent_its_reason(browser, mcp, call_id):
    page = decide(browser, call_id, "reject", reason="Not <b>now</b>.\r\nAsk later.").text
    assert "You rejected this call." in page and "<b>now" not in page
    assert text_of(mcp.finish(call_id)).endswith("Not <b>now</b>.\nAsk later.") and notes() == []


@pytest.mark.parametrize(
    "data, message",
    [
        ({"version": 7}, "has changed since it was shown"),
        ({"version": ""}, "nothing was decided"),
        ({"decision": "maybe"}, "nothing was decided"),
        ({"reason": "Because" * 200}, "at most 1,000 characters"),
        ({"reason": "Because\0"}, "Null characters"),
    ],
)
def test_a_stale_or_faulty_form_decides_nothing_and_keeps_the_reason(
    browser, call_id, data, message
):
    page = decide(browser, call_id, **{"decision": "reject", "reason": "Because", **data}).text
    assert message in page and 'rows="3">Because' in page
    assert status(call_id) == "awaiting_approval"


def test_a_stale_page_approves_nothing(browser, call_id):
    assert "has changed since" in decide(browser, call_id, "approve", version=7).text
    assert status(call_id) == "awaiting_approval"


@pytest.mark.parametrize("first, other", [("approve", "reject"), ("reject", "approve")])
def test_a_second_click_acts_once_and_says_what_happened(browser, become, call_id, first, other):
    for _ in range(2):
        assert f"You {first.rstrip('e')}ed this call." in decide(browser, call_id, first).text
    assert "was decided by boss" in decide(browser, call_id, other).text
    become("delete_note")
    assert "was decided by boss" in decide(browser, call_id, first).text
    assert (StoredCall.objects.get().version, LogEntry.objects.count()) == (1, 1)


def test_an_expired_request_is_neither_listed_nor_decided(browser, call_id):
    age(call_id, "expires_at", seconds=1)
    assert call_id not in browser.get(url(LIST)).text
    assert "Nobody approved the call in time" in decide(browser, call_id, "approve").text


def test_a_decision_needs_the_csrf_token(boss, call_id):
    elsewhere = Client(enforce_csrf_checks=True)
    elsewhere.force_login(boss)
    assert decide(elsewhere, call_id, "approve").status_code == 403


def test_an_agents_text_is_shown_whole_and_hides_nothing(browser, registry, mcp):
    @registry.tool(approval=True)
    def send(text: str, labels: dict[str, int], pin: SecretStr) -> None: ...

    text = "<b>José</b>\u202e\u200b\ufe0f\u3164\U000e0041\nStatus" + "x" * 30_000 + "end"
    call_id = start(mcp, "send", text=text, labels={"a\u2066": 1}, pin="hunter2")
    StoredCall.objects.update(client="<i>\u202e")
    page = browser.get(url("approval_change", call_id)).text
    assert r"&lt;b&gt;José&lt;/b&gt;\u202e\u200b\ufe0f\u3164\udb40\udc41\nStatus" in page
    assert "x" * 30_000 + "end" in page and r"a\u2066" in page
    assert "hunter2" not in page and "hides a value" in page
    for shown in (page, browser.get(url(LIST)).text):
        assert r"&lt;i&gt;\u202e" in shown and "\u202e" not in shown


def test_a_rehearsals_values_are_for_those_who_may_view_their_model(browser, become, registry, mcp):
    @registry.tool(approval=True, rehearse=True)
    def shout() -> None:
        Note.objects.update(text="<b>MILK\u202e")

    Note.objects.create(text="Buy milk")
    address = url("approval_change", start(mcp, "shout"))
    for codenames in (["approve_call", "view_note"], ["view_storedcall", "view_note"]):
        become(*codenames)
        page = browser.get(address).text
        assert "Buy milk" in page and r"&lt;b&gt;MILK\u202e" in page and "\u202e" not in page
    become("view_storedcall")
    page = browser.get(address).text
    assert "in a rehearsal" in page and not re.search(r"\bmilk\b", page, re.IGNORECASE)


def test_an_approver_finds_what_they_decided_and_what_it_did(browser, become, mcp, call_id):
    rejected, left = start(mcp, text="b"), start(mcp, text="c")
    become("delete_note", "view_note")
    decide(browser, call_id, "approve"), decide(browser, rejected, "reject")
    Note.objects.create(text="by hand")
    before = timezone.now()
    mcp.finish(call_id)
    listed = browser.get(url(LIST), {"approver": "me"}).text
    assert call_id in listed and ">Rejected<" in listed and left not in listed
    done = browser.get(url("approval_change", call_id)).text.partition("What it changed")[2]
    assert "Created" in done and "<bdi>a</bdi>" in done
    assert ToolCall.objects.get(outcome="ok").started_at >= before


@pytest.mark.parametrize(
    "spoil, reason",
    [
        (lambda user: ToolSetting.objects.create(name="write", enabled=False), "is disabled"),
        (lambda user: user.user_permissions.clear(), "lacks permission"),
        (lambda user: user.delete(), "no longer valid"),
    ],
)
def test_a_request_that_cannot_run_can_only_be_rejected(browser, declare, clerk, spoil, reason):
    clerk.user_permissions.add(Permission.objects.get(codename="add_note"))
    declare(write, approval=True, permission="desk.add_note")
    address = url("approval_change", start(MCPClient(clerk), text="a"))
    assert 'value="approve"' in browser.get(address).text
    spoil(clerk)
    page = browser.get(address).text
    assert reason in page and 'value="approve"' not in page and 'value="reject"' in page
    assert "Cannot run" in browser.get(url(LIST)).text


def test_a_permission_that_reads_the_session_leaves_a_call_to_be_approved(browser, declare, clerk):
    has_session = []

    def permission(ctx):
        has_session.append(hasattr(ctx.request, "session"))
        return True

    declare(write, approval=True, permission=permission)
    address = url("approval_change", start(MCPClient(clerk), text="a"))
    has_session.clear()
    assert 'value="approve"' in browser.get(address).text and has_session == [True]


def test_the_page_marks_what_is_not_held(browser, registry, mcp):
    @registry.tool(approval=True, rehearse=True)
    def invite() -> None:
        note = Note.objects.create(text=f"Code {secrets.token_hex(4)}")
        send_mail(f"Note {note.pk}", f"At {timezone.now()}.", None, ["a@example.com"])

    page = browser.get(url("approval_change", start(mcp, "invite"))).text
    key, code, subject, body = re.findall(r"Not held: <bdi>(.*?)</bdi>", page)
    assert key == "the key of a new row" and subject.startswith(f"{key} (")
    assert re.fullmatch(r"what differs in each run \(\w{8}\)", code) and "the clock" in body


def test_a_link_added_by_hand_makes_a_request_stale(browser, registry, mcp, clerk):
    ticket, tag = Ticket.objects.create(owner=clerk), Tag.objects.create(name="a")
    registry.tool(lambda: ticket.tags.set([tag]), name="tag", approval=True, rehearse=True)
    address = url("approval_change", call_id := start(mcp, "tag"))
    assert "is stale" not in browser.get(address).text
    ticket.tags.create(name="b")
    assert "is stale" in browser.get(address).text
    decide(browser, call_id, "approve")
    assert "awaiting_approval" in text_of(mcp.finish(call_id))
    assert "is stale" not in browser.get(address).text


def test_an_approver_is_told_which_permission_they_lack(browser, become, registry, mcp):
    registry.tool(write, approval=True, rehearse=True)
    call_id = start(mcp, text="private")
    become("approve_call")
    for address in (url(LIST), url("approval_change", call_id)):
        page = browser.get(address, follow=True).text
        assert "You lack desk.view_note." in page and "private" not in page


class TestBackgroundCalls:
    @pytest.fixture
    def call_id(self, registry, mcp):
        registry.tool(write, background=True)
        return start(mcp, text="a")

    def test_the_list_has_status_and_progress(self, browser, call_id):
        StoredCall.objects.update(status="running")
        Heartbeat.objects.create(call_id=call_id, sent_at=timezone.now(), progress="<2> of 5")
        states = browser.get(url("storedcall_states"), {"id": call_id}).json()
        for shown in (browser.get(url("storedcall_changelist")).text, states[call_id]):
            assert ">Running<" in shown and "&lt;2&gt; of 5" in shown

    def test_looking_ends_a_call_whose_time_is_up_and_hides_a_forgotten_one(self, browser, call_id):
        age(call_id, "expires_at", seconds=1)
        assert 'data-status="failed"' in browser.get(url("storedcall_changelist")).text
        age(call_id, "expires_at", seconds=1)
        assert call_id not in browser.get(url("storedcall_changelist")).text
        assert "has expired" in browser.get(url("storedcall_change", call_id), follow=True).text

    def test_cancelling_needs_its_permission_and_acts_once(self, browser, become, mcp, call_id):
        cancel = url("storedcall_cancel", call_id)
        pages = [url("storedcall_changelist"), url("storedcall_change", call_id)]
        become("approve_call")
        assert {browser.get(page).status_code for page in pages} == {403}
        become("view_storedcall")
        assert not any(cancel in browser.get(page).text for page in pages)
        assert browser.post(cancel).status_code == 403
        name = become("cancel_call").get_username()
        assert all(cancel in browser.get(page).text for page in pages)
        assert browser.get(cancel).status_code == 405 and status(call_id) == "queued"
        for _ in range(2):
            assert f"{name} cancelled the call." in browser.post(cancel, follow=True).text
        assert f"{name} cancelled" in text_of(mcp.finish(call_id)) and notes() == []
        assert LogEntry.objects.count() == 1

    def test_a_call_whose_tool_returned_an_error_has_failed(self, browser, registry, mcp):
        @registry.tool(background=True)
        def refuse():
            raise ToolError("No.")

        mcp.finish(call_id := start(mcp, "refuse"))
        for query, is_listed in [("", True), ("?status=failed", True), ("?status=finished", False)]:
            rows = browser.get(url("storedcall_changelist") + query).text.partition("<tbody>")[2]
            assert (call_id in rows and ">Failed</span>" in rows) == is_listed

    def test_a_call_that_has_ended_is_not_cancelled(self, browser, mcp, call_id):
        mcp.finish(call_id)
        page = browser.post(url("storedcall_cancel", call_id), follow=True).text
        assert "had already ended" in page and status(call_id) == "finished"
