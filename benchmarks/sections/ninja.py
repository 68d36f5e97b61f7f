"""What an operation of a django-ninja API costs as a tool, against its own URL."""

import asyncio
import json
import statistics
import sys
from collections import defaultdict

from benchmarks import report
from benchmarks.options import Options
from benchmarks.processes import Server, serve, uvicorn
from benchmarks.sites import ROUTER, open_site
from benchmarks.wire import Client, expect
from benchmarks.workload import PRODUCTS, ROWS

URL, TOOL, REQUESTS = "Its URL, with a session", "Its tool", 100


def run(options: Options) -> None:
    rounds = 3 if options.quick else 15
    with open_site(sys.executable) as site:
        env = site.env({"THROTTLE": None}, module="benchmarks.host.ninja_api.settings")
        with serve(site.python, uvicorn(ROUTER), env) as server:
            seconds = asyncio.run(_measure(server, site.token, rounds))
    report.heading("django-ninja")
    report.paragraph(
        f"A page of {ROWS} rows, one request at a time, on PostgreSQL, under uvicorn and "
        "`MCPRouter`, with default settings but for THROTTLE. CPU time is the server process's, "
        f"and is the median of {rounds} rounds in which the rows take turns."
    )
    report.table(
        ["Asked through", "CPU (ms)", "Against the URL"],
        [[name, f"{cpu * 1e3:.2f}", f"{cpu / seconds[URL]:.2f}"] for name, cpu in seconds.items()],
    )


async def _measure(server: Server, token: str, rounds: int) -> dict[str, float]:
    client = await Client(server.port, token).connect()

    async def visit() -> object:
        return json.loads(await client.browse(f"/api/products?limit={ROWS}"))["items"]

    async def call() -> object:
        return (await client.call("page_products", limit=ROWS))["items"]

    samples = defaultdict[str, list[float]](list)
    for _ in range(rounds + 1):  # The first is a warm-up.
        for name, ask in {URL: visit, TOOL: call}.items():
            before = server.cpu_seconds()
            for _ in range(REQUESTS):
                expect(await ask(), PRODUCTS[:ROWS])
            samples[name].append((server.cpu_seconds() - before) / REQUESTS)
    client.close()
    return {name: statistics.median(each[1:]) for name, each in samples.items()}
