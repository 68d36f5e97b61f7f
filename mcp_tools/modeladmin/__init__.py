"""An existing Django admin as tools, under its own rules."""

from mcp_tools.modeladmin.registration import register_admin

__all__ = ["register_admin"]
