"""Staff put wrong changes right, under a strict Content-Security-Policy."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from django.conf import settings
from playwright.sync_api import expect

from tests.browser.chromium import sign_in

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def server(sites):
    policy = ["tests.site.stand_ins.StrictPolicy"]
    with sites(MORE_MIDDLEWARE=policy, MORE_APPS=["tests.site.history", "auditlog"]) as site:
        site.create_tables()
        yield site.serve("daphne", "view")


def test_thirty_wrong_changes_are_put_right_in_under_ten_clicks(page, server):
    since = datetime.now(ZoneInfo(settings.TIME_ZONE))
    server.client("boss").text("add_page", title="Right")
    for number in range(30):
        server.client("clerk").text("retitle_pages", title=f"Wrong {number}")
    server.client("boss").text("add_page", title="Also right")
    page.goto("/admin/")
    sign_in(page, "boss@example.com", "boss")
    (token,) = server.site.sql("SELECT token_id FROM mcp_tools_toolcall WHERE id = 2")
    clicks = [
        page.get_by_role("link", name="Calls", exact=True).click,
        lambda: page.get_by_label("Token", exact=True).select_option(str(token)),
        lambda: page.get_by_label("Since").fill(f"{since:%Y-%m-%dT%H:%M}"),
        page.get_by_role("button", name="Show").click,
        page.locator("#action-toggle").check,
        lambda: page.locator("[name=action]").select_option("undo"),
        page.locator(".actions button").click,
    ]
    for click in clicks:
        click()
        page.wait_for_load_state()
    expect(page.get_by_role("heading", name="Undo 30 calls?")).to_be_visible()
    expect(page.locator(".mcp-changes tbody td")).to_have_text(["Wrong 29", "Right"])
    page.get_by_role("button", name="Yes, undo").dblclick()
    expect(page.locator(".messagelist .success")).to_contain_text("Undone.")
    assert server.site.sql("SELECT title FROM history_page ORDER BY id") == ["Right", "Also right"]
    page.get_by_role("link", name="retitle_pages #31").click()
    expect(page.locator(".mcp-warning")).to_contain_text("It was undone by undo_by_staff")
