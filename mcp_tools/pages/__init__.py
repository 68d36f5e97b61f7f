"""Tools that open a site's own pages and submit their forms, for a site that has no API."""

from mcp_tools.pages.registration import register_pages

__all__ = ["register_pages"]
