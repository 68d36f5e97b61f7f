"""Photographs each page of the demo into build/screenshots, and renews the README's pictures.

The pictures under django-unfold go into a folder of their own.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from urllib.parse import urlencode

from PIL import Image

from tests.browser.chat import Chat
from tests.browser.chromium import chromium, sign_in
from tests.support.http import SESSION, OverSocket
from tests.support.services import free_port, wait_for_port
from tests.support.sites import ROOT

OUTPUT = ROOT / "build/screenshots"
LOOKS = {"light": ("light", 1280), "dark": ("dark", 1280), "narrow": ("light", 390)}
THEMES = {"project.settings": OUTPUT, "tests.browser.unfold_demo": OUTPUT / "unfold"}
ORDERS = itertools.count(3)  # Each can be refunded only once.
# So that the chart has something to show, the calls are spread over the past days.
BACKDATE = """
from datetime import timedelta
from django.utils import timezone
for call in ToolCall.objects.all():
    call.started_at = timezone.now() - timedelta(hours=call.pk**2 % 311)
    call.save()
"""
SOLD = "FROM shop_order o JOIN shop_order__lines l ON l.order_id = o.id"
QUERIES = {
    "bar": (
        "bar",
        "SELECT product, sum(quantity * price) AS revenue FROM shop_order__lines "
        "GROUP BY 1 ORDER BY 2 DESC LIMIT 8",
    ),
    "line": (
        "line",
        "SELECT strftime('%Y-%m', placed_at) AS month, category, "
        f"sum(quantity * l.price) AS revenue {SOLD} "
        "JOIN shop_product p ON p.id = l.product_id GROUP BY 1, 2",
    ),
    "two-scales": (
        "line",
        "SELECT date(placed_at) AS day, count(DISTINCT o.id) AS orders, "
        f"sum(quantity * price) AS revenue {SOLD} GROUP BY 1",
    ),
    "losses": (
        "bar",
        "SELECT strftime('%Y-%m', placed_at) AS month, count(*) - lag(count(*)) OVER (ORDER BY "
        "min(placed_at)) AS change_in_orders FROM shop_order GROUP BY 1",
    ),
    "table": ("table", "SELECT id, customer, status, placed_at FROM shop_order"),
}


@contextmanager
def demo(settings):
    with tempfile.TemporaryDirectory() as folder:
        port, env = (
            free_port(),
            {**os.environ, "DEMO_DATA": folder, "DJANGO_SETTINGS_MODULE": settings},
        )

        def manage(*arguments):
            return subprocess.check_output(
                [sys.executable, "manage.py", *arguments], env=env, cwd=ROOT, text=True
            )

        manage("migrate")
        password, token = re.search(
            r"admin / (\S+)\)\nToken: +(\S+)", manage("prepare_demo")
        ).groups()
        command = [
            sys.executable,
            "-m",
            "daphne",
            "-v0",
            "-p",
            str(port),
            "project.asgi:application",
        ]
        with subprocess.Popen(command, env=env, cwd=ROOT) as server:
            try:
                assert wait_for_port(port, server)
                client = OverSocket(token=token, port=port, name="Demo agent")
                use(client.on(SESSION))
                manage("shell", "-c", BACKDATE)
                manager = client.but(token=manage("mcp", "token", "manager").strip())
                manager.call("change_prices", category="tea", percent=5)
                client.call("export_orders")
                manage("mcp", "disable", "partial_update_product")
                yield client, password
            finally:
                server.terminate()


def use(client):
    for turn in range(1, 40):
        client.call("list_product", search="tea")
        client.call("find_orders", customer="harbour", limit=turn % 13)
        if turn % 3 == 0:
            client.call("retrieve_customer", id=turn % 7)
            client.call("place_order", email="kiosk@example.com", items=[{"sku": "teapot"}])
    client.call("report_sales", weeks=2)


def tour_admin(page, shoot):
    def open_tool(name):
        page.goto("/admin/mcp_tools/toolsetting/")
        page.locator("#result_list").get_by_role("link", name=name, exact=True).click()

    def press(name):
        page.get_by_role("button", name=name, exact=True).click()

    def follow(name):
        page.goto(
            page.locator(f".mcp-object-tool a:text-is('{name}')").first.evaluate("a => a.href")
        )

    open_tool("place_order")
    page.get_by_label("Require confirmation").check()
    shoot("tool")
    press("Save")
    with_pages = ("session", "accesstoken", "toolcall", "approval", "storedcall")
    for name in ("toolsetting", "overview", *with_pages):
        page.goto(f"/admin/mcp_tools/{name}/")
        shoot(f"{name}-list")
        if name in with_pages:
            page.locator("#result_list tbody th a").first.click()
            shoot(name)
    open_tool("place_order")
    follow("Reset")
    shoot("reset")
    open_tool("place_order")
    follow("Try it")
    shoot("try-skeleton")
    open_tool("report_sales")
    follow("Try it")
    press("Run")
    page.locator("#mcp-running li").first.wait_for()
    shoot("try-running")
    page.locator("#mcp-result").wait_for()
    shoot("try-result")
    open_tool("refund_order")
    follow("Try it")
    page.get_by_label("order_id").fill(str(next(ORDERS)))
    page.get_by_label("Run it for real").check()
    shoot("try")
    press("Run")
    page.get_by_role("button", name="Accept").wait_for()
    shoot("try-question")
    press("Accept")
    page.locator(".mcp-changes").first.wait_for()
    shoot("try-changes")
    page.goto("/admin/mcp_tools/toolcall/?q=teapot")
    shoot("toolcall-search")
    page.goto("/admin/mcp_tools/toolcall/?q=refund_order")
    page.locator("#result_list tbody th a").first.click()
    shoot("toolcall-changes")
    page.goto("/admin/mcp_tools/accesstoken/add/")
    page.locator("#id_name").fill("Laptop")
    shoot("token-add")
    press("Save")
    shoot("token-issued")


def tour_site(page, client, shoot):
    callback = f"http://127.0.0.1:{client.port}/"  # The demo's home stands in for the client.
    metadata = {"client_name": "Demo agent", "redirect_uris": [callback]}
    registered = client.but(path="/oauth/register/").post(json.dumps(metadata).encode()).final
    query = {
        "client_id": registered["client_id"],
        "response_type": "code",
        "code_challenge": "c" * 43,
        "code_challenge_method": "S256",
    }
    query |= {"scope": "mcp:read mcp:write", "resource": f"http://127.0.0.1:{client.port}/mcp"}
    page.goto(f"/oauth/authorize/?{urlencode(query)}")
    shoot("consent")
    page.get_by_role("button", name="Allow").click()
    page.wait_for_url(f"{callback}?code=*")
    page.goto("/oauth/authorize/?client_id=gone")
    shoot("consent-error")
    page.goto("/connected-apps/")
    page.get_by_label("Name").fill("Notebook")
    page.get_by_role("button", name="Issue token").click()
    shoot("connected-apps")
    page.goto("/admin/mcp_tools/connectedapp/")
    shoot("connectedapp-list")
    page.goto("/")
    shoot("home")
    page.get_by_role("button", name="Sign out").click()
    page.get_by_role("link", name="Sign in").click()
    shoot("login")


def photograph(browser, client, password, look, folder):
    scheme, width = LOOKS[look]
    page = browser.new_page(
        base_url=f"http://127.0.0.1:{client.port}",
        color_scheme=scheme,
        viewport={"width": width, "height": 760},
    )
    page.goto("/admin/")
    sign_in(page, "admin", password)

    def shoot(name):
        page.wait_for_load_state()
        is_long = name in ("toolcall-list", "toolcall-search")
        page.screenshot(path=folder / f"{name}-{look}.png", full_page=not is_long)

    tour_admin(page, shoot)
    tour_site(page, client, shoot)


def photograph_views(browser, client, look):
    theme, width = LOOKS[look]
    page = browser.new_page(
        viewport={"width": min(width, 760), "height": 900}, device_scale_factor=2
    )
    chat = Chat(page, f"http://127.0.0.1:{client.port}", client.token)
    for name, (show, sql) in QUERIES.items():
        result = chat.show("query_data", theme=theme, sql=sql, show=show)
        assert not result.get("isError"), result
        if name == "line":
            for key in ("Home", *["ArrowRight"] * 4):
                chat.view.get_by_role("application").press(key)
        chat.photograph(OUTPUT / f"view-{name}-{look}.png")
    chat.show("request_upload", theme=theme, name="price-list.pdf")
    chat.view.get_by_role("button", name="Choose a file").wait_for()
    chat.photograph(OUTPUT / f"view-upload-{look}.png")
    for name, size, shows in [("refused", 0, "#status:not(:empty)"), ("done", 2**21, "#tick")]:
        file = {"name": "Prices, 2027.pdf", "mimeType": "application/pdf", "buffer": bytes(size)}
        chat.view.locator("#file").set_input_files(file)
        chat.view.locator(shows).wait_for()
        chat.photograph(OUTPUT / f"view-upload-{name}-{look}.png")


if __name__ == "__main__":
    for settings, folder in THEMES.items():
        with demo(settings) as (client, password), chromium() as browser:
            for look in LOOKS:
                photograph(browser, client, password, look, folder)
    with demo("tests.browser.views_demo") as (client, _), chromium() as browser:
        for look in LOOKS:
            photograph_views(browser, client, look)
    shutil.copy(OUTPUT / "view-bar-light.png", ROOT / "docs/chart.png")
    with Image.open(OUTPUT / "toolsetting-list-light.png") as whole:
        whole.crop((0, 0, whole.width, 850)).save(ROOT / "docs/tools-page.png")
