from django.contrib import admin
from django.contrib.auth.views import LoginView
from django.urls import include, path

import mcp_tools.admin
from mcp_tools.oauth import keep_opener
from mcp_tools.urls import endpoint
from tests.site.desk import api
from tests.site.desk.tools import staff

other_site = admin.AdminSite(name="other")
mcp_tools.admin.register(other_site)
login = LoginView.as_view(template_name="admin/login.html")

urlpatterns = [
    path("", include("mcp_tools.urls")),
    path("", include("mcp_tools.oauth.urls")),
    *endpoint("staff/mcp", registry=staff),
    path("connected-apps/", include("mcp_tools.connected_apps.urls")),
    path("admin/", admin.site.urls),
    path("other/", other_site.urls),
    path("login/", keep_opener(login), name="login"),
    path("api/", include(api.router.urls)),
]
