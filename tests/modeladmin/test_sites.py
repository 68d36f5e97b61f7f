"""A project that routes an AdminSite of its own, and not Django's."""

import types

import pytest
from django.contrib import admin
from django.contrib.admin.sites import all_sites
from django.test import Client
from django.urls import path, reverse

from mcp_tools import Registry
from mcp_tools.modeladmin import register_admin
from mcp_tools.models import AccessToken, Session, ToolCall
from tests.modeladmin.library.models import Author


@pytest.fixture
def route(settings):
    """Gives a registry with what a bare register_admin() makes of these sites."""
    routed = []

    def route(*sites):
        routed.extend(sites)
        for site in sites:
            site.register(Author, ordering=["name"])
        settings.ROOT_URLCONF = urls = types.ModuleType("urls")
        urls.urlpatterns = [path(f"{site.name}/", site.urls) for site in sites]
        registry = Registry("own")
        register_admin(registry=registry)
        return registry

    yield route
    all_sites.difference_update(routed)


def browser_of(agent):
    browser = Client()
    browser.force_login(agent.user)
    return browser


@pytest.mark.parametrize("name", ["admin", "staff"])
def test_the_only_routed_site_has_the_tools_and_our_pages(route, agent, monkeypatch, name):
    monkeypatch.delitem(admin.site._registry, Session)
    boss = agent("boss", registry=route(admin.AdminSite(name)))
    assert boss.value("list_library_author")["count"] == 3
    assert reverse(f"{name}:index")  # So that the resolvers have cached what they know.
    browser = browser_of(boss)
    for page in ("", "mcp_tools/", "library/", "mcp_tools/toolcall/"):
        assert browser.get(f"/{name}/{page}").status_code == 200
    assert f"/{name}/mcp_tools/accesstoken/" in browser.get(f"/{name}/").text
    assert browser.get(f"/{name}/mcp_tools/session/").status_code == 404
    assert Client().get(f"/{name}/mcp_tools/toolcall/").status_code == 302


def test_among_several_sites_none_is_guessed(route, boss):
    sites = admin.AdminSite("staff"), admin.AdminSite("portal")
    registry = route(*sites)
    assert registry.tools == {}
    assert "one that is: 'staff', 'portal'" in registry.left_out["AdminSite 'admin'"]
    assert browser_of(boss).get("/staff/").status_code == 200
    assert not any(site.is_registered(ToolCall) for site in sites)


def test_a_site_with_a_second_factor_says_why_it_has_no_tools(route, agent, settings):
    otp = pytest.importorskip("django_otp.admin")
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django_otp.middleware.OTPMiddleware"]

    class StaffSite(otp.OTPAdminSite):  # As in the manual.
        def has_permission(self, request):
            if isinstance(getattr(request, "auth", None), AccessToken):
                return admin.AdminSite.has_permission(self, request)
            return super().has_permission(request)

    def with_token(name, registry):
        return agent(name, registry=registry, auth=AccessToken(user=agent(name).user))

    closed = route(otp.OTPAdminSite())
    assert with_token("boss", closed).tools() == {}
    [warning] = closed.tools["list_library_author"].handler.check()
    assert "second factor" in warning.msg
    opened = route(StaffSite())
    assert opened.tools["list_library_author"].handler.check() == []
    assert with_token("boss", opened).value("list_library_author")["count"] == 3
    assert with_token("visitor", opened).tools() == agent("boss", registry=opened).tools() == {}
    assert browser_of(agent("boss")).get("/otpadmin/").status_code == 302
