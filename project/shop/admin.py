from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest

from project.shop.models import Customer, Line, Order, Product

admin.site.register(Product, list_display=["name", "sku", "category", "price", "stock"])
admin.site.register(Customer, list_display=["name", "email", "city"])


class LineInline(admin.TabularInline):  # type: ignore[type-arg]
    model = Line
    extra = 0


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    list_display = ["__str__", "customer", "status", "placed_at", "total"]
    list_filter = ["status", "placed_at"]
    search_fields = ["customer__name", "customer__email"]
    readonly_fields = ["total"]
    inlines = [LineInline]
    actions = ["mark_shipped"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return super().get_queryset(request).prefetch_related("lines")

    @admin.action(description="Mark the selected orders as shipped", permissions=["change"])
    def mark_shipped(self, request: HttpRequest, orders: QuerySet[Order]) -> None:
        if other := orders.exclude(status=Order.Status.PAID).first():
            self.message_user(request, f"{other} is already {other.status}.", messages.ERROR)
            return
        for order in orders:
            order.status = Order.Status.SHIPPED
            order.save()
            self.log_change(request, order, "Marked as shipped.")
        self.message_user(request, f"{len(orders)} marked as shipped.")
