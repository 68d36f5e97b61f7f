import sys

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.urls import include, path, re_path
from oauth2_provider.views import AuthorizationView

import mcp_tools
from mcp_tools import Registry
from mcp_tools.conf import OAUTH_AUTHENTICATION
from mcp_tools.urls import endpoint
from tests.declarations.test_contracts import Tree
from tests.site.desk.tools import staff

OAUTH = {"AUTHENTICATION_CLASSES": [OAUTH_AUTHENTICATION]}
SHARED_CACHE = {"default": {"BACKEND": "django.core.cache.backends.db.DatabaseCache"}}


def problems(deploy=False):
    found = checks.run_checks(tags=["mcp_tools"], include_deployment_checks=deploy)
    assert all(problem.hint for problem in found)
    return sorted(problem.id.removeprefix("mcp_tools.") for problem in found)


def urls(*patterns):
    return type("URLs", (), {"urlpatterns": list(patterns)})


def test_a_sound_site_has_no_problems(settings):
    settings.MCP_TOOLS, settings.CACHES = OAUTH, SHARED_CACHE
    assert problems(deploy=True) == []


@pytest.mark.parametrize(
    "changes, expected",
    [
        ({"MCP_TOOLS": {"ALLOW_ANONYMUS": True}}, ["W001"]),
        (
            {"MCP_TOOLS": {"CHANGES_EXCLUDE": ["dsk", "desk.Nte", "desk.note", "AUTH"]}},
            ["W018"] * 2,
        ),
        ({"MCP_TOOLS": {"EXCLUDE_APPS": ["nope", "auth", "django.contrib.auth"]}}, ["W018"]),
        ({"MCP_TOOLS": {"AUTHENTICATION_CLASSES": ["no.Such"]}}, ["E001"]),
        ({"MCP_TOOLS": {"CALL_MIDDLEWARE": ["no.such"]}}, ["E009"]),
        (
            {"ROOT_URLCONF": urls(re_path("^mcp$", print), path("", include("tests.site.urls")))},
            ["W009"],
        ),
        ({"MCP_TOOLS": {"BUS": "channels"}}, ["E002"]),
        (
            {
                "MCP_TOOLS": {"BUS": "channels"},
                "CHANNEL_LAYERS": {"default": {"BACKEND": "channels.layers.InMemoryChannelLayer"}},
            },
            ["E003"],
        ),
        ({"ROOT_URLCONF": urls()}, ["W002", "W002"]),
        (
            {"ROOT_URLCONF": urls(*endpoint("a"), *endpoint("b", registry=Registry("staff")))},
            ["E004"],
        ),
        (
            {
                "MCP_TOOLS": OAUTH,
                "ROOT_URLCONF": urls(
                    path("", include("mcp_tools.urls")), *endpoint("s", registry=staff)
                ),
            },
            ["E007", "W020"],
        ),
        ({"MCP_TOOLS": OAUTH, "OAUTH2_PROVIDER": {}}, ["E008"]),
        (
            {
                "MCP_TOOLS": OAUTH,
                "ROOT_URLCONF": urls(
                    path("", include("tests.site.urls")),
                    path("authorize/", AuthorizationView.as_view()),
                ),
            },
            ["W023"],
        ),
        ({"MCP_TOOLS": OAUTH, "LOGIN_URL": "admin:login"}, ["W022"]),
        (
            {
                "MCP_TOOLS": OAUTH,
                "LOGIN_URL": "/api/",
                "MIDDLEWARE": ["django.contrib.auth.middleware.LoginRequiredMiddleware"],
                "ROOT_URLCONF": urls(
                    path("api/", lambda request: None), path("", include("tests.site.urls"))
                ),
            },
            ["W021"],
        ),
    ],
)
def test_set_up_mistakes(settings, changes, expected):
    for name, value in changes.items():
        setattr(settings, name, value)
    assert problems() == expected


def test_a_setting_of_the_wrong_kind_is_named(configure):
    configure(AUDIT="some")
    with pytest.raises(ImproperlyConfigured, match=r"MCP_TOOLS\['AUDIT'\]: .*'all'"):
        problems()


def test_no_tools_at_all(monkeypatch):
    for registry in (mcp_tools.registry, staff):
        for kind in ("tools", "resources", "prompts"):
            monkeypatch.setattr(registry, kind, {})
    assert problems() == ["W003"]


def plain(): ...
def recursive(tree: Tree): ...


@pytest.mark.parametrize(
    "handler, options, expected",
    [
        (plain, {"description": ""}, ["W004"]),
        (plain, {"name": "shop.find"}, ["W005"]),
        (plain, {"name": "x" * 65}, ["W005"]),
        (plain, {"description": "x" * 2049}, ["W006"]),
        (recursive, {}, ["W007"]),
        (recursive, {"min_revision": "2026-07-28"}, []),
    ],
)
def test_tools_that_would_confuse_a_client(declare, handler, options, expected):
    declare(handler, **{"description": "Fine.", **options})
    assert problems() == expected


def test_deployment_risks(settings):
    settings.MCP_TOOLS = {**OAUTH, "ALLOW_ANONYMOUS": True, "EXPOSE_ERRORS": True}
    settings.OAUTH2_PROVIDER = {**settings.OAUTH2_PROVIDER, "PKCE_REQUIRED": False}
    assert problems(deploy=True) == ["W010", "W011", "W012", "W013"]
    found = {
        each.id: each.msg
        for each in checks.run_checks(tags=["mcp_tools"], include_deployment_checks=True)
    }
    assert "write_note" in found["mcp_tools.W010"] and "delete_notes" not in found["mcp_tools.W010"]


def test_persistent_connections_are_named_once_wherever_asgi_may_be_in_use(settings, monkeypatch):
    settings.CACHES = SHARED_CACHE
    monkeypatch.setitem(settings.DATABASES["default"], "CONN_MAX_AGE", None)
    assert (problems(), problems(deploy=True)) == ([], ["W014"])
    settings.ASGI_APPLICATION = "tests.site.asgi.view"
    assert problems() == problems(deploy=True) == ["W014"]


def test_tracing_needs_its_extra(configure, monkeypatch):
    configure(TRACING=True)
    assert problems() == []
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    assert problems() == ["E010"]
