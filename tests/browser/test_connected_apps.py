"""A user who is not staff connects a client, finds it and withdraws it."""

from itertools import pairwise
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx2
import pytest
from playwright.sync_api import expect

from tests.browser.chromium import sign_in
from tests.oauth.test_sign_in import CHALLENGE, VERIFIER
from tests.support.http import SESSION

pytestmark = pytest.mark.browser


class Agent:
    def __init__(self, server, callback, name):
        self.callback, self.http = callback, httpx2.Client(base_url=server.url, trust_env=False)
        metadata = {
            "client_name": name,
            "redirect_uris": [callback],
            "token_endpoint_auth_method": "none",
        }
        self.client_id = self.http.post("/oauth/register/", json=metadata).json()["client_id"]
        query = {
            "client_id": self.client_id,
            "response_type": "code",
            "resource": f"{server.url}/mcp",
            "code_challenge": CHALLENGE,
            "code_challenge_method": "S256",
        }
        self.consent_url = f"/oauth/authorize/?{urlencode(query)}"

    def be_allowed(self, page):
        page.get_by_role("button", name="Allow").click()
        page.wait_for_url(f"{self.callback}*")
        code = dict(parse_qsl(urlsplit(page.url).query))["code"]
        return self.token(grant_type="authorization_code", code=code, code_verifier=VERIFIER)

    def token(self, **form):
        return self.http.post("/oauth/token/", data={"client_id": self.client_id, **form}).json()


def test_connecting_finding_and_withdrawing_a_client(page, server, callback):
    theirs, mine = Agent(server, callback, "Boss's agent"), Agent(server, callback, "<b>Mine</b>")
    page.goto(theirs.consent_url)
    sign_in(page, "boss@example.com", "boss")
    bosses = server.client().but(token=theirs.be_allowed(page)["access_token"])
    assert bosses.text("write_note", text="the boss's")
    page.goto("/connected-apps/")
    their_key = (
        page.get_by_role("region", name="Boss's agent").get_by_role("button").get_attribute("value")
    )

    page.goto(mine.consent_url)
    page.get_by_role("button", name="Switch account").click()
    sign_in(page, "clerk@example.com", "clerk")
    expect(page.get_by_text("clerk@example.com")).to_be_visible()
    link = page.get_by_role("link", name="Connected apps").get_attribute("href")
    page.get_by_label("Read only").check()
    tokens = mine.be_allowed(page)
    client = server.client().but(token=tokens["access_token"])
    assert client.text("add_numbers", a=1) == "2"
    assert client.start("write_note", text="x").status == 403
    streams = [client.listen(), client.on(SESSION).listen()]

    page.goto(link)
    app = page.get_by_role("region", name="<b>Mine</b>")
    expect(app).to_contain_text("Read only")
    expect(page.get_by_role("row").filter(has_text="add_numbers")).to_contain_text("<b>Mine</b>")
    expect(page.get_by_role("main")).not_to_contain_text("Boss's agent")
    app.get_by_role("button").evaluate("(button, key) => { button.value = key }", their_key)
    app.get_by_role("button", name="Withdraw").click()
    expect(page.get_by_role("alert")).to_contain_text("not one of your connected apps")
    app.get_by_role("button", name="Withdraw").click()
    expect(page.get_by_role("status")).to_contain_text("withdrawn")
    expect(app).to_have_count(0)

    assert client.send("tools/list").status == 401
    refresh = mine.token(grant_type="refresh_token", refresh_token=tokens["refresh_token"])
    assert refresh == {"error": "invalid_grant"}
    server.site.manage("mcp", "disable", "meet_sync")  # A stream that was open would hear of it.
    for stream in streams:
        assert stream.is_stream and not any("method" in message for message in stream)
    assert bosses.tools()


@pytest.mark.parametrize("width", [360, 800])
def test_staff_see_all_of_an_entry_on_a_narrow_screen(page, server, callback, width):
    agent = Agent(server, callback, f"Pocket{width}" * 20)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(agent.consent_url)
    sign_in(page, "boss@example.com", "boss")
    agent.be_allowed(page)
    page.goto(f"/admin/mcp_tools/connectedapp/?q=Pocket{width}")
    boxes = [cell.bounding_box() for cell in page.locator(".mcp-connected tbody tr > *").all()]
    assert len(boxes) == 6 and all(box["x"] + box["width"] <= width for box in boxes)
    assert all(one["y"] + one["height"] <= below["y"] + 1 for one, below in pairwise(boxes))


def test_consent_that_was_left_open_through_a_change_of_account(page, server, callback):
    agent = Agent(server, callback, "Patient")
    page.goto(agent.consent_url)
    sign_in(page, "boss@example.com", "boss")
    tab = page.context.new_page()
    tab.goto("/login/?next=/connected-apps/")
    sign_in(tab, "clerk@example.com", "clerk")
    page.get_by_role("button", name="Allow").click()
    page.get_by_role("link", name="Open the page again").click()
    expect(page.get_by_text("clerk@example.com")).to_be_visible()
    assert agent.be_allowed(page)["access_token"]
