"""The pages under django-jazzmin, on a site that did no more than install it."""

import pytest
from django.conf import settings
from playwright.sync_api import expect

from tests.browser.chromium import sign_in

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def server(sites):
    with sites(INSTALLED_APPS=["jazzmin", *settings.INSTALLED_APPS]) as site:
        yield site.serve("daphne", "view")


def test_a_tool_is_opened_and_tried(page):
    page.route(lambda url: not url.startswith("http://127.0.0.1"), lambda font: font.abort())
    page.goto("/admin/mcp_tools/toolsetting/")
    sign_in(page, "boss@example.com", "boss")
    page.get_by_role("link", name="write_note", exact=True).click()
    expect(page.get_by_role("button", name="Save", exact=True)).to_be_in_viewport()
    page.get_by_role("link", name="Try it").click()
    expect(page.get_by_role("heading", name="Try write_note")).to_be_visible()
    expect(page.locator(".mcp-warning")).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.get_by_label("text", exact=True).fill("Themed")
    page.get_by_label("Run it for real").check()
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator("#mcp-changes")).to_contain_text("Themed")
