"""Whether clients that vanish leave anything behind."""

import asyncio
import statistics
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass

import uvloop

from benchmarks import operations, report, visitors
from benchmarks.operations import Operation
from benchmarks.options import Options
from benchmarks.processes import Server
from benchmarks.sites import ROUTER, VIEW, Site, open_site
from benchmarks.wire import SESSION, STATELESS, Client

ASK_TIMEOUT = 2
SETTINGS = {
    "ASK_TIMEOUT": ASK_TIMEOUT,
    "THROTTLE": "100000/s",
    # One user stands in for a crowd.
    "MAX_CALLS_PER_USER": None,
    "MAX_STREAMS_PER_USER": None,
}
MIX: dict[str, tuple[Operation, str]] = {
    "async calls": (operations.add, STATELESS),
    "sync calls": (operations.list_products, SESSION),
    "questions answered": (visitors.answer_question, SESSION),
    "gone mid-body": (visitors.vanish_mid_body, STATELESS),
    "gone while listening": (visitors.vanish_mid_listen, STATELESS),
    "gone mid-progress": (visitors.vanish_mid_progress, STATELESS),
    "gone mid-question": (visitors.vanish_mid_question, SESSION),
}
CLIENTS_OF_EACH = 2
PAUSE = 0.02
SAMPLES = 6
MAX_GROWTH = 0.02


@dataclass(frozen=True)
class Sample:
    when: str
    visits: int
    rss_kb: int
    threads: int
    tasks: int
    sockets: int
    connections: int
    questions: int

    @property
    def other_sockets(self) -> int:
        return self.sockets - self.connections


class Soak:
    def __init__(self, label: str, site: Site, server: Server) -> None:
        self.label, self._site, self._server = label, site, server
        self.visits: Counter[str] = Counter()
        self.samples: list[Sample] = []
        self.log = ""

    async def run(self, seconds: float) -> None:
        async with asyncio.timeout(seconds + 60):
            await self._sample("before")
            deadline = time.monotonic() + seconds
            async with asyncio.TaskGroup() as group:
                for name in [*MIX] * CLIENTS_OF_EACH:
                    group.create_task(self._visit(name, deadline))
                for number in range(1, SAMPLES + 1):
                    moment = seconds * number / SAMPLES
                    await asyncio.sleep(deadline - seconds + moment - time.monotonic())
                    await self._sample(f"{moment:.0f} s")
            await asyncio.sleep(ASK_TIMEOUT + 2)
            await self._sample("after")
        self.log = self._server.log()

    async def _visit(self, name: str, deadline: float) -> None:
        operation, revision = MIX[name]
        with closing(await self._connect(revision)) as client:
            while time.monotonic() < deadline:
                await operation(client)
                self.visits[name] += 1
                await asyncio.sleep(PAUSE)

    async def _sample(self, when: str) -> None:
        site, server = self._site, self._server
        with closing(await self._connect(STATELESS)) as client:
            tasks = await client.call("count_tasks")
            if when in ("before", "after"):
                await asyncio.sleep(0.3)  # The pool connects in the background.
            self.samples.append(
                Sample(
                    *(when, self.visits.total(), server.rss_kb(), server.threads(), tasks),
                    sockets=server.sockets(),
                    connections=site.connections(),
                    questions=site.value("SELECT count(*) FROM mcp_tools_pushedquestion"),
                )
            )

    async def _connect(self, revision: str) -> Client:
        return await Client(self._server.port, revision, self._site.token).connect()


def run(options: Options) -> None:
    seconds = 12 if options.quick else 60
    with ExitStack() as stack:
        soaks = []
        for label, application in [("MCPRouter", ROUTER), ("The view", VIEW)]:
            site = stack.enter_context(open_site(sys.executable))
            soaks.append(Soak(label, site, stack.enter_context(site.serve(application, SETTINGS))))
        report.progress(f"Soaking for {seconds} s")
        uvloop.run(_run_together(soaks, seconds))
    report.heading("Soak")
    report.paragraph(
        f"For {seconds} s, good calls mix with clients that drop their connection. Both entry "
        "points run at once, each on uvicorn and its own PostgreSQL, with a token, audit on and "
        f"`ASK_TIMEOUT` at {ASK_TIMEOUT} s. The last sample is taken {ASK_TIMEOUT + 2} s after "
        "the load ends. Its threads and database connections include those idle in pools."
    )
    for soak in soaks:
        _show(soak)


async def _run_together(soaks: list[Soak], seconds: float) -> None:
    await asyncio.gather(*(soak.run(seconds) for soak in soaks))


def _show(soak: Soak) -> None:
    report.heading(soak.label, level=3)
    report.paragraph(", ".join(f"{soak.visits[name]:,} {name}" for name in MIX) + ".")
    report.table(
        [
            *("When", "Visits", "RSS (MB)", "Threads", "Tasks", "Sockets"),
            *("Database connections", "Question rows"),
        ],
        (
            [
                *(each.when, f"{each.visits:,}", f"{each.rss_kb / 1024:.1f}", each.threads),
                *(each.tasks, each.sockets, each.connections, each.questions),
            ]
            for each in soak.samples
        ),
    )
    before, *during, after = soak.samples
    late = during[SAMPLES // 2 - 1 :]  # Until then, pools and caches are still filling.
    trend = statistics.linear_regression([s.visits for s in late], [s.rss_kb for s in late])
    growth = late[-1].rss_kb / late[0].rss_kb - 1
    tasks, sockets = after.tasks - before.tasks, after.other_sockets - before.other_sockets
    errors = soak.log.count("Traceback (most recent call last)")
    report.targets(
        [
            (
                f"Flat memory: RSS grows under {MAX_GROWTH:.0%} in the second half",
                f"{growth:+.1%}, or {trend.slope * 1024:+,.0f} bytes a visit",
                growth < MAX_GROWTH,
            ),
            ("No task left behind", f"{tasks:+}", tasks <= 0),
            ("No client's socket left behind", f"{sockets:+}", sockets <= 0),
            ("No question row left behind", str(after.questions), not after.questions),
            ("No traceback in the server's log", str(errors), not errors),
        ]
    )
    if soak.log:
        report.progress(f"The server's log ends:\n{soak.log[-3000:]}")
