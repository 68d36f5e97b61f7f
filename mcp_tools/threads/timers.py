"""Timers that need no event loop, and that cost next to nothing when cancelled in time."""

import logging
import threading
import time
from collections.abc import Callable
from functools import cache

from mcp_tools import tenants

TICK = 0.05

logger = logging.getLogger("mcp_tools")

_due: dict["Timer", float] = {}


class Timer:
    """Calls back on the one timer thread, at most a tick late. The callback must not block."""

    __slots__ = ("callback",)

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self.callback = tenants.bound(callback)
        _due[self] = time.monotonic() + seconds
        if not (wanted := _start()).is_set():
            wanted.set()

    def cancel(self) -> None:
        _due.pop(self, None)


@cache
def _start() -> threading.Event:
    wanted = threading.Event()
    threading.Thread(target=_run, args=[wanted], name="mcp-timers", daemon=True).start()
    return wanted


def _run(wanted: threading.Event) -> None:
    while wanted.wait():
        time.sleep(TICK)
        wanted.clear()
        _fire(time.monotonic())
        if _due:
            wanted.set()


def _fire(now: float) -> None:
    for timer, due in _due.copy().items():
        if due <= now and _due.pop(timer, None) is not None:
            try:
                timer.callback()
            except Exception:
                logger.exception("A timer failed.")
