from django.contrib import admin

from benchmarks.host.scans.models import Document
from mcp_tools.modeladmin import register_admin

admin.site.register(Document)
register_admin(writes=True)
