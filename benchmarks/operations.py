"""Requests that check their own responses. A wrong one ends the run."""

import itertools
import json
import random
import re
from collections.abc import Awaitable, Callable

from benchmarks.wire import Client, expect, result_of
from benchmarks.workload import PRODUCTS, ROWS, catalog_names

Operation = Callable[[Client], Awaitable[None]]

# In turn, so that no two connections change one row at once. The listed rows stay as they are.
_changed = itertools.cycle(PRODUCTS[ROWS:])
_stocks = itertools.count(1_000)


async def add(client: Client) -> None:
    a, b = random.getrandbits(20), random.getrandbits(20)
    expect(await client.call("add", a=a, b=b), a + b)


async def list_products(client: Client) -> None:
    expect(await client.call("list_products", limit=ROWS), {"products": PRODUCTS[:ROWS]})


async def call_viewset(client: Client) -> None:
    expect((await client.call("browse_products"))["results"], PRODUCTS[:ROWS])


async def visit_viewset(client: Client) -> None:
    expect(json.loads(await client.get("/api/products/"))["results"], PRODUCTS[:ROWS])


async def call_changelist(client: Client) -> None:
    expect((await client.call("list_host_product"))["results"], PRODUCTS[:ROWS])


async def visit_changelist(client: Client) -> None:
    page = await client.browse("/admin/host/product/")
    names = re.findall(r'<td class="field-name">([^<]*)', page)
    expect(names, [product["name"] for product in PRODUCTS[:ROWS]])


async def call_change(client: Client) -> None:
    pk, stock = next(_changed)["id"], next(_stocks)
    result = await client.call("change_host_product", id=pk, stock=stock)
    expect(str(stock) in json.dumps(result), True)


async def visit_change(client: Client) -> None:
    product = next(_changed)
    path = f"/admin/host/product/{product['id']}/change/"
    [csrf, *_] = re.findall(r'name="csrfmiddlewaretoken" value="(\w+)"', await client.browse(path))
    form = {"csrfmiddlewaretoken": csrf, "name": product["name"], "stock": next(_stocks)}
    expect("was changed successfully" in await client.browse(path, form), True)


class ListTools:
    def __init__(self, count: int) -> None:
        self._names = catalog_names(count)
        self._checked: bytes | None = None

    async def __call__(self, client: Client) -> None:
        # Parsing each list would make the client the bottleneck. So the id never changes, and a
        # body is right if it repeats, byte for byte, one that was parsed and found right.
        response = await client.send("tools/list", {}, request_id=1)
        body = await response.read()
        if response.status == 200 and body == self._checked:
            return
        tools = result_of(response.last_message(body), 1)["tools"]
        expect(sorted(tool["name"] for tool in tools), self._names)
        for tool in tools:
            expect(tool["inputSchema"]["properties"].keys(), {"query", "limit"})
        self._checked = body
