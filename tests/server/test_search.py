"""The search listing: what is listed, found, described and run."""

import json
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Literal

import pytest
from django.core import checks
from django.utils import translation
from django.utils.translation import gettext_lazy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import Field, SecretStr

import mcp_tools
from mcp_tools import Context, Hint, Registry
from mcp_tools.declarations.functions import Function
from mcp_tools.declarations.tools import Tool
from mcp_tools.exceptions import DeclarationError
from mcp_tools.models import AccessToken, ToolCall, ToolSetting
from mcp_tools.protocol.revisions import LATEST, REVISIONS
from mcp_tools.testing import MCPClient, MCPError
from tests.support.http import OLDEST, text_of

OWN = ["search_tools", "describe_tool", "call_read_tool", "call_write_tool"]


class Lazy:
    is_async = is_built = has_own_request = is_from_site = False
    is_lazy = True

    def __init__(self, summary):
        self.summary = self.location = summary

    @cached_property
    def contract(self):
        self.is_built = True
        return Function(lambda: "ran").contract

    def is_plainly_sound(self):
        return True


def add(registry, name, summary="Does it.", **options):
    registry.add_tool(Tool(handler=Lazy(summary), name=name, **options))


@pytest.fixture
def registry():
    registry = Registry("test", listing="search")
    for model, words in (("order", "order"), ("orderline", "order line"), ("lamp", "lamp")):
        add(registry, f"list_{model}", f"List {words}s.", annotations=Hint.READ_ONLY)
        add(registry, f"retrieve_{model}", f"Get one {words}.", annotations=Hint.READ_ONLY)
        for action in ("create", "update", "destroy"):
            add(registry, f"{action}_{model}", f"{action} one {words}.")
    return registry


def value(client, tool, /, **arguments):
    result = client.call_tool(tool, arguments)
    assert not result.is_error, text_of(result)
    return json.loads(text_of(result))


def failure(client, tool, /, **arguments):
    result = client.call_tool(tool, arguments)
    assert result.is_error
    return text_of(result)


def found(client, query, **arguments):
    tools = value(client, "search_tools", query=query, **arguments)["tools"]
    return [tool["name"] for tool in tools]


def listed(client):
    return [tool.name for tool in client.list_tools()]


def rows():
    return list(ToolCall.objects.order_by("pk").values_list("tool", "outcome"))


def test_the_setting_and_the_registry_choose_the_listing(configure, clerk):
    plain, full = (
        MCPClient(clerk, registry=each) for each in (Registry("a"), Registry("b", listing="all"))
    )
    with pytest.raises(MCPError, match="Unknown tool"):
        plain.call_tool("search_tools", query="orders")
    configure(LISTING="search")
    assert (listed(plain), listed(full)) == (OWN, [])
    with pytest.raises(DeclarationError, match="'all' or 'search'"):
        Registry("c", listing="serach")


@pytest.mark.parametrize("revision", REVISIONS)
def test_pinned_tools_are_listed_and_staff_have_the_last_word(registry, clerk, revision):
    client = MCPClient(clerk, revision, registry=registry)
    add(registry, "ring", pinned=True)
    add(registry, "forbidden", pinned=True, permission="desk.view_note")
    assert listed(client) == [*OWN, "ring"]
    ToolSetting.objects.create(registry="test", name="ring", pinned=False)
    ToolSetting.objects.create(registry="test", name="list_lamp", pinned=True)
    assert listed(client) == [*OWN, "list_lamp"]
    assert text_of(client.call_tool("ring")) == "ran"


@pytest.mark.parametrize(
    "query, best",
    [
        ("remove an order", "destroy_order"),
        ("Rename the lamp in order 7", "update_lamp"),
        ("new order lines", "create_orderline"),
        ("which lamps are there?", "list_lamp"),
        ("lamps", "list_lamp"),
        ("ＬÁＭＰ details", "retrieve_lamp"),
        ("destroyLamp", "destroy_lamp"),
        (" retrieve_order ", "retrieve_order"),
        ("在庫", "stock"),
    ],
)
def test_the_best_match_comes_first(mcp, registry, query, best):
    add(registry, "stock", "商品の在庫を数える")
    assert found(mcp, query)[0] == best


@pytest.mark.parametrize(
    "query, best",
    [
        ("list shelves", "get_shelf_list"),
        ("add a shelf", "post_shelf_list"),
        ("rename a shelf", "patch_shelf_detail"),
    ],
)
def test_a_tool_that_is_named_by_its_http_method_is_found(mcp, registry, query, best):
    for name in ("delete_shelf_detail", "post_shelf_list", "get_shelf_list", "patch_shelf_detail"):
        add(registry, name, "Shelves.")
    assert found(mcp, query)[0] == best


def test_a_search_is_bounded_and_may_find_nothing(mcp, registry):
    add(registry, "ramble", "word " * 500)
    assert value(mcp, "search_tools", query="list lamps", limit=1) == {
        "tools": [{"name": "list_lamp", "description": "List lamps.", "read_only": True}]
    }
    assert value(mcp, "search_tools", query="ramble")["tools"][0]["description"].endswith("…")
    assert found(mcp, "zebra") == found(mcp, "?!") == []
    assert "500 characters" in failure(mcp, "search_tools", query="a " * 251)
    assert "25" in failure(mcp, "search_tools", query="order", limit=26)


SYNTAX = ['"', "'", "*", "(", ")", "^", "-", "name:", "{", "\0", " AND ", " NOT ", "NEAR(", "of "]


@given(st.lists(st.sampled_from(SYNTAX) | st.text(max_size=5), max_size=8))
@settings(suppress_health_check=list(HealthCheck), max_examples=60)
def test_any_text_is_just_words(mcp, parts):
    assert "list_lamp" in found(mcp, "".join(parts) + " lamp", limit=25)
    found(mcp, "".join(parts) + " ")


def test_search_follows_staff_new_tools_and_the_language(mcp, registry):
    assert found(mcp, "lantern") == found(mcp, "wick") == []
    ToolSetting.objects.create(registry="test", name="list_lamp", title="Lanterns")
    ToolSetting.objects.create(registry="test", name="update_lamp", guidance="Trims a wick.")
    assert (found(mcp, "lantern"), found(mcp, "wicks")) == (["list_lamp"], ["update_lamp"])
    add(registry, "reset", description=gettext_lazy("Password"))
    assert (found(mcp, "password"), found(mcp, "passwort")) == (["reset"], [])
    with translation.override("de"):
        assert found(mcp, "passwort") == ["reset"]


def test_only_what_is_asked_for_is_built_or_put_to_the_gate(mcp, registry):
    asked = []
    for number in range(50):
        add(registry, f"list_shelf_{'s' * number}x", permission=lambda ctx: not asked.append(1))
    assert len(found(mcp, "shelf", limit=3)) == len(asked) == 3
    mcp.list_tools()
    value(mcp, "describe_tool", name="list_lamp")
    assert [name for name, tool in registry.tools.items() if tool.handler.is_built] == ["list_lamp"]


@pytest.mark.parametrize(
    "options",
    [{"enabled": False}, {"permission": "desk.view_note"}, {"min_revision": LATEST.name}],
)
def test_a_hidden_tool_passes_for_a_missing_one(registry, clerk, options):
    client = MCPClient(clerk, OLDEST, registry=registry)

    def everything():
        refusals = [failure(client, tool, name="open_vault") for tool in OWN[1:]]
        return client.list_tools(), found(client, "open_vault"), refusals

    missing = everything()
    add(registry, "open_vault", **options)
    assert everything() == missing
    assert rows()[-3:-1] == [("open_vault", "denied")] * 2


def test_a_limited_token_searches_its_own_tools(registry, clerk):
    token, _ = AccessToken.objects.issue(clerk, tools=["test:list_lamp"])
    client = MCPClient(auth=token, registry=registry)
    assert client.list_tools()[0].description.endswith("words: lamp")
    assert found(client, "list lamps and orders") == ["list_lamp"]
    assert text_of(client.call_tool("call_read_tool", name="list_lamp")) == "ran"


def test_the_outline_stays_short_and_says_that_there_is_more(mcp, registry):
    assert mcp.list_tools()[0].description.endswith("words: lamp order orderline")
    for number in range(500):
        add(registry, f"list_thing{number}")
    description = mcp.list_tools()[0].description
    assert len(description) <= 2048 and description.endswith("(and more)") and "lamp" in description


def test_a_small_tool_is_described_by_its_own_schema(mcp, registry):
    @registry.tool(pinned=True)
    def paint(colour: Literal["red", "blue"], coats: int = 1):
        """Paint it."""

    ToolSetting.objects.create(registry="test", name="paint", guidance="Ask first.")
    assert value(mcp, "describe_tool", name="paint") == {
        "name": "paint",
        "description": "Paint it.\n\nAsk first.",
        "read_only": False,
        "inputSchema": mcp.list_tools()[-1].input_schema,
    }


def test_a_large_tool_is_folded_and_nothing_is_out_of_reach(mcp, registry):
    text, zones = {"type": "string"}, [f"zone{number}" for number in range(400)]
    fields = {
        "zone": {"type": "array", "items": {"enum": zones}, "description": "Where."},
        "state": {"enum": ["on", "off"], "default": "on"},
        "tree": {"$ref": "#/$defs/Tree"},
        "price__gte": {"type": ["null", "number"]},
    }
    for name in ("name", "city"):
        fields |= {name: text, f"{name}__iexact": text, f"{name}__isnull": {"type": "boolean"}}
    trees = {"Tree": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}}
    schema = {"type": "object", "properties": fields, "required": ["name"], "$defs": trees}
    registry.tool(lambda **arguments: None, name="big", input_schema=schema)

    described = value(mcp, "describe_tool", name="big")
    assert described["arguments"].pop("tree").endswith("[]")
    assert described["arguments"] == {
        "zone": "<400 choices>[]. Where.",
        "state": "'on'|'off' = \"on\"",
        "price__gte": "number|null",
        "name": "string",
        "city": "string",
    }
    assert described["required"] == ["name"]
    assert described["lookups"]["families"] == [
        {"arguments": "name, city", "suffixes": "iexact, isnull (boolean)"}
    ]
    assert value(mcp, "describe_tool", name="big", argument="zone")["schema"] == fields["zone"]
    assert value(mcp, "describe_tool", name="big", argument="tree")["$defs"] == trees
    assert "Valid ones: zone" in failure(mcp, "describe_tool", name="big", argument="zoen")


def test_notes_give_way_before_names_do(mcp, registry):
    fields = {f"field{n}": {"type": "string", "description": "word " * 50} for n in range(200)}
    schema = {"type": "object", "properties": fields}
    registry.tool(lambda **arguments: None, name="wide", input_schema=schema)
    assert value(mcp, "describe_tool", name="wide")["arguments"] == dict.fromkeys(fields, "string")


def test_a_call_is_that_of_the_tool_itself(mcp, registry):
    @registry.tool(throttle="2/min", confirm=True)
    def pay(code: SecretStr, ctx: Context):
        ctx.progress(1)
        return code.get_secret_value()

    mcp.answers = [True, True]
    for arguments in ({"code": "hunter2"}, '{"code": "hunter2"}'):
        result = mcp.call_tool("call_write_tool", name="pay", arguments=arguments)
        assert (text_of(result), len(mcp.questions), len(mcp.progress)) == ("hunter2", 1, 1)
    assert rows() == [("pay", "ok")] * 2
    assert "limit" in failure(mcp, "pay", code="hunter2")
    assert "Valid ones: name, arguments" in failure(mcp, OWN[3], name="pay", code="hunter2")
    assert "hunter2" not in str(list(ToolCall.objects.values()))


def test_call_read_tool_runs_nothing_that_may_write(mcp):
    ToolSetting.objects.create(registry="test", name="destroy_lamp", read_only=True)
    ToolSetting.objects.create(registry="test", name="list_lamp", read_only=False)
    for name in ("destroy_lamp", "list_lamp"):
        assert "Use call_write_tool" in failure(mcp, "call_read_tool", name=name)
    assert rows() == [("destroy_lamp", "denied"), ("list_lamp", "denied")]
    inner = {"name": "destroy_lamp"}
    assert "Unknown tool" in failure(mcp, "call_read_tool", name="call_write_tool", arguments=inner)
    assert value(mcp, "call_read_tool", name="describe_tool", arguments=inner)["read_only"] is False


def test_a_projects_own_tool_keeps_its_name(mcp, registry):
    add(registry, "search_tools", "Search the shed's tools.")
    assert listed(mcp) == ["mcp_search_tools", *OWN[1:]]
    assert "mcp_search_tools" in mcp.list_tools()[1].description
    assert value(mcp, "mcp_search_tools", query="shed")["tools"][0]["name"] == "search_tools"
    assert text_of(mcp.call_tool("search_tools")) == "ran"


@pytest.fixture
def searching(configure, declare, http):
    mcp_tools.registry.tools.clear()
    configure(LISTING="search")
    return http


def test_a_call_that_needs_approval_waits_for_it(searching, declare, clerk, boss):
    declare(lambda: "paid", name="pay", approval=True, permission=lambda ctx: ctx.user == clerk)
    client = MCPClient(clerk)
    assert (listed(client), listed(MCPClient(boss))) == ([*OWN, "check_call", "cancel_call"], OWN)
    call = {"call_id": value(client, "call_write_tool", name="pay")["call_id"]}
    assert "not read-only" in failure(client, OWN[2], name="cancel_call", arguments=call)
    status = value(client, "call_read_tool", name="check_call", arguments=call)["status"]
    assert status == "awaiting_approval"
    MCPClient(boss).approve(call["call_id"])
    assert text_of(client.finish(call["call_id"])) == "paid"


def test_arguments_arrive_as_they_do_by_name(searching, declare):
    @declare
    async def echo(amount: Decimal, word: str, blank: str | None = "x"):
        return f"{amount} {word!r} {blank!r}"

    arguments = '{"amount": 0.12345678901234567890123, "word": "null", "blank": ""}'
    call = {"name": "call_write_tool", "arguments": {"name": "echo", "arguments": "?"}}
    body = json.dumps(searching.envelope("tools/call", call))
    headers = {"Mcp-Method": "tools/call", "Mcp-Name": "call_write_tool"}
    for sent in (arguments, json.dumps(arguments)):
        result = searching.post(body.replace('"?"', sent).encode(), headers).final["result"]
        assert text_of(result) == "0.12345678901234567890123 'null' ''"


def test_an_answer_is_for_one_tool_only(searching, declare):
    for name in ("wash", "burn"):
        declare(lambda: "ran", name=name, confirm=True)
    asked = searching.call("call_write_tool", name="wash")
    answer = {
        "requestState": asked["requestState"],
        "inputResponses": {key: {"action": "accept"} for key in asked["inputRequests"]},
    }
    washed, burnt = (
        searching.send("tools/call", {"name": OWN[3], "arguments": {"name": name}, **answer}).final
        for name in ("wash", "burn")
    )
    assert text_of(washed["result"]) == "ran"
    assert "other arguments" in burnt["error"]["message"]


def test_a_tool_with_mirrored_headers_is_listed_and_still_needs_them(searching, declare):
    @declare
    def route(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
        return region

    assert "route" in searching.tools()
    call = {"name": OWN[3], "arguments": {"name": "route", "arguments": {"region": "eu"}}}
    assert "header is missing" in searching.send("tools/call", call).final["error"]["message"]
    reply = searching.send("tools/call", call, {"Mcp-Param-Region": "eu"})
    assert text_of(reply.final["result"]) == "eu"


def test_a_long_list_is_warned_of(monkeypatch, configure):
    def warnings(**options):
        messages = checks.run_checks(tags=["mcp_tools"], **options)
        return [each.msg for each in messages if each.id == "mcp_tools.W016"]

    monkeypatch.setattr(registry := mcp_tools.registry, "tools", {})
    for number in range(100):
        add(registry, f"tool_{number}", description="word " * 250)
    add(registry, "off", enabled=False)
    assert warnings() == [] and not any(tool.handler.is_built for tool in registry.tools.values())
    (deployed,) = warnings(include_deployment_checks=True)
    assert "over 25,000 tokens" in deployed
    add(registry, "one_more")
    (counted,) = warnings(include_deployment_checks=True)
    assert "101 tools" in counted and not registry.tools["one_more"].handler.is_built
    registry.tools = {}
    mcp_tools.tool(lambda: None, name="wordy", description="word " * 25_000)
    assert warnings() == [deployed]
    configure(LISTING="search")
    assert warnings(include_deployment_checks=True) == []


@pytest.mark.parametrize(
    "query, name",
    [
        ("휴가", "leave"),
        ("휴가는", "leave"),
        ("신청", "leave"),
        ("책을", "book"),
        ("책", "book"),
        ("PDF를", "report"),
    ],
)
def test_a_korean_word_is_found_under_any_ending(registry, mcp, query, name):
    described = {
        "leave": "휴가신청을 승인합니다.",
        "book": "책이 가게에 있습니다.",
        "report": "PDF로 냅니다.",
    }
    for each, words in described.items():
        add(registry, each, words)
    assert found(mcp, query) == [name]
