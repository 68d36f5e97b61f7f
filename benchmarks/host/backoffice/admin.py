from django.contrib import admin

from benchmarks.host.models import Product
from benchmarks.workload import ROWS


@admin.register(Product)
class ProductAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    list_display = ["id", "name", "stock"]
    ordering = ["id"]
    list_per_page = ROWS
