import pytest
from django.urls import path
from ninja import NinjaAPI
from ninja.security import django_auth

from mcp_tools.ninja import register_ninja
from tests.drf.conftest import _only_the_apis_tools, site, site_built_ins  # noqa: F401


@pytest.fixture
def api(request):
    # Before 1.6, django-ninja refuses a namespace that the process has had already.
    return NinjaAPI(auth=django_auth, urls_namespace=request.node.name)


@pytest.fixture
def serve(site, api, registry):  # noqa: F811
    """Route and register the test's API, once it has all its operations."""

    def serve(prefix="api/", **options):
        site(path(prefix, api.urls))
        register_ninja(api, **{"writes": True, "registry": registry, **options})

    return serve
