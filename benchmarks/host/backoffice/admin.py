from typing import Any

from django.contrib import admin

from benchmarks.host.models import Product
from benchmarks.workload import ROWS
from mcp_tools.auth import TokenAuthentication


class TokenSite(admin.AdminSite):
    """The load generator has a token and no session, so a plain request signs in with that."""

    def has_permission(self, request: Any) -> bool:
        if request.user.is_anonymous and (found := TokenAuthentication().authenticate(request)):
            request.user = found[0]
        return bool(request.user.is_active)


site = TokenSite(name="backoffice")


@admin.register(Product, site=site)
class ProductAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    list_display = ["id", "name", "stock"]
    ordering = ["id"]
    list_per_page = ROWS

    def has_view_permission(self, request: Any, obj: Any = None) -> bool:
        return True
