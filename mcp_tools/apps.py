import sys
from contextlib import nullcontext, redirect_stdout
from importlib import import_module

from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _

from mcp_tools.declarations.registry import discover


class MCPToolsConfig(AppConfig):
    name = "mcp_tools"
    verbose_name = _("MCP")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        import_module("mcp_tools.server.notifications")  # Connects signal receivers.
        import_module("mcp_tools.database.watcher")
        import_module("mcp_tools.adminsites")
        import_module("mcp_tools.builtin")
        import_module("mcp_tools.checks")
        # Under `mcp serve`, standard output is the protocol's from the very start.
        is_serving = ["mcp", "serve"] in (sys.argv[1:3], sys.argv[2:4])  # Or tenant_command's.
        with redirect_stdout(sys.stderr) if is_serving else nullcontext():
            discover()
