from django.contrib import admin

from benchmarks.host.pricing.models import Article
from mcp_tools.modeladmin import register_admin

admin.site.register(Article, list_display=["sku", "name", "price"], ordering=["sku"])
register_admin(writes=True)
