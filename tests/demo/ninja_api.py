"""The API that the manual's examples know as shop.ninja_api."""

from ninja import NinjaAPI, Schema
from ninja.pagination import paginate
from ninja.security import django_auth

from project.shop.models import Product

api = NinjaAPI(auth=django_auth)


class ProductOut(Schema):
    sku: str
    name: str


@api.get("/products", response=list[ProductOut])
@paginate
def list_products(request):
    return Product.objects.order_by("sku")


@api.delete("/products/{sku}", response={204: None})
def delete_product(request, sku: str):
    Product.objects.filter(sku=sku).delete()
