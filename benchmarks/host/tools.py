import asyncio

from pydantic import BaseModel

from benchmarks import workload
from benchmarks.host.models import first_products
from mcp_tools import Context, Hint, tool


class Product(BaseModel):
    id: int
    name: str
    stock: int


class Products(BaseModel):
    products: list[Product]


def add_sync(a: int, b: int) -> int:
    return a + b


def list_products(limit: int) -> Products:
    return Products(products=first_products(limit))


def confirm(ctx: Context) -> bool:
    """Ask the user a question."""
    return ctx.ask("Go ahead?").accepted


async def report_progress(ctx: Context) -> None:
    """Report progress for half a second."""
    for step in range(10):
        ctx.progress(step, 10)
        await asyncio.sleep(0.05)


async def count_tasks() -> int:
    """Count the tasks on the server's event loop."""
    return len(asyncio.all_tasks())


if names := workload.catalog_names():
    for name in names:
        tool(workload.search, name=name, description=workload.SEARCH)
else:
    tool(workload.add, description=workload.ADD)
    tool(add_sync, description=workload.ADD)
    tool(list_products, description=workload.LIST_PRODUCTS, annotations=Hint.READ_ONLY)
    tool(confirm)
    tool(report_progress)
    tool(count_tasks)
