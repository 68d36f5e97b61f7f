"""mcp_types, imported when a name is first needed.

That takes half as long as all of django.setup(), which every command and worker would pay. So
whatever a project's tools.py or its admin imports uses this module, and quotes its annotations.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mcp_types import *  # noqa: F403
else:

    def __getattr__(name):
        if name.startswith("__"):  # Such as the __path__ that an import statement asks for.
            raise AttributeError(name)
        globals()[name] = value = getattr(import_module("mcp_types"), name)
        return value
