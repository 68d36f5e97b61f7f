"""The pages under django-unfold, on a site that did no more than install it."""

import pytest
from django.conf import settings
from playwright.sync_api import expect

from tests.browser.chromium import sign_in

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def server(sites):
    with sites(INSTALLED_APPS=["unfold", *settings.INSTALLED_APPS]) as site:
        site.manage("check")
        yield site.serve("daphne", "view")


@pytest.fixture
def admin(page):
    page.goto("/admin/mcp_tools/toolsetting/")
    sign_in(page, "boss@example.com", "boss")
    return page


def act(page, row, action):
    page.wait_for_load_state()  # The rows show before the scripts for actions have run.
    page.get_by_role("row", name=row).get_by_role("checkbox").check()
    page.locator("[name=action]").select_option(action)
    page.get_by_role("button", name="Run").click()


def expect_outline(control):
    """Unfold leaves a control that it does not know with no border and no background."""
    expect(control).to_have_css("border-top-width", "1px")


def test_tools_are_changed_in_bulk_and_on_their_page(admin):
    act(admin, "add_numbers", "disable")
    expect(admin.get_by_role("switch", name="add_numbers")).not_to_be_checked()
    act(admin, "add_numbers", "reset")
    admin.get_by_role("button", name="Yes, reset").click()
    expect(admin.get_by_role("switch", name="add_numbers")).to_be_checked()
    admin.get_by_role("link", name="add_numbers").click()
    expect_outline(admin.get_by_label("Rate limit"))
    admin.get_by_label("Rate limit").fill("5/min")
    admin.get_by_role("button", name="Save", exact=True).click()
    expect(admin.get_by_role("row", name="add_numbers")).to_contain_text("5/min")


def test_a_switch_keeps_its_place(admin):
    switch = admin.get_by_role("switch", name="stream_tenant")
    switch.click()
    expect(switch).not_to_be_checked()
    expect(switch).to_be_in_viewport()


def test_a_tool_is_tried_and_its_call_is_shown(admin):
    admin.get_by_role("link", name="add_numbers").click()
    admin.get_by_role("link", name="Try it").click()
    expect(admin.get_by_role("heading", name="Try add_numbers")).to_be_visible()
    expect_outline(admin.get_by_label("a", exact=True))
    admin.get_by_label("a", exact=True).fill("41")
    admin.get_by_role("button", name="Run", exact=True).click()
    expect(admin.locator("#mcp-result")).to_contain_text("42")
    admin.goto("/admin/mcp_tools/toolcall/")
    admin.get_by_role("row", name="add_numbers").get_by_role("link").first.click()
    expect(admin.get_by_text('"a": 41')).to_be_visible()


def test_a_token_is_issued_and_revoked(admin):
    admin.goto("/admin/mcp_tools/accesstoken/add/")
    expect_outline(admin.locator("#id_name"))
    admin.locator("#id_name").fill("Themed")
    admin.get_by_role("button", name="Save", exact=True).click()
    expect(admin.locator("#mcp-token")).to_contain_text("mcp_")
    admin.goto("/admin/mcp_tools/accesstoken/")
    act(admin, "Themed", "revoke")
    expect(admin.get_by_role("row", name="Themed")).to_contain_text("Revoked")


def test_every_page_in_the_menu_opens(admin):
    admin.goto("/admin/mcp_tools/")
    links = admin.locator("#content a[href^='/admin/mcp_tools/']")
    pages = links.evaluate_all("links => links.map(link => link.href)")
    assert len(set(pages)) >= 6
    for page in set(pages):
        assert admin.goto(page).ok


def test_revoke_lines_up_with_history_and_a_phone_shows_whole_rows(admin):
    admin.goto("/admin/mcp_tools/accesstoken/add/")
    admin.locator("#id_name").fill("A name that needs several lines on a phone. " * 2)
    admin.get_by_role("button", name="Save", exact=True).click()
    expect(admin.locator("#mcp-token")).to_be_visible()
    admin.set_viewport_size({"width": 390, "height": 800})
    admin.goto("/admin/mcp_tools/accesstoken/?q=phone")
    cell = admin.locator("tbody .field-token")
    expect(cell).to_be_visible()
    assert cell.evaluate("cell => cell.scrollHeight - cell.clientHeight") == 0
    admin.set_viewport_size({"width": 1280, "height": 800})
    cell.get_by_role("link").click()
    expect_outline(admin.locator(".mcp-object-tool").last)
    revoke, history = (admin.get_by_role("link", name=name) for name in ("Revoke", "History"))
    assert revoke.bounding_box()["y"] == pytest.approx(history.bounding_box()["y"], abs=1)


def test_enter_in_the_list_presses_no_switch(admin):
    admin.wait_for_load_state()
    admin.locator(".action-select").last.focus()
    admin.evaluate("""() => addEventListener("submit", (event) => {
        event.preventDefault();
        window.pressed = event.submitter?.name;
    })""")
    admin.keyboard.press("Enter")
    assert admin.evaluate("window.pressed") != "switch"
