"""A closed-loop load generator: each connection sends again as soon as it is answered."""

import asyncio
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.operations import Operation
from benchmarks.processes import Server
from benchmarks.wire import Client

CONNECTIONS = 16
PATIENCE = 90


@dataclass(frozen=True)
class Figures:
    cpu: float  # Seconds of server CPU for each request.
    throughput: float
    p99: float

    @classmethod
    def median(cls, rounds: Sequence["Figures"]) -> "Figures":
        return cls(
            statistics.median(each.cpu for each in rounds),
            statistics.median(each.throughput for each in rounds),
            statistics.median(each.p99 for each in rounds),
        )


async def run_round(server: Server, operation: Operation, seconds: float, token: str) -> Figures:
    latencies: list[float] = []

    async def drive(client: Client, deadline: float) -> None:
        while (sent := time.perf_counter()) < deadline:
            await operation(client)
            latencies.append(time.perf_counter() - sent)

    async with asyncio.timeout(seconds + PATIENCE):
        # New each round: a server closes connections that sat idle through the others' turns.
        clients = [await Client(server.port, token).connect() for _ in range(CONNECTIONS)]
        cpu, started = server.cpu_seconds(), time.perf_counter()
        await asyncio.gather(*(drive(client, started + seconds) for client in clients))
        cpu, elapsed = server.cpu_seconds() - cpu, time.perf_counter() - started
    for client in clients:
        client.close()
    count = len(latencies)
    return Figures(cpu / count, count / elapsed, sorted(latencies)[math.ceil(0.99 * count) - 1])
