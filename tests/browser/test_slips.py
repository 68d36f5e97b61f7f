"""Back, Enter, a slow double click and a page left open do only what the page shows."""

import pytest
from playwright.sync_api import expect

from tests.browser.chromium import sign_in
from tests.browser.test_connected_apps import Agent

pytestmark = pytest.mark.browser

TOOLS, TOKENS = "/admin/mcp_tools/toolsetting/", "/admin/mcp_tools/accesstoken/"


@pytest.fixture
def admin(page):
    page.goto(TOOLS)
    sign_in(page, "boss@example.com", "boss")
    return page


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def elsewhere(page):
    other = page.context.new_page()
    other.goto(page.url)
    return other


def issue(server, *names):
    for name in names:
        server.site.manage("mcp", "token", "boss@example.com", "--name", name)


def revoked(server):
    return server.site.sql("SELECT name FROM mcp_tools_accesstoken WHERE revoked_at IS NOT NULL")


def test_back_then_save_on_a_tool(admin, server):
    admin.get_by_role("link", name="write_note", exact=True).click()
    other = elsewhere(admin)
    admin.get_by_label("Enabled").select_option("Yes")
    admin.get_by_label("Title").fill("Mine")
    press(admin, "Save")
    other.reload()
    other.get_by_label("Enabled").select_option("No")
    other.get_by_label("Require approval").check()
    other.get_by_label("Title").fill("Theirs")
    press(other, "Save")
    admin.go_back()
    press(admin, "Save")
    kept = "SELECT title FROM mcp_tools_toolsetting WHERE approval AND NOT enabled"
    assert server.site.sql(kept) == ["Theirs"]


def test_back_then_save_on_a_token(admin, server):
    issue(server, "Laptop")
    admin.goto(f"{TOKENS}?q=Laptop")
    admin.get_by_role("link", name="Laptop").click()
    other = elsewhere(admin)
    admin.get_by_label("write_note", exact=True).check()
    admin.fill("[name=expires_at_0]", "2099-01-01")
    admin.fill("[name=expires_at_1]", "12:00")
    press(admin, "Save")
    other.reload()
    expect(other.get_by_label("write_note", exact=True)).to_be_in_viewport()
    other.get_by_label("write_note", exact=True).uncheck()
    other.get_by_label("add_numbers").check()
    other.get_by_label("Read-only").check()
    other.fill("[name=expires_at_0]", "2098-01-01")
    press(other, "Save")
    admin.go_back()
    press(admin, "Save")
    row = admin.get_by_role("row", name="Laptop")
    expect(row).to_contain_text("Read-only, 1 tool")
    expect(row).to_contain_text("2098-01-01")


@pytest.mark.parametrize(
    "path, button", [(f"{TOKENS}add/", "Save"), ("/connected-apps/", "Issue token")]
)
def test_back_after_issuing_a_token_gives_an_empty_form(admin, path, button):
    admin.goto(path)
    admin.fill("[name=name]", "Once")
    press(admin, button)
    admin.go_back()
    expect(admin.locator("[name=name]")).to_have_value("")


def test_back_after_an_action_ticks_no_other_row(admin, server):
    issue(server, "Listed first", "Listed second")
    admin.goto(f"{TOKENS}?q=Listed&revoked=no")
    admin.locator(".action-select").first.check()
    admin.locator("[name=action]").select_option("revoke")
    with admin.expect_navigation():
        admin.locator("[name=index]").click()
    admin.go_back()
    expect(admin.locator(".action-select")).to_have_count(1)
    expect(admin.locator(".action-select")).not_to_be_checked()


def test_back_to_try_it_is_not_ticked_to_run_again(admin):
    admin.get_by_role("link", name="name_note", exact=True).click()
    admin.get_by_role("link", name="Try it").click()
    admin.get_by_label("Run it for real").check()
    admin.goto(TOOLS)
    admin.go_back()
    expect(admin.get_by_label("Run it for real")).not_to_be_checked()


def test_a_reset_page_left_open_asks_again(admin, server):
    def change(values):
        server.site.sql(f"UPDATE mcp_tools_toolsetting SET {values} WHERE name = 'add_numbers'")

    change("title = 'Sum'")
    admin.get_by_role("link", name="add_numbers", exact=True).click()
    admin.get_by_role("link", name="Reset").click()
    admin.wait_for_load_state()
    change("enabled = false")
    press(admin, "Yes, reset")
    expect(admin.get_by_role("alert")).to_contain_text("Nothing was reset")
    expect(admin.get_by_text("This switches the tool on.")).to_be_visible()
    press(admin, "Yes, reset")
    expect(admin.get_by_text("Reset add_numbers to what the code says.")).to_be_visible()


def slow_double_click(page, button):
    """The second click comes once the next page is there, and lands on a button."""
    button.scroll_into_view_if_needed()
    box = button.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    name = button.get_attribute("name")
    # Each page's clock stands still, so that a busy machine cannot make the click a later one.
    page.evaluate("() => { Date.now = () => 1e12 }")
    page.add_init_script(
        """Object.defineProperty(performance, "timeOrigin", { value: 1e12 + 10 });
           Date.now = () => 1e12 + 400;"""
    )
    with page.expect_navigation():
        page.mouse.click(x, y)
    # A notice may have pushed the buttons down, by an amount that depends on the window.
    page.evaluate(
        """([x, y, name]) => {
            const next = document.querySelector(`button[name=${name}]:focus`)
                ?? document.querySelector(`button[name=${name}]`);
            next.style = `position: fixed; z-index: 99; left: ${x - 5}px; top: ${y - 5}px`;
            addEventListener("submit", (event) => { window.wasSent = !event.defaultPrevented });
        }""",
        [x, y, name],
    )
    page.mouse.click(x, y)
    assert not page.evaluate("window.wasSent")


def test_a_slow_double_click_flips_a_switch_once(admin, server):
    switch = admin.get_by_role("switch", name="meet_sync")
    slow_double_click(admin, switch)
    admin.reload()
    expect(switch).not_to_be_checked()
    with admin.expect_navigation():
        switch.click()
    expect(switch).to_be_checked()


@pytest.mark.parametrize("path", ["/connected-apps/", "/admin/mcp_tools/connectedapp/?q=Newer"])
def test_a_slow_double_click_withdraws_one_app_and_names_it(admin, server, path):
    issue(server, "Newer, kept", name := f"Newer, {len(path)}")
    before = revoked(server)
    admin.goto(path)
    slow_double_click(admin, admin.get_by_role("button", name="Withdraw").first)
    expect(admin.locator(".notice, .messagelist")).to_contain_text(name)
    assert sorted(revoked(server)) == sorted([*before, name])


def test_enter_on_the_consent_page_allows_what_is_chosen(admin, server, callback):
    admin.goto(Agent(server, callback, "Keyboard").consent_url)
    admin.get_by_label("Read only").check()
    admin.keyboard.press("Enter")
    admin.wait_for_url(f"{callback}?code=*")
    admin.goto("/connected-apps/")
    expect(admin.get_by_role("region", name="Keyboard")).to_contain_text("Read only")
