import gc
import threading
from unittest import mock

import pytest
from django.contrib.auth.models import Permission
from django.contrib.contenttypes.models import ContentType
from django.core.cache import cache
from django.db import connection, transaction
from django.db.backends.signals import connection_created
from django.dispatch import receiver

import mcp_tools
from mcp_tools import Registry
from mcp_tools.calls import catalog
from mcp_tools.models import AccessToken
from mcp_tools.testing import MCPClient
from tests.site.desk.models import Member
from tests.support.http import InProcess
from tests.support.sites import Sites

# Long files start early, so that no worker is left with one at the end. Those that mostly wait take
# turns with those that compute, so that the cores are busy throughout.
FIRST = [
    "changes/test_concurrency.py",
    "tenants/",
    "modeladmin/",
    "live/test_faults.py",
    "live/test_truthfulness.py",
    "live/test_withdrawal.py",
    "declarations/test_costs.py",
    "live/test_host_site.py",
    "live/test_stored.py",
    "oauth/test_every_way_in.py",
    "live/test_workers.py",
    "server/test_stopping.py",
    "transport/test_http.py",
    "live/",
    "server/test_shared_queries.py",
    "declarations/",
]


@receiver(connection_created)
def _poll_without_locks(connection, **kwargs):
    """In SQLite's shared memory a reader locks its table, and these threads outlive their test."""
    is_poller = threading.current_thread().name in ("mcp-bus", "mcp-heartbeat")
    if is_poller and connection.vendor == "sqlite":
        connection.connection.execute("PRAGMA read_uncommitted = ON")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    yield
    items.sort(key=_turn_of)


def _turn_of(item):
    turns = (turn for turn, start in enumerate(FIRST) if item.nodeid.startswith(f"tests/{start}"))
    return next(turns, len(FIRST))


def pytest_collection_finish():
    gc.freeze()  # All that has been imported is here to stay, so the collector need not visit it.


@pytest.fixture(scope="session")
def django_db_setup(django_db_setup, django_db_blocker):
    """After a flush, put the permissions back from a copy. Django would work them out again."""
    with django_db_blocker.unblock():
        copies = {model: list(model.objects.values_list()) for model in (ContentType, Permission)}

    def restore(*arguments):
        ContentType.objects.clear_cache()
        with transaction.atomic(), connection.cursor() as cursor:
            for model, rows in copies.items():
                columns = ", ".join(field.column for field in model._meta.fields)
                marks = ", ".join("%s" for _ in model._meta.fields)
                insert = f"INSERT INTO {model._meta.db_table} ({columns}) VALUES ({marks})"
                cursor.executemany(insert, rows)

    with mock.patch("django.core.management.commands.flush.emit_post_migrate_signal", restore):
        yield


@pytest.fixture(autouse=True)
def _fresh_caches():
    cache.clear()
    catalog.invalidate()


@pytest.fixture
def configure(settings):
    """Add to MCP_TOOLS for one test."""

    def configure(**values):
        settings.MCP_TOOLS = {**getattr(settings, "MCP_TOOLS", {}), **values}

    return configure


@pytest.fixture
def boss(db):
    return Member.objects.make("boss", is_superuser=True, is_staff=True)


@pytest.fixture
def clerk(db):
    return Member.objects.make("clerk")


@pytest.fixture
def registry():
    return Registry("test")


@pytest.fixture
def declare(monkeypatch):
    """Declare a tool on the routed registry, for one test."""
    monkeypatch.setattr(mcp_tools.registry, "tools", dict(mcp_tools.registry.tools))
    return mcp_tools.tool


@pytest.fixture
def mcp(registry, clerk):
    """A client of the test's own registry."""
    return MCPClient(clerk, registry=registry)


@pytest.fixture
def http(clerk):
    """A client of the routed endpoint, through Django's middleware."""
    return InProcess(token=AccessToken.objects.issue(clerk, "laptop")[1])


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    with Sites(tmp_path_factory) as sites:
        yield sites
