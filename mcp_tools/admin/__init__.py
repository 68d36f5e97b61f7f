"""The admin pages. They are on the default site already; register() puts them on another."""

from django.apps import apps
from django.contrib import admin

from mcp_tools.admin.approvals import ApprovalAdmin
from mcp_tools.admin.base import themed
from mcp_tools.admin.calls import ToolCallAdmin
from mcp_tools.admin.overview import OverviewAdmin
from mcp_tools.admin.sessions import SessionAdmin
from mcp_tools.admin.stored import StoredCallAdmin
from mcp_tools.admin.tokens import AccessTokenAdmin, ConnectedAppAdmin
from mcp_tools.admin.tools import ToolSettingAdmin
from mcp_tools.models import (
    AccessToken,
    Approval,
    ConnectedApp,
    Overview,
    Session,
    StoredCall,
    ToolCall,
    ToolSetting,
)

__all__ = [
    "AccessTokenAdmin",
    "ApprovalAdmin",
    "ConnectedAppAdmin",
    "OverviewAdmin",
    "SessionAdmin",
    "StoredCallAdmin",
    "ToolCallAdmin",
    "ToolSettingAdmin",
    "register",
    "themed",
]


def register(site: admin.AdminSite) -> None:
    site.register(AccessToken, themed(AccessTokenAdmin))
    site.register(Approval, themed(ApprovalAdmin))
    site.register(ConnectedApp, themed(ConnectedAppAdmin))
    site.register(Overview, themed(OverviewAdmin))
    site.register(Session, themed(SessionAdmin))
    site.register(StoredCall, themed(StoredCallAdmin))
    site.register(ToolCall, themed(ToolCallAdmin))
    site.register(ToolSetting, themed(ToolSettingAdmin))
    site.index_template = site.index_template or "admin/mcp_tools/index.html"


if apps.is_installed("django.contrib.admin"):
    register(admin.site)
