"""Existing DRF views, and plain models, as tools."""

from importlib.util import find_spec

if find_spec("drf_spectacular") is None:
    raise ImportError(
        "mcp_tools.drf needs drf-spectacular. Install django-mcp-tools with its extra: [drf]."
    )

from mcp_tools.drf.api import register_api
from mcp_tools.drf.models import register_model
from mcp_tools.drf.viewsets import register_viewset

__all__ = ["register_api", "register_model", "register_viewset"]
