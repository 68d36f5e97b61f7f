from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

from tests.support.services import require_program


@contextmanager
def chromium():
    """The system's Chromium, headless. Playwright keeps it from calling home."""
    with sync_playwright() as playwright:
        path = require_program("chromium")
        with closing(playwright.chromium.launch(executable_path=path)) as browser:
            yield browser


def sign_in(page, username, password):
    page.fill("[name=username]", username)
    page.fill("[name=password]", password)
    with page.expect_navigation():
        page.press("[name=password]", "Enter")
