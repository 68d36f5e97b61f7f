"""Requests that check their own responses. A wrong one ends the run."""

import json
import random
import re
from collections.abc import Awaitable, Callable

from benchmarks.wire import Client, expect, result_of
from benchmarks.workload import PRODUCTS, ROWS, catalog_names

Operation = Callable[[Client], Awaitable[None]]


async def add(client: Client, tool: str = "add") -> None:
    a, b = random.getrandbits(20), random.getrandbits(20)
    expect(await client.call(tool, a=a, b=b), a + b)


async def list_products(client: Client) -> None:
    expect(await client.call("list_products", limit=ROWS), {"products": PRODUCTS[:ROWS]})


async def call_viewset(client: Client) -> None:
    expect((await client.call("browse_products"))["results"], PRODUCTS[:ROWS])


async def visit_viewset(client: Client) -> None:
    expect(json.loads(await client.get("/api/products/"))["results"], PRODUCTS[:ROWS])


async def call_changelist(client: Client) -> None:
    expect((await client.call("list_host_product"))["results"], PRODUCTS[:ROWS])


async def visit_changelist(client: Client) -> None:
    page = (await client.get("/backoffice/host/product/", accept="text/html")).decode()
    names = re.findall(r'<td class="field-name">([^<]*)', page)
    expect(names, [product["name"] for product in PRODUCTS[:ROWS]])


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
