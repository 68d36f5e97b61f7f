"""What an idle subscriptions/listen stream costs, and whether a change reaches every one."""

import asyncio
import resource
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import uvloop

from benchmarks import operations, report
from benchmarks.load import CONNECTIONS, run_round
from benchmarks.options import Options
from benchmarks.processes import Server
from benchmarks.sites import ROUTER, Site, open_site
from benchmarks.wire import JSON, Client, expect

IDLE, MANY = 1_000, 10_000
PATIENCE = 180


@dataclass(frozen=True)
class Sample:
    streams: int
    rss_kb: int
    threads: int
    connections: int

    def kb_each(self, before: "Sample") -> float:
        return (self.rss_kb - before.rss_kb) / (self.streams - before.streams)


class Audience:
    """Clients that each hold one stream open."""

    def __init__(self, site: Site, server: Server, token: str = "") -> None:
        self._site, self._server, self._token = site, server, token
        self._clients: list[Client] = []
        self._streams: list[AsyncIterator[JSON]] = []

    async def warm_up(self) -> Sample:
        """Fill the pools and load the code, without leaving freed streams' memory to reuse."""
        await run_round(self._server, operations.add, 0.5, self._token)
        return await self.grow_to(CONNECTIONS)

    async def grow_to(self, count: int) -> Sample:
        missing = iter(range(len(self._streams), count))

        async def open_streams() -> None:
            for _ in missing:
                client = await Client(self._server.port, token=self._token).connect()
                self._clients.append(client)
                self._streams.append(await client.listen())

        await asyncio.gather(*(open_streams() for _ in range(CONNECTIONS)))
        await asyncio.sleep(1)
        server = self._server
        return Sample(count, server.rss_kb(), server.threads(), self._site.connections())

    async def notified(self, timeout: float) -> list[float]:
        """When each stream heard of a change. Those that do not in time are left out."""
        times = []

        async def wait(stream: AsyncIterator[JSON]) -> None:
            expect((await anext(stream)).get("method"), "notifications/tools/list_changed")
            times.append(time.perf_counter())

        waits = (asyncio.wait_for(wait(stream), timeout) for stream in self._streams)
        await asyncio.gather(*waits, return_exceptions=True)
        return times

    def close(self) -> None:
        for client in self._clients:
            client.close()


def run(options: Options) -> None:
    many = 2 * IDLE if options.quick else MANY
    _allow_open_files(many + 1_000)
    with open_site(sys.executable) as site:
        report.progress(f"Opening {IDLE:,} streams on the SDK")
        with site.serve("benchmarks.peers.sdk:default_application") as server:
            sdk = uvloop.run(_measure_sdk(Audience(site, server)))
        report.progress(f"Opening {many:,} streams on MCPRouter")
        with site.serve(ROUTER, {"MAX_STREAMS_PER_USER": None, "THROTTLE": None}) as server:
            ours, delays = uvloop.run(_measure_ours(site, Audience(site, server, site.token), many))
    _show(ours, sdk, delays)


async def _measure_sdk(audience: Audience) -> list[Sample]:
    async with asyncio.timeout(PATIENCE):
        samples = [await audience.warm_up(), await audience.grow_to(CONNECTIONS + IDLE)]
    audience.close()
    return samples


async def _measure_ours(
    site: Site, audience: Audience, many: int
) -> tuple[list[Sample], list[float]]:
    async with asyncio.timeout(PATIENCE):
        samples = [await audience.warm_up()]
        samples += [await audience.grow_to(count) for count in (CONNECTIONS + IDLE, many)]
        listening = asyncio.create_task(audience.notified(timeout=30))
        started = time.perf_counter()
        await asyncio.to_thread(site.run, "django", "mcp", "disable", "add")
        delays = [when - started for when in await listening]
    audience.close()
    return samples, delays


def _allow_open_files(count: int) -> None:
    """The servers inherit the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < count:
        sys.exit(f"The streams section needs {count:,} open files, but `ulimit -Hn` is {hard:,}.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))


def _show(ours: list[Sample], sdk: list[Sample], delays: list[float]) -> None:
    report.heading("Idle streams")
    report.paragraph(
        "`subscriptions/listen` streams on one uvicorn worker. Ours each present a token and use "
        "the database bus, on PostgreSQL with a pool. The SDK's are anonymous and in memory, and "
        "it allows 1,024. Memory per stream is the growth in RSS since the server's first row."
    )
    report.table(
        ["Server", "Streams", "RSS (MB)", "Per stream (KB)", "Threads", "Database connections"],
        (
            [
                label,
                f"{sample.streams:,}",
                f"{sample.rss_kb / 1024:.0f}",
                "" if sample is samples[0] else f"{sample.kb_each(samples[0]):.1f}",
                sample.threads,
                sample.connections,
            ]
            for label, samples in [("**MCPRouter**", ours), ("Official SDK", sdk)]
            for sample in samples
        ),
    )
    report.paragraph(
        f"{len(delays):,} streams heard of `manage.py mcp disable`, the last of them "
        f"{max(delays, default=0):.1f} s after the command was launched."
    )
