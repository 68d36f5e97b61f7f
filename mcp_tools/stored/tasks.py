"""The one task that this app queues. Workers find it by its path, so it must not move."""

from importlib import import_module

import django

from mcp_tools.conf import get_settings
from mcp_tools.stored import worker

_tasks = import_module("django.tasks" if django.VERSION >= (6, 0) else "django_tasks")


@_tasks.task(**get_settings().TASK_OPTIONS)  # type: ignore[untyped-decorator]
def run_stored_call(call_id: str) -> None:
    worker.run(call_id)
