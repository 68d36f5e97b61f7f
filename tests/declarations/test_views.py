"""MCP Apps: who is told of a tool's view, and who may read it."""

import pytest

from mcp_tools import Registry
from mcp_tools.checks.declarations import check_tools
from mcp_tools.exceptions import DeclarationError
from mcp_tools.models import AccessToken, ToolSetting
from mcp_tools.testing import MCPClient, MCPError
from tests.support.http import OLDEST, SESSION, STATELESS

TYPE = "text/html;profile=mcp-app"
SHOWS_VIEWS = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": [TYPE]}}}
URI = "ui://mcp-tools/stock"


def stock() -> int:
    """How much there is."""
    return 3


@pytest.fixture(autouse=True)
def _templates(settings):
    templates = {
        "stock.html": "{% load mcp_apps %}{% mcp_script %}<p>{{ user }}: {{ 6|add:1 }}",
        "broken.html": "{% if %}",
    }
    options = {"loaders": [("django.template.loaders.locmem.Loader", templates)]}
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "APP_DIRS": False, "OPTIONS": options}]


@pytest.mark.parametrize("revision", [SESSION, STATELESS])
def test_a_client_finds_the_view_through_the_tool_and_reads_it(declare, http, revision):
    page = {"csp": {"resourceDomains": ["https://cdn.example"]}, "prefersBorder": False}
    meta = {"ui": {"visibility": ["model"], **page}, "own": 1}
    declare(stock, name="stock/é", ui="stock.html", meta=meta)
    client = http.but(capabilities=SHOWS_VIEWS).on(revision)
    uri = "ui://mcp-tools/stock%2F%C3%A9"
    told = {"ui": {"visibility": ["model"], "resourceUri": uri}, "own": 1}
    assert client.tools()["stock/é"]["_meta"] == told
    (view,) = client.result("resources/read", {"uri": uri})["contents"]
    assert (view["uri"], view["mimeType"], view["_meta"]) == (uri, TYPE, {"ui": page})
    assert view["text"].startswith("<script>") and "<p>clerk@example.com: 7" in view["text"]


def test_a_server_with_no_resources_says_that_views_can_be_read(mcp):
    assert "resources" not in mcp.request("server/discover")["capabilities"]
    mcp.capabilities = SHOWS_VIEWS
    offered = mcp.request("server/discover")["capabilities"]
    assert (
        "resources" in offered
        and SHOWS_VIEWS["extensions"].items() <= offered["extensions"].items()
    )


@pytest.mark.parametrize(
    ("revision", "offer"),
    [
        (STATELESS, None),
        (STATELESS, {"mimeTypes": ["text/uri-list"]}),
        (STATELESS, {"mimeTypes": 1}),
        (OLDEST, {"mimeTypes": [TYPE]}),
    ],
)
def test_any_other_client_sees_an_ordinary_tool(registry, mcp, revision, offer):
    registry.tool(stock, name="plain")
    registry.tool(stock, ui="stock.html", meta={"ui": {"prefersBorder": True}})
    mcp.revision, mcp.capabilities = revision, {"extensions": {"io.modelcontextprotocol/ui": offer}}
    plain, with_view = mcp.request("tools/list")["tools"]
    assert with_view == {**plain, "name": "stock"}
    assert mcp.call_tool("stock") == mcp.call_tool("plain")
    assert mcp.request("resources/list")["resources"] == []


def test_a_view_is_read_only_by_those_who_may_use_its_tool(registry, boss, clerk):
    registry.tool(stock, ui="stock.html", permission="desk.view_note")
    registry.tool(stock, name="plain")

    def read(user, uri=URI, **limits):
        token = AccessToken.objects.issue(user, **limits)[0]
        try:
            return bool(MCPClient(registry=registry, auth=token).read_resource(uri))
        except MCPError as error:
            assert error.message.startswith("Resource not found")
            return False

    assert read(boss) and read(boss, tools=["test:stock"])
    assert not read(clerk)
    assert not read(boss, tools=["test:plain"]) and not read(boss, read_only=True)
    assert not read(boss, "ui://mcp-tools/plain") and not read(boss, "ui://mcp-tools/none")
    ToolSetting.objects.create(registry="test", name="stock", enabled=False)
    assert not read(boss)


def test_a_tool_with_a_view_is_listed_beside_search_for_a_client_that_shows_it(clerk):
    (registry := Registry("searched", listing="search")).tool(stock, ui="stock.html")
    for capabilities, is_listed in [(SHOWS_VIEWS, True), ({}, False)]:
        tools = MCPClient(clerk, registry=registry, capabilities=capabilities).list_tools()
        assert ("stock" in [each.name for each in tools]) is is_listed


@pytest.mark.parametrize("listing", ["all", "search"])
def test_a_tool_for_views_alone_is_offered_to_no_model(clerk, listing):
    (registry := Registry("served", listing=listing)).tool(
        stock, meta={"ui": {"visibility": ["app"]}}
    )
    client = MCPClient(clerk, registry=registry)
    assert "stock" not in str(client.list_tools())
    client.capabilities = SHOWS_VIEWS
    assert "stock" in [each.name for each in client.list_tools()]
    if listing == "search":
        assert "stock" not in str(client.call_tool("search_tools", query="stock"))


@pytest.mark.parametrize("template", ["missing.html", "broken.html"])
def test_a_template_that_cannot_be_loaded_fails_the_checks(declare, template):
    declare(stock, ui=template)
    assert [each.id for each in check_tools() if "view of" in each.msg] == ["mcp_tools.E030"]


def test_ui_takes_only_a_name(registry):
    with pytest.raises(DeclarationError, match="name of a template"):
        registry.tool(stock, ui=True)
