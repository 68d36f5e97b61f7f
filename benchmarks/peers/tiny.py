"""aiohttp-tiny-mcp. Takes a port, and where to keep sessions: memory or sqlite."""

import os
import sys
from pathlib import Path

import uvloop
from aiohttp import web  # type: ignore[import-not-found]
from aiohttp_tiny_mcp import Endpoint, Registry  # type: ignore[import-not-found]
from aiohttp_tiny_mcp.storage import sqlite  # type: ignore[import-not-found]
from pydantic import BaseModel

from benchmarks import workload


class Add(BaseModel):
    a: int
    b: int


class Search(BaseModel):
    query: workload.Query
    limit: workload.Limit = 20


async def add(args: Add) -> int:
    return args.a + args.b


async def search(args: Search) -> str:
    return args.query


def main(port: int, sessions: str) -> None:
    application, stores = web.Application(), {}
    if sessions == "sqlite":
        storage = sqlite.SqliteStorage(Path(os.environ["BENCHMARK_FOLDER"], "tiny.sqlite"))
        application.cleanup_ctx.append(storage.cleanup_ctx)
        stores["hub"] = sqlite.SqliteHub(storage)
        stores["session_store"] = sqlite.SqliteSessionStore(storage)
    registry = Registry("benchmark", "1", **stores)
    if names := workload.catalog_names():
        for name in names:
            registry.tool(search, name=name, description=workload.SEARCH)
    else:
        registry.tool(add, description=workload.ADD)
    Endpoint(registry).setup(application, "/mcp")
    loop = uvloop.new_event_loop()
    web.run_app(application, host="127.0.0.1", port=port, access_log=None, print=None, loop=loop)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
