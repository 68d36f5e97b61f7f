from typing import Annotated

from django.contrib import admin
from django.http import HttpRequest
from django.urls import path
from django_mcpz.bearer_tokens.auth import token_auth  # type: ignore[import-not-found]
from django_mcpz.server import MCPServer, public  # type: ignore[import-not-found]
from msgspec import Meta, Struct  # type: ignore[import-not-found]

from benchmarks import workload
from benchmarks.host.models import first_products
from benchmarks.host.settings import MCP_TOOLS


class Add(Struct):  # type: ignore[misc]
    a: int
    b: int


class Search(Struct):  # type: ignore[misc]
    query: Annotated[str, Meta(description=workload.QUERY)]
    limit: Annotated[int, Meta(description=workload.LIMIT)] = 20


class Page(Struct):  # type: ignore[misc]
    limit: int


class Product(Struct):  # type: ignore[misc]
    id: int
    name: str
    stock: int


class Products(Struct):  # type: ignore[misc]
    products: list[Product]


def add(request: HttpRequest, params: Add) -> int:
    return params.a + params.b


def search(request: HttpRequest, params: Search) -> str:
    return params.query


def list_products(request: HttpRequest, params: Page) -> Products:
    return Products([Product(**fields) for fields in first_products(params.limit)])


auth = public if MCP_TOOLS.get("ALLOW_ANONYMOUS") else token_auth
server = MCPServer(name="benchmark", version="1", auth=auth)

if names := workload.catalog_names():
    for name in names:
        server.tool(name=name, description=workload.SEARCH)(search)
else:
    server.tool(description=workload.ADD)(add)
    server.tool(description=workload.LIST_PRODUCTS, read_only=True)(list_products)

urlpatterns = [path("admin/", admin.site.urls), path("mcp", server)]
