"""aiohttp-tiny-mcp. Takes a port, and where to keep sessions: memory or sqlite."""

import sys

import uvloop
from aiohttp import web  # type: ignore[import-not-found]
from aiohttp_tiny_mcp import Endpoint, Registry  # type: ignore[import-not-found]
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


def main(port: int) -> None:
    application, registry = web.Application(), Registry("benchmark", "1")
    if names := workload.catalog_names():
        for name in names:
            registry.tool(search, name=name, description=workload.SEARCH)
    else:
        registry.tool(add, description=workload.ADD)
    Endpoint(registry).setup(application, "/mcp")
    loop = uvloop.new_event_loop()
    web.run_app(application, host="127.0.0.1", port=port, access_log=None, print=None, loop=loop)


if __name__ == "__main__":
    main(int(sys.argv[1]))
