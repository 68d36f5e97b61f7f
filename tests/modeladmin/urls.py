from django.contrib import admin
from django.urls import include, path

from tests.modeladmin.library.admin import desk

urlpatterns = [
    path("", include("mcp_tools.urls")),
    path("admin/", admin.site.urls),
    path("desk/", desk.urls),
]
