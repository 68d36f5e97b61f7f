"""Staff approve, reject, watch and cancel calls, under a strict Content-Security-Policy."""

import pytest
from playwright.sync_api import expect

from tests.browser.chromium import sign_in
from tests.live.test_staff import start
from tests.support.http import text_of
from tests.support.sites import eventually

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def server(sites):
    policy = ["tests.site.stand_ins.StrictPolicy"]
    with sites(MORE_MIDDLEWARE=policy, MORE_APPS=["tests.site.office"]) as site:
        site.sql("INSERT INTO desk_note (text) VALUES ('Buy milk')")
        yield site.serve("daphne", "view")


def open_request(page, server, text):
    call_id = start(server, "rewrite_notes", text=text)
    page.goto("/admin/")
    sign_in(page, "boss@example.com", "boss")
    page.get_by_role("link", name="Approvals (1)").click()
    page.get_by_role("link", name="rewrite_notes").click()
    return call_id


def result_of(server, call_id):
    return text_of(server.client("clerk").call("check_call", call_id=call_id, wait=30))


def test_approving(page, server):
    call_id = open_request(page, server, "<script>alert(1)</script>")
    expect(page.locator(".mcp-arguments")).to_contain_text('"<script>alert(1)</script>"')
    expect(page.locator(".mcp-changes tbody td")).to_have_text(
        ["Buy milk", "<script>alert(1)</script>"]
    )
    page.get_by_role("button", name="Approve").dblclick()
    expect(page.locator(".mcp-state")).to_have_text("Finished")
    expect(page.locator(".messagelist .error")).to_have_count(0)
    assert result_of(server, call_id) == "Rewrote 1."
    assert server.site.notes("<script>alert(1)</script>") == 1
    expect(page.locator("#mcp-done")).to_contain_text("Buy milk")
    page.goto("/admin/mcp_tools/approval/")
    page.get_by_role("link", name="Decided by you").click()
    expect(page.get_by_role("row").filter(has_text="rewrite_notes")).to_contain_text("Finished")


def test_rejecting(page, server):
    call_id = open_request(page, server, "Buy cake")
    page.get_by_label("Reason").fill("Not before lunch.")
    page.get_by_role("button", name="Reject").click()
    expect(page.locator(".messagelist")).to_have_text("You rejected this call.")
    page.reload()
    expect(page.locator(".mcp-state")).to_have_text("Rejected")
    assert result_of(server, call_id).endswith("Not before lunch.")
    assert server.site.notes("Buy cake") == 0


def test_a_stale_request_says_so_first(page, server):
    call_id = open_request(page, server, "Buy tea")
    expect(page.locator("#mcp-stale")).to_have_count(0)
    before = page.locator(".mcp-changes tbody td").first.inner_text()
    server.site.sql("UPDATE desk_note SET text = 'Buy jam'")
    page.reload()
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.locator("#mcp-stale tbody td")).to_have_text([before, "Buy jam"])
    page.get_by_role("button", name="Reject").click()
    assert "rejected" in result_of(server, call_id) and server.site.notes("Buy jam") == 1


def test_watching_and_cancelling(page, server):
    gate = server.site.gate()
    call_id = start(server, "export_notes", gate=gate.name)
    page.goto("/admin/mcp_tools/storedcall/")
    sign_in(page, "boss@example.com", "boss")
    row = page.get_by_role("row").filter(has_text="export_notes")
    expect(row).to_contain_text("Exporting (1 of 3)")
    gate.open()
    expect(row).to_contain_text("Exporting (2 of 3)")
    row.get_by_role("button", name="Cancel").click()
    expect(row.locator(".mcp-state")).to_have_text("Cancelled")
    assert "boss@example.com cancelled" in result_of(server, call_id)
    rounds = f"SELECT CAST(rounds AS TEXT) FROM mcp_tools_callhistory WHERE key = '{call_id}'"
    eventually(lambda: server.site.sql(rounds)[0].count('"number"') == 3)
    (detail,) = server.site.sql(
        f"SELECT detail FROM mcp_tools_toolcall WHERE call_id = '{call_id}'"
    )
    assert "boss@example.com cancelled" in detail and "client" not in server.site.sql(rounds)[0]
