from django.contrib import admin
from django.contrib.auth.views import LoginView, LogoutView
from django.urls import include, path

from mcp_tools.oauth import keep_opener
from project.views import home

urlpatterns = [
    path("", home, name="home"),
    path("", include("mcp_tools.urls")),
    path("", include("mcp_tools.oauth.urls")),
    path("connected-apps/", include("mcp_tools.connected_apps.urls")),
    path("admin/", admin.site.urls),
    path("login/", keep_opener(LoginView.as_view()), name="login"),
    path("logout/", LogoutView.as_view(next_page="home"), name="logout"),
]
