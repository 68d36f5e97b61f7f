"""include() this wherever users should find their connected apps."""

from django.urls import path

from mcp_tools import tenants
from mcp_tools.connected_apps.views import ConnectedAppsView

__all__ = ["urlpatterns"]

urlpatterns = [path("", tenants.guarded(ConnectedAppsView.as_view()), name="mcp-connected-apps")]
