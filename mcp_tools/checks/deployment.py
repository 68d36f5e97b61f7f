"""What `check --deploy` adds."""

from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.core.checks import CheckMessage, Warning

from mcp_tools.conf import get_settings
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.tools import Tool
from mcp_tools.http.routes import routed
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.revisions import LATEST
from mcp_tools.site.requests import make_request

_LOCAL_CACHES = ("locmem.LocMemCache", "dummy.DummyCache")


def check_deployment(**kwargs: Any) -> list[CheckMessage]:
    return list(_problems())


def _problems() -> Iterator[CheckMessage]:
    ours = get_settings()
    tools = [tool for registry in routed() for tool in registry.tools.values()]
    exposed = [tool.name for tool in tools if not tool.read_only and _admits_anyone(tool)]
    if ours.ALLOW_ANONYMOUS and exposed:
        yield Warning(
            f"Anyone can call these tools, which may write: {', '.join(sorted(exposed))}.",
            "Give each a permission= or Hint.READ_ONLY, or turn ALLOW_ANONYMOUS off.",
            id="mcp_tools.W010",
        )
    if ours.EXPOSE_ERRORS:
        yield Warning(
            "Clients are sent the text of unexpected exceptions, which can hold secrets.",
            "Set MCP_TOOLS['EXPOSE_ERRORS'] to False. It defaults to DEBUG.",
            id="mcp_tools.W011",
        )
    throttled = ours.THROTTLE or (ours.uses_oauth and ours.OAUTH_REGISTRATION_THROTTLE)
    if throttled and settings.CACHES["default"]["BACKEND"].endswith(_LOCAL_CACHES):
        yield Warning(
            "THROTTLE and the limit on OAuth registrations are counted in a cache that workers do "
            "not share, so each worker allows the whole rate.",
            "Point CACHES['default'] at Redis or Memcached.",
            id="mcp_tools.W012",
        )


def _admits_anyone(tool: Tool) -> bool:
    try:
        return tool.access.allows(Context(make_request(None), LATEST.name, Client()))
    except Exception:  # The catalog, too, takes a permission that raises as a refusal.
        return False
