from django.contrib import admin
from django.urls import include, path

urlpatterns = [
    path("admin/", admin.site.urls),
    path("apps/", include("mcp_tools.connected_apps.urls")),
    path("", include("mcp_tools.urls")),
]
