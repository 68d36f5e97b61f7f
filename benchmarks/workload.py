"""The data and tools that every server offers, so that each does the same work."""

import os
from typing import Annotated, Any

from pydantic import Field

ROWS = 20
SESSION_KEY = "benchmark"
PRODUCTS: list[dict[str, Any]] = [
    {"id": number, "name": f"Product {number}", "stock": number * 3} for number in range(1, 101)
]

ADD = "Add two numbers."
LIST_PRODUCTS = "List the first products."
SEARCH = "Search the records of one department, newest first."
QUERY, LIMIT = "Words to look for.", "How many records to return."

Query = Annotated[str, Field(description=QUERY)]
Limit = Annotated[int, Field(description=LIMIT)]


async def add(a: int, b: int) -> int:
    return a + b


async def search(query: Query, limit: Limit = 20) -> str:
    return query


def catalog_names(count: int | None = None) -> list[str]:
    """The names under which a server offers `search`. With none, it offers the other tools."""
    count = int(os.environ["BENCHMARK_TOOLS"]) if count is None else count
    return [f"search_{number:05}" for number in range(count)]
