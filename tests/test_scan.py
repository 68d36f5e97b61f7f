"""manage.py mcp scan, on a site that has one of everything. This module is its URLconf."""

import io
import re
import sys
from types import ModuleType

import pytest
from django.contrib import admin
from django.contrib.auth import views as auth_views
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.http import HttpResponse
from django.urls import include, path
from django.views.decorators.csrf import csrf_exempt
from django.views.generic import RedirectView
from django.views.i18n import set_language
from ninja import NinjaAPI
from ninja.security import HttpBearer
from rest_framework.authentication import BaseAuthentication
from rest_framework.authtoken.views import obtain_auth_token
from rest_framework.response import Response
from rest_framework.schemas import get_schema_view
from rest_framework.views import APIView

import mcp_tools
from mcp_tools.pages import register_pages, rules
from mcp_tools.testing import MCPClient
from tests.support.http import text_of


def page(request):
    return HttpResponse("<main>Open today.</main>")


class Weather(APIView):
    def get(self, request):
        return Response({"sky": "clear"})


class PartnerKey(BaseAuthentication):
    def authenticate(self, request):
        return None


class Bearer(HttpBearer):
    def authenticate(self, request, token):
        return None


public, private = (
    NinjaAPI(urls_namespace="scan1", docs_decorator=login_required),
    NinjaAPI(urls_namespace="scan2", auth=Bearer()),
)


@public.get("/tides")
def tides(request):
    return {"tide": "high"}


@private.get("/moorings")
def moorings(request):
    return []


office = admin.AdminSite("back-office")
office.register(Group)

urlpatterns = [
    path("", include("mcp_tools.urls")),
    path("office/", office.urls),
    path("harbour/api/v1/weather/", Weather.as_view(), name="weather"),
    path("partners/", type("Feed", (Weather,), {"authentication_classes": [PartnerKey]}).as_view()),
    path("api-token-auth/", obtain_auth_token),
    path("schema/", get_schema_view()),
    path("public/", public.urls),
    path("public/v2/", private.urls),
    path("boats/", include(([path("", page, name="list"), path("1/", page, name="one")], "boats"))),
    *(path(f"{name}/", page, name=name) for name in ("trip_a", "trip_b", "trip_c", "about [us]")),
    path("trip/token/", page, name="trip_api_token"),
    path("login/", auth_views.LoginView.as_view(), name="login"),
    path("hook/", csrf_exempt(page), name="hook"),
    path("language/", set_language, name="set_language"),
    path("old/", RedirectView.as_view(url="/")),
]
HEADING = "in the tools.py of an installed app:\n"


@pytest.fixture(autouse=True)
def _site(settings, monkeypatch):
    settings.ROOT_URLCONF = __name__
    for name, empty in {"tools": {}, "left_out": {}, "_sources": []}.items():
        monkeypatch.setattr(mcp_tools.registry, name, empty)
    monkeypatch.setattr("mcp_tools.http.routes.discovered", [])
    before = rules.selections.pop(mcp_tools.registry, None)
    yield
    rules.selections.pop(mcp_tools.registry, None)
    if before is not None:
        rules.selections[mcp_tools.registry] = before


def scan():
    call_command("mcp", "scan", stdout=(printed := io.StringIO()))
    table, _, rest = printed.getvalue().partition("\n\n")
    return [re.split(r"  +", row) for row in table.splitlines()[1:]], rest


def paste(text):
    exec(text.partition(HEADING)[2], {})


def test_it_lists_what_could_be_opened_without_the_database():
    rows, text = scan()
    assert rows == [
        ["Admin", "back-office", "1 model", "no"],
        ["DRF", "/harbour/api/", "1 view", "no"],
        ["DRF", "/partners/", "1 view", "no"],
        ["Ninja", "/public/", "1 operation", "no"],
        ["Ninja", "/public/v2/", "1 operation", "no"],
        ["Pages", "tests", "6 views", "no"],
    ]
    assert "install django-mcp-tools" not in text
    assert "PartnerKey" in text and '\n# register_api("partners/")\n' in text
    assert f'\n# register_ninja("{__name__}.private", headers=...)\n' in text


def test_a_django_ninja_that_is_too_old_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "mcp_tools.ninja", raising=False)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.3.0")
    text = scan()[1]
    assert "extras: [ninja]" in text and "django-ninja is too old" in text


def test_its_lines_work_when_pasted(boss):
    paste(scan()[1])
    agent = MCPClient(boss)
    assert "clear" in text_of(agent.call_tool("get_weather"))
    assert "high" in text_of(agent.call_tool("tides"))
    assert '"count":0' in text_of(agent.call_tool("list_auth_group"))
    for url in ("/boats/1/", "/trip_b/", "/about%20%5Bus%5D/"):
        assert "Open today." in text_of(agent.call_tool("open_page", path=url))
    assert agent.call_tool("open_page", path="/hook/").is_error
    assert mcp_tools.registry.left_out == {}
    rows, text = scan()
    assert [where for _, where, _, state in rows if state != "yes"] == ["/partners/", "/public/v2/"]
    assert all(line.startswith("#") for line in text.partition(HEADING)[2].split("\n") if line)


def test_pasting_never_widens_what_is_partly_open():
    register_pages(["boats:*"], exclude=["boats:one"])
    rows, text = scan()
    assert ["Pages", "tests", "6 views", "partly"] in rows
    paste(text)
    assert '# register_pages(["about [[]us]", "boats:*", "trip_*"])' in text
    assert not rules.is_open(mcp_tools.registry, "boats:one")


def test_it_names_the_extras_that_are_missing(monkeypatch):
    rows, _ = scan()
    monkeypatch.delitem(sys.modules, "mcp_tools.drf")
    for library in ("drf_spectacular", "html_to_markdown"):
        monkeypatch.setitem(sys.modules, library, None)
    without, text = scan()
    assert without == rows
    assert "with its extras: [drf,pages]" in text and '\nregister_api("harbour/api/")\n' in text


def test_a_further_admin_site_is_imported_but_never_from_a_urlconf(settings, monkeypatch):
    home = ModuleType("harbour_admin")
    home.site = admin.AdminSite("2nd floor")
    home.site.register(Group)
    monkeypatch.setitem(sys.modules, home.__name__, home)
    settings.ROOT_URLCONF = (path("office/", office.urls), path("upstairs/", home.site.urls))
    text = scan()[1]
    assert "# Make the site 'back-office' in an admin.py" in text
    paste(text)
    assert mcp_tools.registry.tools["list_auth_group"].handler.admin.admin_site is home.site
    assert [state for *_, state in scan()[0]] == ["no", "yes"]


def test_a_site_with_no_url_names_and_no_api_prefix(settings, boss):
    views = [path(f"{name}/", Weather.as_view()) for name in "abcd"]
    settings.ROOT_URLCONF = (*views, path("", page))
    paste(text := scan()[1])
    assert 'register_api("")' in text and f'"{__name__}.*"' in text
    assert "Open today." in text_of(MCPClient(boss).call_tool("open_page", path="/"))
    assert "All of it is open" in scan()[1]
