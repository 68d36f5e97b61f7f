from typing import Any

from django.http import HttpRequest
from django.urls import include, path
from ninja import NinjaAPI, Schema
from ninja.pagination import paginate
from ninja.security import django_auth

from benchmarks.host.models import Product

api = NinjaAPI(auth=django_auth)


class ProductOut(Schema):
    id: int
    name: str
    stock: int


@api.get("/products", response=list[ProductOut])
@paginate
def page_products(request: HttpRequest) -> Any:
    return Product.objects.order_by("id")


urlpatterns = [path("api/", api.urls), path("", include("mcp_tools.urls"))]
