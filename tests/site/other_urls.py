"""Those of a second host, which middleware chooses. Only mcp/ is as it is on the first."""

from mcp_tools.urls import endpoint
from tests.site.desk.tools import staff

urlpatterns = [endpoint("mcp", registry=staff)[0], *endpoint("mcp")]
