import threading
from http.server import ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.browser.chromium import Blank, chromium
from tests.oauth.conftest import AUTHENTICATORS

# As long as an action waits. On a busy machine, the next page can take over the default 5 seconds.
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(sites):
    policy = ["tests.site.stand_ins.StrictPolicy"]
    with sites(
        MORE_APPS=["tests.site.jobs"],
        MORE_MIDDLEWARE=policy,
        MCP_TOOLS={**AUTHENTICATORS, "SELF_SERVICE_TOKENS": True},
    ) as site:
        yield site.serve("daphne", "view")


@pytest.fixture
def page(browser, server):
    complaints = []
    with browser.new_context(
        base_url=server.url, permissions=["clipboard-read", "clipboard-write"]
    ) as context:
        page = context.new_page()
        page.on(
            "console", lambda line: "Security Policy" in line.text and complaints.append(line.text)
        )
        page.on("pageerror", complaints.append)
        page.on("dialog", complaints.append)
        yield page
    assert complaints == []


@pytest.fixture(scope="module")
def callback():
    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}/callback"
        listener.shutdown()
