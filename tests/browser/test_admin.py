"""Staff in a real browser, under a strict Content-Security-Policy, with the official client."""

import threading
from contextlib import ExitStack, asynccontextmanager
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, urlencode, urlsplit

import httpx2
import mcp
import pytest
from anyio.from_thread import start_blocking_portal
from mcp.client.streamable_http import streamable_http_client
from playwright.sync_api import expect

from tests.browser.chromium import Blank, sign_in
from tests.oauth.test_sign_in import CHALLENGE
from tests.support.sites import eventually

pytestmark = pytest.mark.browser

APPROVER = "Member.objects.create(email='chief', is_superuser=True)"


@pytest.fixture
def admin(page):
    page.goto("/admin/mcp_tools/toolsetting/")
    sign_in(page, "boss@example.com", "boss")
    return page


@pytest.fixture
def connect(server):
    """The official client, made blocking. `heard` holds the notifications that it received."""

    @asynccontextmanager
    async def connected(token, heard):
        async def hear(message):
            heard.append(getattr(message, "method", message))

        headers = {"Authorization": f"Bearer {token}"}
        async with httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
            transport = streamable_http_client(f"{server.url}/mcp", http_client=http)
            async with mcp.Client(transport, mode="legacy", message_handler=hear) as client:
                yield client

    class Agent:
        def __init__(self, token=None):
            self.heard = []
            opening = connected(token or server.client().token, self.heard)
            self._client = stack.enter_context(portal.wrap_async_context_manager(opening))

        def tools(self):
            return {tool.name: tool for tool in portal.call(self._client.list_tools).tools}

        def call(self, name, **arguments):
            return portal.call(self._client.call_tool, name, arguments)

    with start_blocking_portal() as portal, ExitStack() as stack:
        yield Agent


def test_a_switch_by_keyboard_notifies_a_client_that_then_loses_the_tool(admin, connect, server):
    agent = connect()
    assert "meet_sync" in agent.tools()
    eventually(lambda: server.site.sql("SELECT id FROM mcp_tools_event"))  # Its stream is open.
    admin.get_by_role("switch", name="meet_sync").press("Space")
    expect(admin.get_by_role("switch", name="meet_sync")).not_to_be_checked()
    eventually(lambda: "notifications/tools/list_changed" in agent.heard)
    assert "meet_sync" not in agent.tools()


def test_a_changed_hint_reaches_the_client(admin, connect):
    admin.get_by_role("link", name="add_numbers").click()
    admin.get_by_label("Open world").select_option("Yes")
    admin.get_by_role("button", name="Save", exact=True).click()
    expect(
        admin.get_by_role("row", name="add_numbers").get_by_title("Set by staff")
    ).to_be_visible()
    assert connect().tools()["add_numbers"].annotations.open_world_hint is True


def try_tool(page, name, **arguments):
    page.get_by_role("link", name=name, exact=True).click()
    page.get_by_role("link", name="Try it").click()
    page.wait_for_url("**/try/")  # Until it has loaded its script, the page is an ordinary form.
    for label, value in arguments.items():
        page.get_by_label(label, exact=True).fill(value)


def test_trying_a_tool_that_asks(admin, server):
    try_tool(admin, "name_note")
    admin.get_by_label("Run it for real").check()
    admin.get_by_role("button", name="Run").click()
    expect(admin.get_by_text("Which <b>name</b>?")).to_be_visible()
    admin.get_by_label("Text").fill("from the admin")
    admin.get_by_role("button", name="Accept").click()
    expect(admin.locator("#mcp-result")).to_contain_text("from the admin")
    assert server.site.notes("from the admin") == 1


def test_trying_a_tool_shows_its_progress_text_and_image(admin):
    try_tool(admin, "draw_picture")
    admin.get_by_role("button", name="Run").click()
    expect(
        admin.locator("#mcp-console-body").get_by_text("1 / 2 <em>Sketching</em>")
    ).to_be_visible()
    expect(admin.locator("#mcp-result")).to_contain_text("<script>alert(1)</script>")
    expect(admin.get_by_role("img", name="An image from the tool")).to_have_attribute("width", "1")


def test_a_stale_form_leaves_the_changes_of_others(admin, server):
    admin.get_by_role("link", name="announce_note").click()
    other = admin.context.new_page()
    other.goto(admin.url)
    other.get_by_label("Enabled").select_option("No")
    other.get_by_label("Rate limit").fill("5/min")
    for page in (other, admin):
        if page is admin:
            page.get_by_label("Guidance").fill("Be brief.")
        page.get_by_role("button", name="Save", exact=True).click()
        expect(page.get_by_text("was changed successfully")).to_be_visible()
    expect(admin.get_by_role("switch", name="announce_note")).not_to_be_checked()
    expect(admin.get_by_role("row", name="announce_note")).to_contain_text("5/min")
    assert "Be brief." in server.site.sql("SELECT guidance FROM mcp_tools_toolsetting")


@pytest.mark.parametrize("has_script", [True, False])
def test_a_double_click_or_a_reload_runs_once(admin, server, has_script):
    if not has_script:
        admin.route("**/console.js", lambda route: route.abort())
    text = f"twice {has_script}"
    try_tool(admin, "write_note", text=text, pause="0.5")
    admin.get_by_label("Run it for real").check()
    admin.get_by_role("button", name="Run", exact=True).dblclick(delay=60)
    expect(admin.locator("#mcp-result")).to_contain_text("before")
    expect(admin.get_by_label("text", exact=True)).to_have_value(text)
    admin.reload()
    assert server.site.outcomes(text) == ["ok"]


@pytest.mark.parametrize("has_script", [True, False])
def test_a_double_accept_shows_the_result(admin, server, has_script):
    if not has_script:
        admin.route("**/console.js", lambda route: route.abort())
    try_tool(admin, "name_note")
    admin.get_by_label("Run it for real").check()
    admin.get_by_role("button", name="Run", exact=True).click()
    admin.get_by_label("Text").fill(text := f"accepted {has_script}")
    admin.get_by_role("button", name="Accept").dblclick()
    expect(admin.locator("#mcp-result")).to_contain_text(text)
    admin.reload()
    expect(admin.locator(".errornote:visible")).to_have_count(0)
    assert server.site.notes(text) == 1


def test_progress_shows_while_the_tool_runs_and_cancel_stops_it(admin, server):
    gate = server.site.gate()
    try_tool(admin, "hold_sync", gate=gate.name)
    admin.get_by_label("Run it for real").check()
    admin.get_by_role("button", name="Run", exact=True).click()
    expect(admin.get_by_role("log")).to_have_text("1")
    admin.get_by_role("button", name="Cancel the run").click()
    expect(admin.get_by_text("The call was cancelled. It changed nothing.")).to_be_visible()
    assert (server.site.outcomes(gate.name), server.site.notes(gate.name)) == (["cancelled"], 0)


def test_a_secret_stays_in_its_input_across_a_question(admin, server):
    server.site.sql("UPDATE mcp_tools_toolsetting SET confirm = true WHERE name = 'echo_booking'")
    try_tool(admin, "echo_booking", pin="hunter2")
    admin.get_by_role("button", name="Insert a skeleton").click()
    expect(admin.get_by_label("extras")).to_have_value('[\n  ""\n]')
    admin.get_by_role("button", name="Run", exact=True).click()
    expect(admin.get_by_role("button", name="Accept")).to_be_visible()
    assert "hunter2" not in admin.content()
    admin.get_by_role("button", name="Accept").click()
    expect(admin.locator("#mcp-result")).to_contain_text('"pin": "*')
    expect(admin.get_by_label("pin")).to_have_value("hunter2")


@pytest.mark.parametrize("cookie", ["sessionid", "csrftoken"])
def test_a_run_that_the_site_refuses_keeps_what_was_typed(admin, cookie):
    try_tool(admin, "add_numbers", a="41")
    admin.context.clear_cookies(name=cookie)
    admin.get_by_role("button", name="Run", exact=True).click()
    expect(admin.get_by_role("alert")).to_contain_text("You may have been signed out.")
    expect(admin.get_by_label("a", exact=True)).to_have_value("41")


def test_a_switch_keeps_its_place_and_names_its_tool(admin):
    switch = admin.get_by_role("switch", name="stream_tenant")
    switch.scroll_into_view_if_needed()
    before = switch.bounding_box()["y"]
    switch.click()
    expect(admin.get_by_text("Switched off stream_tenant.")).to_be_in_viewport()
    admin.wait_for_load_state()
    expect(switch).to_be_focused()
    assert switch.bounding_box()["y"] == pytest.approx(before, abs=2)


def test_the_list_of_tools_fits_1280_pixels(admin, connect):
    connect().call("add_numbers", a=1)
    admin.set_viewport_size({"width": 1280, "height": 720})
    admin.reload()
    assert admin.locator(".results").evaluate("box => box.scrollWidth - box.clientWidth") == 0


def test_a_read_only_token_is_refused_a_write_and_that_is_logged(admin, connect):
    admin.goto("/admin/mcp_tools/accesstoken/add/")
    admin.get_by_label("Name:").fill("Reader")
    admin.get_by_label("Read-only").check()
    with admin.expect_navigation():
        admin.get_by_role("button", name="Save", exact=True).click()
    admin.evaluate("() => { setTimeout = () => {} }")  # Or it would say "Copied" only for a moment.
    admin.locator("#mcp-token").get_by_role("button", name="Copy").click()
    expect(admin.get_by_role("button", name="Copied")).to_be_visible()
    agent = connect(admin.evaluate("navigator.clipboard.readText()"))
    assert not agent.call("add_numbers", a=1).is_error
    with pytest.raises(mcp.MCPError, match="Unknown tool"):
        agent.call("write_note", text="x")
    admin.goto("/admin/mcp_tools/toolcall/?q=Reader")
    expect(admin.get_by_role("row", name="write_note")).to_contain_text("The token is read-only.")
    for name in ("overview", "session", "accesstoken"):
        assert admin.goto(f"/admin/mcp_tools/{name}/").ok


def test_consent_in_a_popup_returns_past_form_action_and_keeps_its_opener(page, server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as agent:
        threading.Thread(target=agent.serve_forever, daemon=True).start()
        home = f"http://localhost:{agent.server_port}"
        query = {
            "client_id": "https://agent.example/client.json",
            "response_type": "code",
            "redirect_uri": f"{home}/callback",
            "resource": f"{server.url}/mcp",
            "code_challenge": CHALLENGE,
            "code_challenge_method": "S256",
        }
        page.goto(home)
        with page.expect_popup() as opening:
            page.evaluate(
                "url => { open(url) }", f"{server.url}/oauth/authorize/?{urlencode(query)}"
            )
        popup = opening.value
        sign_in(popup, "clerk@example.com", "clerk")
        expect(popup.get_by_role("heading")).to_have_text("Let Documented client use django?")
        popup.get_by_role("button", name="Allow").click()
        popup.wait_for_url(f"{home}/callback*")
        assert parse_qs(urlsplit(popup.url).query).keys() == {"code", "iss"}
        assert popup.evaluate("window.opener !== null")
        agent.shutdown()


def test_a_long_name_does_not_widen_a_phones_page(admin):
    try_tool(admin, "add_numbers")
    admin.set_viewport_size({"width": 390, "height": 800})
    for text in admin.locator("#content > h1, .breadcrumbs").all():
        text.evaluate("text => text.append('long_name_'.repeat(12))")
    assert admin.evaluate("document.documentElement.scrollWidth") == 390


def test_trying_a_background_tool_follows_it_through_a_question(admin, server):
    gate = server.site.gate()
    try_tool(admin, "report", gate=gate.name)
    admin.get_by_role("button", name="Run", exact=True).click()
    expect(admin.get_by_role("status")).to_contain_text("Counting (3 of 10)")
    gate.open()
    expect(admin.get_by_text("Send it?")).to_be_visible()
    expect(admin.get_by_label("gate")).to_have_value(gate.name)
    admin.get_by_role("button", name="Accept").click()
    expect(admin.locator("#mcp-result")).to_contain_text("sent")
    admin.reload()
    expect(admin.locator("#mcp-result")).to_contain_text("sent")


def test_trying_a_tool_that_needs_approval_shows_what_it_then_changed(admin, server):
    gate = server.site.gate()
    gate.open()
    try_tool(admin, "guarded_job", gate=gate.name)
    admin.get_by_label("Run it for real").check()
    admin.get_by_role("button", name="Run", exact=True).click()
    expect(admin.get_by_role("status")).to_contain_text("Awaiting approval")
    server.site.manage("shell", "-c", APPROVER)
    server.site.manage("mcp", "approve", admin.url.partition("?call=")[2], "--user", "chief")
    expect(admin.locator("#mcp-result")).to_contain_text("process")
    expect(admin.locator("#mcp-changes")).to_contain_text(gate.name)
