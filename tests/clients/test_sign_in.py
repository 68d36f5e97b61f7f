"""From the bare URL to a write, with the site's default scopes and one consent."""

import json
import os
import pty
import re
from contextlib import contextmanager

import pytest

from tests.browser.chromium import chromium, sign_in
from tests.clients.programs import ClaudeCode, Codex, Opencode
from tests.support.sites import eventually

pytestmark = pytest.mark.clients

ADDRESS = re.compile(r"(http://\S+/oauth/authorize/\S+)\s")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextmanager
def terminal():
    ours, theirs = pty.openpty()
    try:
        yield theirs
    finally:
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("kind, source", [(ClaudeCode, "cimd"), (Codex, "cimd"), (Opencode, "dcr")])
def test_one_consent_leads_to_a_write(program, site, url, browser, source):
    program.add_url(url)
    with (
        terminal() as keyboard,  # Claude Code will not sign in without one.
        program.start(*program.login, stdin=keyboard) as login,
        browser.new_page() as page,
    ):
        page.goto(eventually(lambda: ADDRESS.search(program.log.read_text(errors="replace")))[1])
        sign_in(page, "clerk@example.com", "clerk")
        page.get_by_role("button", name="Allow").click()
        assert login.wait() == 0

    (added,) = program.converse(("add_note", {"text": "Signed in"}))

    assert json.loads(added) == {"text": "Signed in"}
    assert site.notes("Signed in") == 1
    assert site.sql(
        "SELECT registration_source FROM oauth2_provider_application WHERE id IN "
        "(SELECT application_id FROM oauth2_provider_accesstoken WHERE scope LIKE '%mcp:write%')"
    ) == [source]
    assert site.sql(
        "SELECT email FROM mcp_tools_toolcall JOIN desk_member ON user_id = desk_member.id"
    ) == ["clerk@example.com"]
