from typing import Any, ClassVar

from django.db import models


class Product(models.Model):
    name = models.CharField(max_length=100)
    stock = models.IntegerField()

    objects: ClassVar[models.Manager["Product"]] = models.Manager()

    def __str__(self) -> str:
        return self.name


def first_products(limit: int) -> list[Any]:
    return list(Product.objects.order_by("id").values("id", "name", "stock")[:limit])
