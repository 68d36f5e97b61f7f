"""A tool's own rate limit, which the database counts."""

import io
from datetime import timedelta

import pytest
from django.core.cache import cache
from django.core.cache.backends.locmem import LocMemCache
from django.core.management import call_command
from django.utils import timezone

from mcp_tools import ToolError
from mcp_tools.models import RateCount, ToolSetting
from mcp_tools.testing import MCPClient
from tests.support.http import text_of


class Resting(LocMemCache):
    """Answers as pymemcache does for a second after its server has failed."""

    def add(self, *args, **kwargs):
        return False

    incr = add


@pytest.fixture
def vault(registry):
    runs = []

    @registry.tool(throttle="2/day")
    def open_vault():
        runs.append(1)
        raise ToolError("It is empty.")

    return runs


def test_neither_a_rollback_nor_an_eviction_gives_a_call_back(vault, mcp, boss, registry):
    for _ in range(3):
        last = mcp.call_tool("open_vault")
        cache.clear()
    assert len(vault) == 2 and "2/day, is used up. Retry in 86" in text_of(last)
    MCPClient(boss, registry=registry).call_tool("open_vault")
    assert len(vault) == 3


def test_a_refused_call_uses_nothing_up_and_a_new_period_starts_afresh(vault, mcp):
    for _ in range(5):
        mcp.call_tool("open_vault")
    ToolSetting.objects.create(registry="test", name="open_vault", throttle="3/day")
    for _ in range(2):
        mcp.call_tool("open_vault")
    assert len(vault) == 3
    RateCount.objects.update(expires_at=timezone.now())
    for _ in range(4):
        mcp.call_tool("open_vault")
    assert len(vault) == 6


@pytest.mark.parametrize("by", ["cleanup", "a new count"])
def test_old_counts_are_deleted(vault, mcp, monkeypatch, django_capture_on_commit_callbacks, by):
    RateCount.objects.create(key="old", expires_at=timezone.now() - timedelta(seconds=1))
    monkeypatch.setattr("mcp_tools.database.rows._next_sweeps", {})
    with django_capture_on_commit_callbacks(execute=by != "cleanup"):
        mcp.call_tool("open_vault")
    if by == "cleanup":
        call_command("mcp", "cleanup", stdout=io.StringIO())
    assert RateCount.objects.get().key != "old"


def test_a_cache_that_gives_no_count_is_down(declare, http, settings, configure):
    declare(lambda: "ran", name="rare", throttle="1/day")
    settings.CACHES = {"default": {"BACKEND": f"{__name__}.Resting"}}
    assert http.start("rare").status == 503
    configure(THROTTLE=None)
    assert http.text("rare") == "ran" and "used up" in text_of(http.call("rare"))
