"""Call tools that write, with their changes recorded and not. Prints the figures as JSON."""

import json
import statistics
import sys
import time
import tracemalloc
from typing import Any

import django
from django.conf import settings
from django.db.models import F
from django.test import Client, override_settings

from mcp_tools import tool

REVISION = "2026-07-28"


def declare() -> None:
    from benchmarks.host.models import Product

    @tool
    def save_one() -> None:
        product = Product.objects.earliest("pk")
        product.stock += 1
        product.save()

    @tool
    def update_one() -> int:
        return Product.objects.filter(pk=1).update(stock=F("stock") + 1)

    @tool
    def update_all() -> int:
        return Product.objects.update(stock=F("stock") + 1)


def call(client: Client, name: str) -> None:
    meta = {
        "io.modelcontextprotocol/protocolVersion": REVISION,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
    headers = {"MCP-Protocol-Version": REVISION, "Mcp-Method": "tools/call", "Mcp-Name": name}
    body = {**message, "params": {"name": name, "_meta": meta}}
    answer = client.post("/mcp", body, "application/json", headers=headers).json()
    if "error" in answer or answer["result"].get("isError"):
        sys.exit(f"{name} answered {answer}.")


def recording(is_on: bool) -> override_settings:
    return override_settings(MCP_TOOLS={**settings.MCP_TOOLS, "RECORD_CHANGES": is_on})


def timings(client: Client, name: str, rounds: int) -> list[dict[str, float]]:
    """Seconds for each call, off and on. The rounds alternate, so that noise falls on both."""
    samples: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    for is_on in [False, True] * rounds:
        with recording(is_on):
            for _ in range(5):
                call(client, name)
            for _ in range(50):
                cpu, wall = time.process_time(), time.perf_counter()
                call(client, name)
                samples[is_on].append((time.process_time() - cpu, time.perf_counter() - wall))
    medians = (map(statistics.median, zip(*each, strict=True)) for each in samples.values())
    return [{"cpu": cpu, "wall": wall} for cpu, wall in medians]


def peak(client: Client, rows: int) -> dict[str, Any]:
    from benchmarks.host.models import Product
    from mcp_tools.models import Change, ToolCall

    missing = range(Product.objects.latest("pk").pk + 1, rows + 1)
    Product.objects.bulk_create((Product(n, f"Item {n}", 0) for n in missing), 5_000)
    tracemalloc.start()
    call(client, "update_all")
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    changes = Change.objects.filter(call=ToolCall.objects.latest("pk"))
    counts = list(changes.values_list("count", flat=True))
    listed, counted = counts.count(None), sum(filter(None, counts))
    return {"rows": rows, "bytes": size, "listed": listed, "counted": counted}


def main(token: str, rounds: int) -> None:
    declare()
    accept = "application/json, text/event-stream"
    client = Client(headers={"Authorization": f"Bearer {token}", "Accept": accept})
    times = {name: timings(client, name, rounds) for name in ("save_one", "update_one")}
    print(json.dumps({"times": times, "peaks": [peak(client, n) for n in (1_000, 100_000)]}))


if __name__ == "__main__":
    django.setup()
    main(sys.argv[1], int(sys.argv[2]))
