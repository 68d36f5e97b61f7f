"""The one task that this app queues. Workers find it by its path, so it must not move."""

from mcp_tools import tenants
from mcp_tools.conf import get_settings
from mcp_tools.stored import queue, worker


@queue.framework().task(**get_settings().TASK_OPTIONS)  # type: ignore[untyped-decorator]
def run_stored_call(call_id: str, tenant: str = "") -> None:
    with tenants.activated(tenant):
        worker.run(call_id)
