"""THROTTLE is exact, whichever cache counts it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mcp_tools.calls import limits


@pytest.fixture(params=["locmem.LocMemCache", "filebased.FileBasedCache"], autouse=True)
def _backend(request, settings, tmp_path):
    backend = f"django.core.cache.backends.{request.param}"
    settings.CACHES = {"default": {"BACKEND": backend, "LOCATION": str(tmp_path)}}


@pytest.fixture
def let_pass(monkeypatch):
    def let_pass(seconds):
        now = time.time() + seconds
        monkeypatch.setattr(time, "time", lambda: now)

    return let_pass


def wait_after(rate, identity="ann"):
    """The seconds that a call is told to wait, or 0 if it may go ahead."""
    try:
        limits.throttle(rate, identity)
    except limits.Limited as refusal:
        return refusal.retry_after
    return 0


def test_parallel_calls_get_exactly_the_rate():
    assert wait_after("25/hour") == 0
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(wait_after, ["25/hour"] * 60)).count(0) == 24
    assert wait_after("25/hour", "bob") == 0


def test_a_count_lasts_for_its_period_whatever_the_caches_own_timeout(let_pass):
    let_pass(0)
    assert [wait_after("2/hour") for _ in range(3)] == [0, 0, 3600]
    let_pass(3000)
    assert wait_after("2/hour") == 600
    let_pass(601)
    assert [wait_after("2/hour") for _ in range(3)] == [0, 0, 3600]


def test_steady_use_does_not_lengthen_a_period(let_pass):
    for _ in range(12):
        let_pass(25)
        assert wait_after("3/min") == 0
