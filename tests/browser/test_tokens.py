"""The token forms, as hurried people use them."""

import time

import pytest
from playwright.sync_api import expect

from tests.browser.chromium import sign_in
from tests.support.http import SESSION

pytestmark = pytest.mark.browser

TOKENS = "/admin/mcp_tools/accesstoken/"


@pytest.fixture
def admin(page):
    page.goto(f"{TOKENS}add/")
    sign_in(page, "boss@example.com", "boss")
    return page


def save(page):
    with page.expect_navigation():
        page.get_by_role("button", name="Save", exact=True).click()


def test_a_stale_form_keeps_limits_that_were_set_meanwhile(admin, server):
    admin.get_by_label("Name:").fill("Stale")
    save(admin)
    other = admin.context.new_page()
    for page in (admin, other):
        page.goto(f"{TOKENS}?q=Stale")
        page.get_by_role("link", name="Stale").click()
    other.get_by_label("Read-only").check()
    other.get_by_label("add_numbers").check()
    save(other)
    admin.get_by_label("Name:").fill("Stale, renamed")
    save(admin)
    expect(admin.get_by_role("row", name="Stale, renamed")).to_contain_text("Read-only, 1 tool")


@pytest.mark.parametrize(
    "path, button", [(f"{TOKENS}add/", "[name=_save]"), ("/connected-apps/", "button.primary")]
)
def test_a_double_click_issues_one_token_and_shows_it(admin, server, path, button):
    def delay(route):
        response = route.fetch()
        time.sleep(0.3)  # So that the second click comes after the token is issued.
        route.fulfill(response=response)

    admin.goto(path)
    admin.fill("[name=name]", path)
    admin.route(f"**{path}*", delay)
    admin.locator(button).evaluate("b => { b.click(); setTimeout(() => b.click(), 150) }")
    expect(admin.get_by_text("Copy the token")).to_be_visible()
    admin.unroute_all(behavior="wait")
    admin.reload()
    expect(admin.get_by_text("issued already")).to_be_visible()
    assert server.site.sql("SELECT name FROM mcp_tools_accesstoken").count(path) == 1


def test_revoking_from_the_page_and_no_column_is_cut_off(admin, server):
    name = "Claude Code on the warehouse-laptop-with-the-broken-hinge"
    admin.get_by_label("Name:").fill(name)
    admin.fill("[name=expires_at_0]", "2099-01-01")
    admin.fill("[name=expires_at_1]", "12:00")
    save(admin)
    client = server.client().but(token=admin.inner_text("#mcp-token pre"), name=name).on(SESSION)
    admin.set_viewport_size({"width": 1280, "height": 720})
    for path in (TOKENS, "/admin/mcp_tools/session/"):
        admin.goto(path)
        assert admin.locator(".results").evaluate("box => box.scrollWidth <= box.clientWidth")
    admin.locator(".field-token").get_by_role("link", name=name).click()
    admin.get_by_role("link", name="Revoke").click()
    admin.get_by_role("button", name="Revoke").click()
    expect(admin.get_by_text("Revoked 1 token.")).to_be_visible()
    assert client.send("ping").status == 401
