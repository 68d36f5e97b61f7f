"""Usage: python -m benchmarks.catalogue.peer FILE. FastMCP's search, on the same tools."""

import asyncio
import json
import sys
from pathlib import Path

from fastmcp import FastMCP  # type: ignore[import-not-found]
from fastmcp.server.transforms.search import BM25SearchTransform  # type: ignore[import-not-found]
from fastmcp.tools import Tool  # type: ignore[import-not-found]

from benchmarks.catalogue import report_hits


def main(file: str) -> None:
    server = FastMCP("netbox", transforms=[BM25SearchTransform()])
    for tool in json.loads(Path(file).read_text()):
        description, schema = tool.get("description"), tool["inputSchema"]
        server.add_tool(Tool(name=tool["name"], description=description, parameters=schema))

    def search(query: str) -> list[str]:
        result = asyncio.run(server.call_tool("search_tools", {"query": query}))
        return [tool["name"] for tool in result.structured_content["result"]]

    report_hits(search)


if __name__ == "__main__":
    main(*sys.argv[1:])
