import gc
import threading
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import hypothesis
import pytest
from _pytest import runner
from django.contrib.auth.models import Permission
from django.contrib.contenttypes.models import ContentType
from django.core.cache import cache
from django.core.management.color import no_style
from django.db import connection, transaction
from django.db.backends.signals import connection_created
from django.dispatch import receiver
from hypothesis.internal.conjecture import providers

import mcp_tools
from mcp_tools import Registry
from mcp_tools.calls import catalog
from mcp_tools.database import rows
from mcp_tools.models import AccessToken, Event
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
HAS_DATABASE = pytest.StashKey[bool]()

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")
# It would also draw on the literals of whichever of our modules the earlier tests have imported.
mock.patch.object(providers, "_get_local_constants", providers.Constants).start()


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


def pytest_runtest_protocol(item, nextitem):
    return runner.pytest_runtest_protocol(item, nextitem)


# CPython keeps frames in blocks of 16 KB, and asks the system for one whenever a call overflows the
# last. At a test's depths, that takes a tenth of the time. A huge frame gets a far larger block.
pytest_runtest_protocol.__code__ = pytest_runtest_protocol.__code__.replace(co_stacksize=2**16)


@pytest.fixture(scope="session")
def django_db_setup(django_db_setup, django_db_blocker, pytestconfig):
    """After a flush, put the permissions back from a copy. Django would work them out again."""
    pytestconfig.stash[HAS_DATABASE] = True
    with django_db_blocker.unblock():
        copies = {model: list(model.objects.values_list()) for model in (ContentType, Permission)}

    def restore(*arguments):
        ContentType.objects.clear_cache()
        with transaction.atomic(), connection.cursor() as cursor:
            for model, values in copies.items():
                columns = ", ".join(field.column for field in model._meta.fields)
                marks = ", ".join("%s" for _ in model._meta.fields)
                insert = f"INSERT INTO {model._meta.db_table} ({columns}) VALUES ({marks})"
                cursor.executemany(insert, values)

    with mock.patch("django.core.management.commands.flush.emit_post_migrate_signal", restore):
        yield


@pytest.fixture(autouse=True)
def _fresh_caches():
    cache.clear()
    catalog.invalidate()
    rows._next_sweeps.clear()  # Or whether a sweep is due would depend on the tests before.


@pytest.fixture(autouse=True, scope="module")
def _fresh_keys(django_db_blocker, pytestconfig):
    """So that a file's rows get the same keys, whichever files its worker has run before it."""
    yield
    if HAS_DATABASE not in pytestconfig.stash:
        return
    with django_db_blocker.unblock(), connection.cursor() as cursor:
        # The bus outlives a file, and would take a new event with an old key for one it has seen.
        tables = {*connection.introspection.table_names(cursor)} - {Event._meta.db_table}
        if connection.vendor == "sqlite":
            cursor.execute("DELETE FROM sqlite_sequence WHERE name <> %s", [Event._meta.db_table])
        models = connection.introspection.installed_models(tables)
        for statement in connection.ops.sequence_reset_sql(no_style(), models):
            cursor.execute(statement)


@pytest.fixture(autouse=True)
def recheck_after():
    """Set how long a call runs before its access is checked again. No mere pause lasts so long."""
    with pytest.MonkeyPatch.context() as patch:

        def recheck_after(seconds):
            for module in ("calls.pipeline", "sources.lists"):
                patch.setattr(f"mcp_tools.{module}.RECHECK_AFTER", timedelta(seconds=seconds))

        recheck_after(3600)
        yield recheck_after


@pytest.fixture
def advance_timers(monkeypatch):
    """Stop the clock of the time limits. This moves it on by some seconds."""
    readings = [time.monotonic()]
    clock = SimpleNamespace(monotonic=lambda: readings[-1], sleep=time.sleep)
    monkeypatch.setattr("mcp_tools.threads.timers.time", clock)
    return lambda seconds: readings.append(readings[-1] + seconds)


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
