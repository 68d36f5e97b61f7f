"""The tests' site, with this package's tools at /mcp."""

from django.contrib import admin
from django.urls import include, path

from mcp_tools.urls import endpoint
from tests.clients.tools import notes
from tests.site.urls import login

urlpatterns = [
    *endpoint("mcp", registry=notes),
    path("", include("mcp_tools.oauth.urls")),
    path("admin/", admin.site.urls),
    path("login/", login, name="login"),
]
