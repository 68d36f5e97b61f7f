"""Writes the source of a Django project with a REST API of any size."""

from pathlib import Path

_MANAGE = """
from django.core.management import execute_from_command_line

execute_from_command_line()
"""
_SETTINGS = """
SECRET_KEY = "benchmark"
ROOT_URLCONF = "api.urls"
INSTALLED_APPS = [
    "django.contrib.auth", "django.contrib.contenttypes", "rest_framework", "mcp_tools", "api",
]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
"""
_MODEL = """
class Record{n}(models.Model):
    owner = models.ForeignKey("auth.User", models.CASCADE)
    name = models.CharField(max_length=100)
    notes = models.TextField(blank=True)
    state = models.CharField(max_length=10, choices=[("open", "Open"), ("closed", "Closed")])
    price = models.DecimalField(max_digits=8, decimal_places=2)
    due = models.DateField(null=True, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)
"""
_VIEW_IMPORTS = """
from rest_framework import filters, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.response import Response

from api import models
"""
_VIEWSET = """
class Record{n}Serializer(serializers.ModelSerializer):
    class Meta:
        model = models.Record{n}
        fields = ["id", "owner", "name", "notes", "state", "price", "due", "created_at"]


class Record{n}ViewSet(viewsets.ModelViewSet):
    "The records of department {n}."

    queryset = models.Record{n}.objects.all()
    serializer_class = Record{n}Serializer
    filter_backends = [filters.SearchFilter, filters.OrderingFilter]
    search_fields = ["name"]
"""
_ACTION = """
    @action(detail=True, methods=["post"])
    def close(self, request, pk=None):
        "Close a record."
        record = self.get_object()
        record.state = "closed"
        record.save()
        return Response(self.get_serializer(record).data)
"""
_URLS = """
from django.urls import include, path
from rest_framework.routers import DefaultRouter

from api import views

router = DefaultRouter()
{routes}
urlpatterns = [path("api/", include(router.urls)), path("", include("mcp_tools.urls"))]
"""
_TOOLS = """
from api import views
from mcp_tools.drf import register_viewset

{registrations}
"""


def write_project(folder: Path, viewsets: int, *, register: bool) -> None:
    def repeat(template: str) -> str:
        return "".join(template.format(n=n) for n in range(viewsets))

    views = (_VIEWSET.format(n=n) + ("" if n % 5 else _ACTION) for n in range(viewsets))
    routes = repeat("router.register('records{n}', views.Record{n}ViewSet)\n")
    files = {
        "manage.py": _MANAGE,
        "settings.py": _SETTINGS,
        "api/__init__.py": "",
        "api/models.py": "from django.db import models\n" + repeat(_MODEL),
        "api/views.py": _VIEW_IMPORTS + "".join(views),
        "api/urls.py": _URLS.format(routes=routes),
    }
    if register:
        registrations = repeat("register_viewset(views.Record{n}ViewSet)\n")
        files["api/tools.py"] = _TOOLS.format(registrations=registrations)
    (folder / "api").mkdir(parents=True)
    for name, source in files.items():
        (folder / name).write_text(source)
