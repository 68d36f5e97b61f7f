"""The search listing: a few tools through which a model finds, reads about and calls the rest."""

from mcp_tools.server.search.calls import find_step
from mcp_tools.server.search.listing import listed_tools

__all__ = ["find_step", "listed_tools"]
