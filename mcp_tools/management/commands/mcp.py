from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from mcp_tools import tenants
from mcp_tools.management.calls import CallActions, StoredCallActions
from mcp_tools.management.serving import CleanupActions, ConfigActions, ServeActions
from mcp_tools.management.tokens import TokenActions
from mcp_tools.management.tools import ToolActions
from mcp_tools.stored import queue

GROUPS = [
    ToolActions,
    StoredCallActions,
    CallActions,
    TokenActions,
    ConfigActions,
    ServeActions,
    CleanupActions,
]


class Command(BaseCommand):
    help = "Inspect, call and switch MCP tools, issue tokens, serve over stdio and clean up."
    requires_system_checks = []  # A tool must be easy to switch off, whatever else is wrong.

    def add_arguments(self, parser: CommandParser) -> None:
        parsers = parser.add_subparsers(dest="action", required=True)
        for group in GROUPS:
            group(self).add_parsers(parsers)

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        name = f"handle_{action}"
        group = next(group for group in GROUPS if hasattr(group, name))
        with tenants.for_command():
            getattr(group(self), name)(**options)
            queue.drain()
