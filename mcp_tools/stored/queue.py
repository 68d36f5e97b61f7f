"""Gets a stored call to a worker: one of Django's task framework, or else a thread of this process.

A message holds only the call's id, and the schema of a tenant that has its own table. Losing one,
or delivering it twice, does no harm.
"""

import logging
from concurrent.futures import Future, wait
from functools import cache, partial
from importlib import import_module
from typing import Any

import django
from django.conf import settings
from django.db import router, transaction
from django.utils.module_loading import import_string

from mcp_tools import tenants
from mcp_tools.conf import get_settings
from mcp_tools.models import StoredCall
from mcp_tools.threads.pool import Pool

THREADS = 8
# A queue knows its work only by name, as a message does.
TASK, WORKER = "mcp_tools.stored.tasks.run_stored_call", "mcp_tools.stored.worker.run"

logger = logging.getLogger("mcp_tools")

_local: set[Future[None]] = set()


def enqueue(call_id: str) -> None:
    """Once the current transaction commits."""
    transaction.on_commit(partial(_send, call_id), router.db_for_write(StoredCall))


def has_backend() -> bool:
    # Django's default would run the call inside the request that stores it.
    return bool(_backend()) and not _backend().endswith(".ImmediateBackend")


def framework() -> Any:
    """Django's own or its backport, whichever the backend is built on. A site may have both."""
    bases = import_string(_backend()).__mro__ if _backend() else ()
    is_backport = any(base.__module__.startswith("django_tasks.") for base in bases)
    return import_module("django_tasks" if is_backport or django.VERSION < (6,) else "django.tasks")


def require_backend() -> None:
    """Raises if it is so set up that no call could ever be queued. An outage is waited out."""
    if has_backend():
        import_string(TASK)


def drain() -> None:
    """Wait for the calls on this process's own threads, which would die with it."""
    while waiting := _local.copy():
        wait(waiting)


def _backend() -> str:
    alias = get_settings().TASK_OPTIONS.get("backend", "default")
    return str(getattr(settings, "TASKS", {}).get(alias, {}).get("BACKEND", ""))


def _send(call_id: str) -> None:
    if not has_backend():
        _local.add(future := _threads().submit(_run, call_id))
        future.add_done_callback(_local.discard)
        return
    try:
        import_string(TASK).enqueue(call_id, *filter(None, [tenants.home()]))
    except Exception:
        logger.exception("Could not queue the call %s. That will be tried again.", call_id)


def _run(call_id: str) -> None:
    try:
        import_string(WORKER)(call_id)
    except Exception:
        logger.exception("Could not run the call %s.", call_id)


@cache
def _threads() -> Pool:
    return Pool("mcp-background", THREADS)
