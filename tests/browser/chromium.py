from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler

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


class Blank(BaseHTTPRequestHandler):
    """Stands in for the page that a client has the browser return to."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
