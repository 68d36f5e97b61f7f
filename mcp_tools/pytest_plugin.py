from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from mcp_tools.testing import MCPClient


@pytest.fixture
def mcp_client(db: None) -> "MCPClient":
    """An MCPClient with database access. It is anonymous until you set its `user`."""
    from mcp_tools.testing import MCPClient  # Needs the apps loaded, which they are not yet.

    return MCPClient()
