"""What open_page costs in tokens and CPU, beside the same URL over HTTP."""

import json
import statistics
import sys
from collections.abc import Iterator
from functools import partial

import uvloop

from benchmarks import report
from benchmarks.comparisons import DEFAULTS
from benchmarks.load import run_round
from benchmarks.options import Options
from benchmarks.processes import Server, serve, uvicorn
from benchmarks.sites import ROUTER, VIEW, open_site
from benchmarks.wire import Client, WrongResponse, expect
from benchmarks.workload import PRODUCTS, ROWS

SETTINGS = "benchmarks.host.shopfront.settings"
KILOBYTES = [250, 500, 1_000, 2_000, 4_000]
TOO_MANY = 5_100

_first = PRODUCTS[0]
PAGES = {  # Each with its path, and words that it must have.
    f"A list of {ROWS} rows, with a search": ("/products/", _first["name"]),
    "One row": (f"/products/{_first['id']}/", "in stock"),
    "A form to add one": ("/products/add/", "A new product"),
    "A form to edit one": (f"/products/{_first['id']}/edit/", _first["name"]),
    "A form to delete one": (f"/products/{_first['id']}/delete/", "Delete"),
}


def run(options: Options) -> None:
    rounds = 2 if options.quick else 9
    with open_site(sys.executable) as site:
        env = site.env(DEFAULTS, module=SETTINGS)
        profile = options.profile and options.profile / "pages-router.prof"
        with (
            serve(site.python, uvicorn(ROUTER), env, profile) as ours,
            serve(site.python, uvicorn(VIEW), env) as plain,
        ):
            report.heading("Pages")
            report.paragraph(
                "Django's generic views, through open_page and from a signed-in browser, under the "
                f"same load as the other servers. Each time is CPU, the median of {rounds} rounds."
            )
            report.table(
                ["Page", "Tokens", "open_page (ms)", "Its URL (ms)", "Ratio"],
                _compare(ours, plain, site.token, rounds),
            )
            report.table(
                ["A table of (KB)", "CPU (ms)", "For each KB (µs)"],
                uvloop.run(_grow(ours, site.token)),
            )


def _compare(ours: Server, plain: Server, token: str, rounds: int) -> Iterator[list[str]]:
    sizes: dict[str, int] = {}

    async def call(path: str, words: str, client: Client) -> None:
        page = await client.call("open_page", path=path)
        expect(words in page["text"], True)
        sizes[path] = len(json.dumps(page, separators=(",", ":"))) // report.BYTES_PER_TOKEN

    async def visit(path: str, words: str, client: Client) -> None:
        expect(words in await client.browse(path), True)

    ratios = []
    for label, (path, words) in PAGES.items():
        ways = [(ours, partial(call, path, str(words))), (plain, partial(visit, path, str(words)))]
        _, *turns = (
            [uvloop.run(run_round(server, work, 0.4, token)).cpu for server, work in ways]
            for _ in range(1 + rounds)
        )
        tool, url = (statistics.median(each) * 1e3 for each in zip(*turns, strict=True))
        ratios.append(tool / url)
        yield [label, f"{sizes[path]:,}", f"{tool:.1f}", f"{url:.1f}", f"{tool / url:.2f}"]
    tokens, ratio = statistics.median(sizes.values()), statistics.median(ratios)
    yield ["The median", f"{tokens:,.0f}", "", "", f"{ratio:.2f}"]


async def _grow(server: Server, token: str) -> list[list[str]]:
    client, rows = await Client(server.port, token).connect(), []
    for size in KILOBYTES:
        times = []
        for _ in range(3):
            before = server.cpu_seconds()
            page = await client.call("open_page", path=f"/long/{size}/")
            times.append(server.cpu_seconds() - before)
            expect("next" in page, True)
        seconds = statistics.median(times)
        rows.append([f"{size:,}", f"{seconds * 1e3:,.0f}", f"{seconds * 1e6 / size:,.0f}"])
    try:
        await client.call("open_page", path=f"/long/{TOO_MANY}/")
    except WrongResponse as error:
        expect("over the limit" in str(error), True)
        rows.append([f"{TOO_MANY:,}", "Refused", ""])
    client.close()
    return rows
