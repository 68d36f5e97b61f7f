"""A django-ninja API as tools."""

from importlib.metadata import version
from importlib.util import find_spec

from django.utils.version import get_version_tuple

# A project may have an older one of its own, whose operations would be misread.
if find_spec("ninja") is None or get_version_tuple(version("django-ninja")) < (1, 5):
    raise ImportError(
        "mcp_tools.ninja needs django-ninja 1.5 or later. "
        "Install django-mcp-tools with its extra: [ninja]."
    )

from mcp_tools.ninja.api import register_ninja

__all__ = ["register_ninja"]
