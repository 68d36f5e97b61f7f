from functools import partial

import django.test.utils
import pytest

from mcp_tools.asgi import MCPRouter


@pytest.fixture(scope="session")
def django_db_setup(django_test_environment, django_db_blocker):
    with django_db_blocker.unblock():
        databases = django.test.utils.setup_databases(verbosity=0, interactive=False)
    yield
    with django_db_blocker.unblock():
        django.test.utils.teardown_databases(databases, verbosity=0)


@pytest.fixture(autouse=True)
def _router_skips_middleware(monkeypatch, settings):
    router = partial(MCPRouter, skip_middleware=settings.MIDDLEWARE)
    monkeypatch.setattr("tests.support.http.MCPRouter", router)
