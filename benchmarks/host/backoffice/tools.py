from benchmarks.host.backoffice.admin import site
from mcp_tools.modeladmin import register_admin

register_admin(site)
