"""What changing many rows through the admin costs, one call at a time and in a batch."""

import asyncio
import itertools
import statistics
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable

from benchmarks import report
from benchmarks.options import Options
from benchmarks.processes import Server, serve, uvicorn
from benchmarks.report import BYTES_PER_TOKEN
from benchmarks.sites import ROUTER, Site, open_site
from benchmarks.wire import JSON, Client, expect, value_of

CHANGE, FEW, MANY = "change_pricing_article", 200, 2_000
SINGLY, AS_ONE, AS_ONE_LARGE = f"{FEW} calls", f"A batch of {FEW}", f"A batch of {MANY:,}"
BY_SKU = f"A batch of {FEW} by SKU, with `sql`"

_INSERT_ARTICLES = """
INSERT INTO pricing_article (id, sku, name, price)
SELECT n, 'SKU-' || n, 'Article ' || n, 1 FROM generate_series(1, %s) AS n
"""
_COUNT_UNFINISHED = "SELECT count(*) FROM mcp_tools_storedcall WHERE status ~ 'queued|running'"


def run(options: Options) -> None:
    rounds = 1 if options.quick else 3
    with open_site(sys.executable) as site:
        env = site.env({"THROTTLE": None}, module="benchmarks.host.pricing.settings")
        site.run("django", "migrate", "--run-syncdb", env=env)
        site.database.execute(_INSERT_ARTICLES, [MANY])
        site.database.execute("UPDATE auth_user SET is_superuser = true")
        with serve(site.python, uvicorn(ROUTER), env) as server:
            seconds, sizes = asyncio.run(_measure(site, server, rounds))
    report.heading("Batches")
    report.paragraph(
        "Each row changes prices through a `ModelAdmin`, on PostgreSQL, under uvicorn and "
        "`MCPRouter`, with default settings but for THROTTLE. CPU time is the server process's, "
        f"without the database's, and is the median of {rounds} rounds in which the rows take "
        f"turns. A token is counted as {BYTES_PER_TOKEN} bytes of the results' text."
    )
    report.table(
        ["Changes", "CPU (s)", f"Against {SINGLY}", "Results (tokens)"],
        [
            [name, f"{cpu:.2f}", f"{cpu / seconds[SINGLY]:.2f}", f"{sizes[name]:,}"]
            for name, cpu in seconds.items()
        ],
    )
    growth = seconds[AS_ONE_LARGE] / seconds[AS_ONE]
    report.paragraph(f"{AS_ONE_LARGE} takes {growth:.1f} times the CPU of one of {FEW}.")


async def _measure(
    site: Site, server: Server, rounds: int
) -> tuple[dict[str, float], dict[str, int]]:
    client, prices = await Client(server.port, site.token).connect(), itertools.count(2)

    async def call(tool: str, **arguments: object) -> JSON:
        result = await client.request("tools/call", {"name": tool, "arguments": arguments})
        if (status := value_of(result)).get("status") != "working":
            return result
        # Not with check_call, whose cost grows with the time that a busy machine takes.
        while site.value(_COUNT_UNFINISHED):
            await asyncio.sleep(0.5)
        client.close()  # The server has closed a connection that was idle for so long.
        await client.connect()
        return await call("check_call", call_id=status["call_id"])

    async def singly(ids: range, price: int) -> list[JSON]:
        return [await call(CHANGE, id=each, price=price) for each in ids]

    async def as_one(ids: range, price: int) -> list[JSON]:
        rows = [{"id": each, "price": price} for each in ids]
        return [await call("run_batch", name=CHANGE, rows=rows)]

    async def by_sku(ids: range, price: int) -> list[JSON]:
        sheet = ", ".join(f"('SKU-{each}', {price})" for each in ids)
        sql = (
            f"WITH sheet(sku, new) AS (VALUES {sheet}) "
            "SELECT id, new AS price FROM sheet LEFT JOIN pricing_article USING (sku)"
        )
        return [await call("run_batch", name=CHANGE, sql=sql)]

    ways: dict[str, tuple[Callable[[range, int], Awaitable[list[JSON]]], int]] = {
        SINGLY: (singly, FEW),
        AS_ONE: (as_one, FEW),
        BY_SKU: (by_sku, FEW),
        AS_ONE_LARGE: (as_one, MANY),
    }
    for change, _ in ways.values():  # So that no row pays for an import.
        await change(range(1, 21), next(prices))
    samples, sizes = defaultdict[str, list[float]](list), {}
    for _ in range(rounds):
        for name, (change, count) in ways.items():
            report.progress(name)
            price, before = next(prices), server.cpu_seconds()
            results = await change(range(1, count + 1), price)
            samples[name].append(server.cpu_seconds() - before)
            changed = "SELECT count(*) FROM pricing_article WHERE price = %s"
            expect(site.database.execute(changed, [price]).fetchone(), (count,))
            texts = (block["text"] for result in results for block in result["content"])
            sizes[name] = sum(map(len, texts)) // BYTES_PER_TOKEN
    client.close()
    return {name: statistics.median(each) for name, each in samples.items()}, sizes
