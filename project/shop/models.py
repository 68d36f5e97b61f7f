from decimal import Decimal

from django.db import models
from django.utils import timezone


class Product(models.Model):
    class Category(models.TextChoices):
        COFFEE = "coffee"
        TEA = "tea"
        GEAR = "gear", "Brewing equipment"

    sku = models.SlugField("SKU", max_length=20, unique=True)
    name = models.CharField(max_length=80)
    category = models.CharField(max_length=10, choices=Category)
    price = models.DecimalField(max_digits=7, decimal_places=2, help_text="In euros.")
    stock = models.PositiveIntegerField(default=0, help_text="Units on the shelf.")

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class Customer(models.Model):
    name = models.CharField(max_length=80)
    email = models.EmailField(unique=True)
    city = models.CharField(max_length=60)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class Order(models.Model):
    class Status(models.TextChoices):
        PAID = "paid"
        SHIPPED = "shipped"
        REFUNDED = "refunded"

    customer = models.ForeignKey(Customer, models.PROTECT, related_name="orders")
    status = models.CharField(max_length=10, choices=Status, default=Status.PAID)
    placed_at = models.DateTimeField(default=timezone.now)

    class Meta:
        ordering = ["-placed_at"]
        permissions = [("refund_order", "Can refund orders")]

    def __str__(self) -> str:
        return f"Order {self.pk}"

    @property
    def total(self) -> Decimal:
        return sum((line.price * line.quantity for line in self.lines.all()), Decimal("0.00"))


class Line(models.Model):
    order = models.ForeignKey(Order, models.CASCADE, related_name="lines")
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.PositiveIntegerField()
    price = models.DecimalField(max_digits=7, decimal_places=2)

    def __str__(self) -> str:
        return f"{self.quantity} of {self.product}"
