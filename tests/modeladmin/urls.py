from django.urls import include, path

from tests.modeladmin.library.admin import desk, site

urlpatterns = [
    path("", include("mcp_tools.urls")),
    path("admin/", site.urls),
    path("desk/", desk.urls),
]
