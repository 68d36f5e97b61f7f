from pydantic import BaseModel

from benchmarks import workload
from benchmarks.host.models import first_products
from mcp_tools import Hint, tool


class Product(BaseModel):
    id: int
    name: str
    stock: int


class Products(BaseModel):
    products: list[Product]


def list_products(limit: int) -> Products:
    return Products(products=first_products(limit))


if names := workload.catalog_names():
    for name in names:
        tool(workload.search, name=name, description=workload.SEARCH)
else:
    tool(workload.add, description=workload.ADD)
    tool(list_products, description=workload.LIST_PRODUCTS, annotations=Hint.READ_ONLY)
