"""The demo and each Python example in the docs. test_docs.py runs this on the demo's settings."""

import asyncio
import inspect
import io
import sys
import types
from importlib import import_module

import pytest
from django.core.management import call_command
from django.db.models import Value
from django.db.models.functions import Concat
from django.db.models.signals import post_save
from django.urls import get_resolver, path
from rest_framework.routers import SimpleRouter

import mcp_tools
from mcp_tools.conf import Settings
from mcp_tools.modeladmin.base import AdminTool
from mcp_tools.models import AccessToken
from mcp_tools.pages.rules import selections
from mcp_tools.signals import approval_requested, tool_finished
from mcp_tools.testing import MCPClient
from tests.oauth.flows import Agent
from tests.support.docs import PAGES, blocks_of
from tests.support.http import SESSION, InProcess, text_of

# The tutorial builds a project of its own, and test_tutorial.py follows it.
WITH_EXAMPLES = [page for page in PAGES if blocks_of(page, "python") and page != "docs/tutorial.md"]
PRODUCT = {"sku": "mug", "name": "Mug", "category": "gear", "price": "7.00"}
# For each tool that an example declares: arguments, and part of the result that they give.
CALLS = {
    "sign_up": ({"name": "Ana", "email": "ana@example.com", "city": "Faro"}, "Welcome, Ana."),
    "find_groups": ({"name": "pack"}, '"name":"Packers"'),
    "count_orders": ({"city": "Nowhere"}, "0"),
    "receive_delivery": ({"sku": "teapot", "quantity": 100}, '{"name":"Glass teapot","stock":1'),
    "summarize_order": ({"order_id": 1}, '"status":"shipped","customer":"'),
    "import_stock": ({"sheet": {"name": "a.csv", "text": "sku,stock\nteapot,7"}}, "Updated 1."),
    "open_page": ({"path": "/"}, "place_order"),
    "submit_form": ({"form": "a-1"}, "Open the page again"),
    "export_skus": ({}, "14 products."),
    "show_orders": ({}, '"customer__name":"'),
    "count_stock": ({}, "working"),
    "check_shelves": ({}, '["'),
    "reprice_product": ({"sku": "teapot"}, "€9.5"),
    "launch_product": (PRODUCT | {"sku": "cup"}, "Mug is on sale."),
    "set_price": ({"sku": "teapot", "price": "20.00"}, "awaiting_approval"),
    "rename_product": ({"id": 1000, "name": "Jug"}, "Done."),
    "create_item": (PRODUCT, '"sku":"mug"'),
    "destroy_item": ({"id": 1000}, "Done."),
    "list_item": ({"search": "teapot"}, '"count":1'),
    "list_article": ({}, '"next":{"page":2}'),
    "partial_update_item": ({"id": 1, "stock": 77}, '"stock":77'),
    "retrieve_item": ({"id": 1}, "Espresso"),
    "update_item": (PRODUCT | {"id": 1, "sku": "jug"}, '"sku":"jug"'),
    "withdraw_article": ({"id": 1001}, "Done."),
    "list_order": ({}, '"customer_name"'),
    "retrieve_order": ({"id": 1}, '"status":"shipped"'),
}
ANSWERS = {"reprice_product": [{"euros": 9.5}], "withdraw_article": [True]}


@pytest.fixture(autouse=True)
def _shop(db, monkeypatch, settings):
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]  # For speed.
    call_command("prepare_demo", orders=60, stdout=io.StringIO())
    for name in ("", ".api", ".models"):
        monkeypatch.setitem(sys.modules, f"shop{name}", import_module(f"project.shop{name}"))
    monkeypatch.setitem(sys.modules, "shop.ninja_api", import_module("tests.demo.ninja_api"))
    for kind in ("tools", "resources", "prompts", "left_out"):
        monkeypatch.setattr(mcp_tools.registry, kind, dict(getattr(mcp_tools.registry, kind)))
    selections.pop(mcp_tools.registry, None)
    for signal in (approval_requested, post_save, tool_finished):
        monkeypatch.setattr(signal, "receivers", list(signal.receivers))


def run(page):
    module = types.ModuleType("example")
    vars(module).update(INSTALLED_APPS=[], MIDDLEWARE=[], urlpatterns=[])
    for block in blocks_of(page, "python"):
        if "from wagtail" in block:  # tests/sites/check_wagtail.py runs it.
            continue
        # The brackets keep inspect from reading the page as Python.
        exec(compile(block, f"<{page}>", "exec"), vars(module))
        assert vars(module).get("MCP_TOOLS", {}).keys() <= Settings.model_fields.keys()
        Settings(**vars(module).get("MCP_TOOLS", {}))
    return module


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_run_and_their_tools_work(page, admin_user, request):
    from django.contrib.auth.models import Group

    from project.shop.models import Product

    Group.objects.create(name="Packers")
    for pk in (1000, 1001):
        Product.objects.create(pk=pk, **PRODUCT | {"sku": pk})
    before = set(mcp_tools.registry.tools)
    module = run(page)
    assert get_resolver(module).check() == []
    for name in sorted(mcp_tools.registry.tools.keys() - before):
        is_admins = isinstance(mcp_tools.registry.tools[name].handler, AdminTool)
        if (is_admins and not name.startswith("list_")) or name == "submit_home":
            continue
        arguments, expected = ({}, '"count":') if is_admins else CALLS[name]
        client = MCPClient(admin_user, answers=ANSWERS.get(name, ()))
        assert expected in text_of(client.call_tool(name, arguments)), name
    for name, test in vars(module).items():
        if name.startswith("test_"):
            test(*map(request.getfixturevalue, inspect.signature(test).parameters))


def test_the_further_server(admin_user, settings):
    settings.ROOT_URLCONF = run("docs/tools.md")
    client = InProcess(token=AccessToken.objects.issue(admin_user)[1], path="/staff/mcp")
    assert client.text("count_products") == "12"


def test_the_whole_api(admin_user, settings):
    from project.shop.api import ProductViewSet

    (router := SimpleRouter()).register("api/wares", type("Wares", (ProductViewSet,), {}), "ware")
    settings.ROOT_URLCONF = tuple(router.urls)
    run("docs/drf.md")
    assert '"count":1' in text_of(MCPClient(admin_user).call_tool("list_ware", search="teapot"))
    assert mcp_tools.registry.tools["destroy_ware"].confirm


def test_the_ninja_api(admin_user, settings):
    settings.ROOT_URLCONF = (path("v2/", sys.modules["shop.ninja_api"].api.urls),)
    run("docs/ninja.md")
    page = MCPClient(admin_user).call_tool("list_products", limit=1, only=["sku"])
    assert page.structured_content == {"items": [{"sku": "assam-100"}], "count": 12}
    assert mcp_tools.registry.tools["delete_product"].confirm


def test_the_resource_and_the_prompt(admin_user):
    run("docs/resources.md")
    client = MCPClient(admin_user)
    assert (
        client.read_resource("shop://stock/teapot?unit=pots")
        .contents[0]
        .text.startswith('{"pots":')
    )
    (message,) = client.get_prompt("write_advert", sku="teapot", words="9").messages
    assert message.content.text == "Advertise Glass teapot in 9 words."


def test_the_python_client(admin_user, transactional_db, live_server):
    token = AccessToken.objects.issue(admin_user)[1]
    names = asyncio.run(run("docs/clients.md").list_tool_names(f"{live_server.url}/mcp", token))
    assert "refund_order" in names


def test_the_demo(admin_user, client):
    call_command("check", fail_level="WARNING", stdout=io.StringIO())
    assert "http://testserver/mcp" in client.get("/").text
    agent = MCPClient(admin_user)
    order = {"email": "harbour@example.com", "items": [{"sku": "teapot"}]}
    placed = agent.call_tool("place_order", order).structured_content
    assert (placed["customer"], placed["total"]) == ("Harbour Café", "24.50")
    assert f'"id":{placed["id"]},' in text_of(
        agent.call_tool("find_orders", customer="harbour", limit=1)
    )
    assert not agent.call_tool("report_sales", weeks=2).is_error and len(agent.progress) == 2
    assert agent.read_resource("shop://products/teapot").contents[0].text.startswith("# Glass")
    assert "brewing" in agent.get_prompt("plan_restock", category="gear").messages[0].content.text


def test_the_demos_skill_finds_what_to_reorder(admin_user):
    from project.shop.models import Customer, Order, Product

    mug = Product.objects.create(**PRODUCT | {"category": "tea", "stock": 5})
    for status in ("paid", "refunded"):
        order = Order.objects.create(customer=Customer.objects.first(), status=status)
        order.lines.create(product=mug, quantity=24, price=7)
    agent = MCPClient(admin_user)
    sql = agent.read_resource("skill://restock/queries/cover.sql").contents[0].text
    rows = agent.call_tool("query_data", sql=sql).structured_content["rows"]
    assert ["mug", "Mug", "tea", 5, 2.0, 2.5, 12] in rows
    delivery = {"id": mug.pk, "stock": 17, "expect": {"stock": 5}}
    assert agent.call_tool("partial_update_product", delivery).structured_content["stock"] == 17


def test_the_demos_export(admin_user):
    agent = MCPClient(admin_user)
    call_id = agent.call_tool("export_orders", status="paid").structured_content["call_id"]
    heading, *rows = agent.finish(call_id).content[0].resource.text.splitlines()
    assert heading.startswith("order,") and rows and all(",paid," in row for row in rows)


def test_the_demos_second_login_is_emailed_and_approves_a_price_change(
    admin_user, client, django_user_model, django_capture_on_commit_callbacks, mailoutbox
):
    run("docs/approvals.md")
    call_command("prepare_demo", stdout=(printed := io.StringIO()))
    password = printed.getvalue().partition("manager / ")[2].split()[0]
    assert client.login(username="manager", password=password)
    django_user_model.objects.create_user("bystander", is_staff=True)
    django_user_model.objects.update(email=Concat("username", Value("@example.com")))
    agent = MCPClient(admin_user)
    with django_capture_on_commit_callbacks(execute=True):
        asked = agent.call_tool("change_prices", category="tea", percent=10).structured_content
    (email,) = mailoutbox
    assert email.to == ["manager@example.com"]
    link = email.body.split()[-1].removeprefix("https://shop.example")
    version = client.get(link).context["call"].version
    client.post(link, {"decision": "approve", "version": version})
    assert '"assam-100":"5.94"' in text_of(agent.finish(asked["call_id"]))


def test_the_demos_admin(admin_user):
    for name in ("add_shop_order", "mark_shipped_shop_order"):
        call_command("mcp", "enable", name, stdout=io.StringIO())
    agent, line = MCPClient(admin_user), {"product": "Glass teapot", "quantity": 2, "price": 24.5}
    order = agent.call_tool("add_shop_order", customer="Harbour Café", lines=[line])
    assert order.structured_content["total"] == "49.00"
    ids = [order.structured_content["id"]]
    assert "1 marked" in text_of(agent.call_tool("mark_shipped_shop_order", ids=ids))
    assert agent.call_tool("mark_shipped_shop_order", ids=ids).is_error


def test_the_demos_home_and_login(client, admin_client):
    call_command("mcp", "disable", "refund_order", stdout=io.StringIO())
    for url in ("/", "/login/"):
        assert "<b>admin</b>, with the password" in client.get(url).text
    home = admin_client.get("/").text
    assert "place_order" in home and "refund_order" not in home
    assert 'href="/connected-apps/"' in home and "Sign out" in home
    assert "Sign out" not in admin_client.post("/logout/", follow=True).text


def test_a_superuser_deletes_a_user_who_has_used_oauth(admin_client, django_user_model):
    user = django_user_model.objects.create_user("leaver")
    agent = Agent.of(user)
    tokens = agent.refresh(agent.sign_in())
    for token in (tokens["access_token"], AccessToken.objects.issue(user)[1]):
        InProcess(token=token).on(SESSION).call("list_product")
    admin_client.post(f"/admin/auth/user/{user.pk}/delete/", {"post": "yes"})
    assert not django_user_model.objects.filter(username="leaver").exists()
