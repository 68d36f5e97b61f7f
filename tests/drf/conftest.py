import sys
import threading

import pytest

import mcp_tools
from mcp_tools.declarations.registry import built_in_sources
from mcp_tools.drf import register_api
from mcp_tools.urls import endpoint
from tests.site.desk.tools import staff
from tests.test_checks import urls

current, passes, handled = threading.local(), [], []


def tenant_of_api(get_response):
    def middleware(request):
        passes.append((request.method, request.path))
        if request.path.startswith("/api/teams/"):
            current.team = request.path.split("/")[3]
        elif request.path.startswith("/api/") and not request.path.startswith("/api/a"):
            current.team = request.user.team
        try:
            return get_response(request)
        finally:
            current.team = None

    return middleware


@pytest.fixture
def site_built_ins():
    """A test that asks for this has run_batch, query_data and the like, as a real site does."""


@pytest.fixture(autouse=True)
def _only_the_apis_tools(request, monkeypatch):
    def others(registry):
        tools = (tool for source in built_in_sources for tool in source(registry))
        return [tool for tool in tools if not tool.needs_site_tools]

    if "site_built_ins" not in request.fixturenames:
        monkeypatch.setattr(
            sys.modules[mcp_tools.Registry.__module__], "built_in_sources", [others]
        )


@pytest.fixture
def site(settings, monkeypatch):
    """Route the endpoints, and these patterns."""
    monkeypatch.setattr(mcp_tools.registry, "left_out", {})

    def site(*patterns):
        settings.ROOT_URLCONF = urls(
            *endpoint("mcp"), *endpoint("staff", registry=staff), *patterns
        )

    return site


@pytest.fixture
def serve(site, registry):
    def serve(*patterns):
        site(*patterns)
        register_api("api/", writes=True, registry=registry)

    return serve


@pytest.fixture
def tenants(settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "tests.drf.conftest.tenant_of_api"]
    passes.clear()
    handled.clear()
