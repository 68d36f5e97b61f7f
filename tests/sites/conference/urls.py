from django.urls import include, path

urlpatterns = [path("", include("mcp_tools.urls")), path("", include("pretalx.urls"))]
