"""What a question about the demo shop costs through query_data, beside paging and the ORM.

Each measurement runs in a process of its own, as `python -m benchmarks.sections.questions WORK`.
"""

import http.client
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Any

from benchmarks import ROOT, report
from benchmarks.options import Options
from benchmarks.processes import Server, serve, uvicorn
from benchmarks.report import BYTES_PER_TOKEN
from tests.support.services import Postgres

ORDERS, AT_ONCE = 5_000, 10

QUESTIONS = {
    "Revenue by month": """
        SELECT substr(placed_at, 1, 7) AS month, sum(total) FROM shop_order
        WHERE status <> 'refunded' GROUP BY 1""",
    "Customers with over three orders, and none for six months": """
        SELECT customer, count(*), date(max(placed_at)) FROM shop_order GROUP BY customer_id
        HAVING count(*) > 3 AND max(placed_at) < date('now', '-6 months')""",
    "Last month's top five products": """
        SELECT l.product, sum(l.quantity) FROM shop_order__lines l
        JOIN shop_order o ON o.id = l.order_id
        WHERE substr(o.placed_at, 1, 7) = strftime('%Y-%m', 'now', 'start of month', '-1 month')
        GROUP BY 1 ORDER BY 2 DESC LIMIT 5""",
}
# For each table: three stored columns, a question that reads them, and the SQL that adds rows.
SCANS = {
    "shop_product": (
        ["name", "price", "stock"],
        "SELECT max(name), sum(price), sum(stock) FROM shop_product",
        """INSERT INTO shop_product (sku, name, category, price, stock)
           SELECT 'sku-' || i, 'Item ' || i, 'tea', i % 9000 / 100.0, i % 60 FROM n""",
    ),
    "shop_order": (
        ["customer_id", "status", "placed_at"],
        "SELECT status, max(customer_id), max(placed_at) FROM shop_order GROUP BY 1",
        """INSERT INTO shop_order (customer_id, status, placed_at)
           SELECT 1 + i % 5, 'paid', (SELECT max(placed_at) FROM shop_order) FROM n""",
    ),
}
ENDLESS = """WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)
             SELECT max(i), (SELECT max(name) FROM shop_product) FROM n"""


def run(options: Options) -> None:
    sizes = [100_000] if options.quick else [100_000, 1_000_000]
    report.heading("Questions")
    report.progress(f"Asking about {ORDERS:,} orders")
    with tempfile.TemporaryDirectory(prefix="mcp-benchmark-") as folder:
        rows = _in_new_process(folder, "ask")
    report.paragraph(
        f"The demo shop with {ORDERS:,} orders, on SQLite. A query's figures include one call of "
        f"describe_data. A token is {BYTES_PER_TOKEN} bytes of arguments or of a result's text. "
        "Paging uses the admin's own page size, with `only` and the list's filters."
    )
    report.table(["Question", "Way", "Calls", "Tokens", "CPU (s)"], rows)

    scans = []
    with tempfile.TemporaryDirectory(prefix="mcp-benchmark-") as folder, Postgres() as postgres:
        for name, url in {"SQLite": "", "PostgreSQL": postgres.url}.items():
            for size in sizes:
                report.progress(f"Reading {size:,} rows from {name}")
                _in_new_process(folder, "fill", size, url=url)
                scans += [[name, *row] for row in _in_new_process(folder, "scan", url=url)]
                if size == sizes[0] and not url:
                    crowd = _crowd(folder)
    report.paragraph(
        "Three stored columns, through query_data and through values_list().iterator(). CPU is "
        "that of the Django process, and the least of three runs, or of one for a million rows. "
        "Memory is the growth of its peak."
    )
    header = ["Database", "Table", "Rows", "Query (s)", "ORM (s)", "Ratio", "Memory (MB)"]
    report.table(header, scans)
    report.paragraph(
        f"{AT_ONCE} queries at once, of {sizes[0]:,} rows each, on one uvicorn worker."
    )
    report.table(["Measure", "Result"], crowd)


def _in_new_process(folder: str, *arguments: object, url: str = "") -> Any:
    env = {**os.environ, "DEMO_DATA": folder, "BENCHMARK_URL": url}
    command = [sys.executable, "-m", __name__, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=env, cwd=ROOT))


def _crowd(folder: str) -> list[list[str]]:
    """The sign-in page while the queries run, and the server's CPU after one is cancelled."""
    token = Path(folder, "credentials").read_text().split()[1]
    env = {**os.environ, "DEMO_DATA": folder, "DJANGO_SETTINGS_MODULE": "project.settings"}
    with serve(sys.executable, uvicorn("project.asgi:application"), env) as server:

        def ask(sql: str) -> bool:
            with closing(_send(server, token, sql)) as connection:
                if b'"rows"' not in (reply := connection.getresponse().read()):
                    report.progress(f"A query failed: {reply!r:.300}")
                return b'"rows"' in reply

        ask("SELECT 1 FROM shop_product LIMIT 1")
        idle = [_page_seconds(server) for _ in range(20)]
        with ThreadPoolExecutor(AT_ONCE) as threads:
            asked = [threads.submit(ask, SCANS["shop_order"][1]) for _ in range(AT_ONCE)]
            busy = [_page_seconds(server)]
            while not all(each.done() for each in asked):
                busy.append(_page_seconds(server))
        with closing(_send(server, token, ENDLESS)):
            time.sleep(3)
        time.sleep(0.5)
        before = server.cpu_seconds()
        time.sleep(2)
        after = server.cpu_seconds() - before
    return [
        ["Queries answered", str(sum(each.result() for each in asked))],
        ["A page, with none running (median, ms)", f"{statistics.median(idle) * 1e3:.0f}"],
        ["A page meanwhile (median, ms)", f"{statistics.median(busy) * 1e3:.0f}"],
        [f"The slowest of {len(busy)} pages (ms)", f"{max(busy) * 1e3:.0f}"],
        ["CPU in 2 s, after an endless query's client has left (ms)", f"{after * 1e3:.0f}"],
    ]


def _send(server: Server, token: str, sql: str) -> http.client.HTTPConnection:
    meta = {"protocolVersion": "2026-07-28", "clientCapabilities": {}}
    params: dict[str, Any] = {"name": "query_data", "arguments": {"sql": sql}}
    params["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
    headers = {
        "Authorization": f"Bearer {token}",
        "Accept": "application/json, text/event-stream",
        "Content-Type": "application/json",
        "MCP-Protocol-Version": "2026-07-28",
        "Mcp-Method": "tools/call",
        "Mcp-Name": "query_data",
    }
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/mcp", json.dumps(body), headers)
    return connection


def _page_seconds(server: Server) -> float:
    started = time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("GET", "/admin/login/")
        if (status := connection.getresponse().status) != 200:
            sys.exit(f"The sign-in page answered {status}.")
    return time.perf_counter() - started


# In the measuring process.


class _Agent:
    """Counts its calls and their tokens."""

    def __init__(self) -> None:
        from django.contrib.auth.models import User

        from mcp_tools.testing import MCPClient

        self._client, self.calls, self.size = MCPClient(User.objects.get(username="admin")), 0, 0

    def call(self, name: str, **arguments: Any) -> Any:
        result = self._client.request("tools/call", {"name": name, "arguments": arguments})
        text = result["content"][0]["text"]
        if result.get("isError"):
            sys.exit(text)
        self.calls += 1
        self.size += len(json.dumps(arguments)) + len(text.encode())
        return json.loads(text)

    def orders(self, **arguments: Any) -> Iterator[Any]:
        while arguments:
            page = self.call("list_shop_order", **arguments)
            yield from page["results"]
            arguments = page["next"]


def _ask() -> Iterator[list[str]]:
    from django.utils import timezone

    _prepare(ORDERS)
    last_month = timezone.now().replace(day=1) - timedelta(days=1)
    by_paging: list[Callable[[_Agent], object]] = [
        lambda agent: list(agent.orders(only=["placed_at", "status", "total"])),
        lambda agent: list(agent.orders(only=["customer", "placed_at"])),
        lambda agent: [
            agent.call("view_shop_order", **row, only=["lines.product", "lines.quantity"])
            for row in agent.orders(placed_at=f"{last_month:%Y-%m}", only=["id"])
        ],
    ]
    _Agent().call("describe_data")  # Each tool is described on its first use.
    for (question, sql), paging in zip(QUESTIONS.items(), by_paging, strict=True):

        def by_query(agent: _Agent, sql: str = " ".join(sql.split())) -> None:
            agent.call("describe_data")
            if not agent.call("query_data", sql=sql)["rows"]:
                sys.exit(f"There is no answer to: {sql}")

        for way, work in {"Query": by_query, "Paging": paging}.items():
            agent, started = _Agent(), time.process_time()
            work(agent)
            seconds, tokens = time.process_time() - started, agent.size // BYTES_PER_TOKEN
            yield [question, way, str(agent.calls), f"{tokens:,}", f"{seconds:.2f}"]


def _fill(size: str) -> Iterator[list[str]]:
    from django.db import connection

    _prepare(60)
    with connection.cursor() as cursor:
        for table, (_, _, insert) in SCANS.items():
            cursor.execute(f"SELECT count(*) + 1 FROM {table}")
            first = cursor.fetchone()[0]
            numbers = f"SELECT {first} UNION ALL SELECT i + 1 FROM n WHERE i < {int(size)}"
            cursor.execute(f"WITH RECURSIVE n(i) AS ({numbers}) {insert}")
        cursor.execute("ANALYZE")
    yield from ()


def _scan() -> Iterator[list[str]]:
    from mcp_tools.sources import lists, sql
    from project.shop.models import Order, Product

    lists.MAX_LOADING = sql.MAX_SECONDS = 3600  # They go by the clock, and the machine may be busy.
    agent = _Agent()
    agent.call("describe_data")
    for model in (Product, Order):
        columns, text, _ = SCANS[table := model._meta.db_table]
        rows = model.objects.order_by().values_list(*columns)
        runs = 3 if rows.count() < 500_000 else 1
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts afresh.
        before = _peak_kb()
        ours = _least_cpu(lambda text=text: agent.call("query_data", sql=text), runs)
        grown = (_peak_kb() - before) / 1024
        orm = _least_cpu(lambda rows=rows: sum(1 for _ in rows.iterator()), runs)
        figures = [f"{ours:.2f}", f"{orm:.2f}", f"{ours / orm:.1f}", f"{grown:.0f}"]
        yield [table, f"{rows.count():,}", *figures]


def _least_cpu(work: Callable[..., object], runs: int) -> float:
    def once() -> float:
        started = time.process_time()
        work()
        return time.process_time() - started

    return min(once() for _ in range(runs))


def _peak_kb() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def _prepare(orders: int) -> None:
    from django.core.management import call_command

    call_command("migrate", verbosity=0)
    call_command("prepare_demo", orders=orders, stdout=io.StringIO())


def _main(work: str, *arguments: str) -> None:
    import dj_database_url
    import django
    from django.conf import settings

    os.environ["DJANGO_SETTINGS_MODULE"] = "project.settings"
    settings.DEBUG = False
    if url := os.environ["BENCHMARK_URL"]:
        settings.DATABASES["default"] = dict(dj_database_url.parse(url))
    django.setup()
    works: dict[str, Callable[..., Iterator[list[str]]]] = {
        "ask": _ask,
        "fill": _fill,
        "scan": _scan,
    }
    print(json.dumps(list(works[work](*arguments))))


if __name__ == "__main__":
    _main(*sys.argv[1:])
