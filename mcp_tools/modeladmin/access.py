"""Which of an admin site's tools a caller has. The views check again, for each row."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from django.core.exceptions import PermissionDenied
from django.db import Error as DatabaseError

from mcp_tools.declarations.context import Context
from mcp_tools.modeladmin.base import AdminTool
from mcp_tools.modeladmin.pages import get, inside_site, url_of
from mcp_tools.modeladmin.rights import Rights
from mcp_tools.site.passes import SitePass

logger = logging.getLogger("mcp_tools")


class SiteAccess:
    """The admin's methods may read what middleware sets, so they are asked inside a request."""

    def __init__(self, site: Any) -> None:
        self._site = site
        self._tools: list[AdminTool] = []
        self._verdicts: WeakKeyDictionary[Context, dict[AdminTool, bool]] = WeakKeyDictionary()

    def rule_for(self, tool: AdminTool) -> "_Rule":
        self._tools.append(tool)
        return _Rule(self, tool)

    def allows(self, context: Context, tool: AdminTool) -> bool:
        known = self._verdicts.setdefault(context, {})
        if tool not in known:
            # A call asks about one tool. A second question means a listing, so ask about all.
            tools = self._tools if known else [tool]
            known |= dict.fromkeys(tools, False)
            known |= self._ask(context, tools)
        return known[tool]

    def _ask(self, context: Context, tools: Iterable[AdminTool]) -> dict[AdminTool, bool]:
        def work(site_pass: SitePass[Any]) -> dict[AdminTool, bool]:
            if not self._site.has_permission(site_pass.request):
                return {}
            rights = Rights(site_pass.request)
            return {tool: _verdict(tool, rights) for tool in tools}

        return inside_site(context, get(url_of(self._site, "index")), work)


@dataclass(frozen=True)
class _Rule:
    access: SiteAccess
    tool: AdminTool
    description = "the admin's own permissions"
    has_own_request = True

    def __call__(self, context: Context) -> bool:
        return self.access.allows(context, self.tool)


def _verdict(tool: AdminTool, rights: Rights) -> bool:
    """One admin that fails must not hide the others."""
    try:
        return tool.is_allowed(rights)
    except PermissionDenied:
        return False
    except DatabaseError:
        raise
    except Exception:
        logger.exception("The permission of %s crashed, so it denies.", tool.location)
        return False
