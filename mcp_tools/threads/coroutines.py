"""Running a coroutine from blocking code."""

import asyncio
import contextvars
import sys
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor, Future
from functools import cache, partial
from typing import Any, TypeVar

from asgiref.sync import ThreadSensitiveContext, async_to_sync

from mcp_tools import tenants
from mcp_tools.threads.pool import Job

T = TypeVar("T")

MAX_GEVENT_THREADS = 1_000  # gunicorn's default for the requests of one gevent worker.


def run_without_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never really waits, so that one body of code serves WSGI and ASGI."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    coroutine.close()
    raise RuntimeError(f"{coroutine!r} waited for something, and there is no event loop.")


def wait_for(awaitable: Awaitable[T]) -> T:
    """As async_to_sync(), but without disturbing the other greenlets of a gevent worker."""
    monkey = sys.modules.get("gevent.monkey")
    with tenants.carried():
        if monkey and monkey.is_module_patched("threading"):
            return _wait_in_greenlet(awaitable)
        return async_to_sync(_awaited)(awaitable)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable


def _wait_in_greenlet(awaitable: Awaitable[T]) -> T:
    # Under gevent, asgiref's thread is a greenlet. Every other greenlet would see its running
    # loop, and Django would refuse their queries. So the loop gets a thread of the system's.
    inbox, outcome = _Inbox(), Future[T]()

    async def main() -> T:
        async with ThreadSensitiveContext(executor=inbox):
            return await awaitable

    job = Job(outcome, partial(contextvars.copy_context().run, asyncio.run, main()))
    _system_threads(inbox.hub).spawn(job.run).rawlink(lambda done: inbox.jobs.put(None))
    for each in iter(inbox.jobs.get, None):
        each.run()
    return outcome.result()


class _Inbox(Executor):
    """Brings the coroutine's sync_to_async() calls back to the waiting greenlet's connections."""

    def __init__(self) -> None:
        import gevent.queue

        self.hub, self.jobs = gevent.get_hub(), gevent.queue.Queue[Job | None]()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        job = Job(Future(), partial(fn, *args, **kwargs))
        self.hub.loop.run_callback_threadsafe(self.jobs.put, job)
        return job.future


@cache
def _system_threads(hub: Any) -> Any:
    # Not the hub's own pool, whose ten threads also look up the site's host names.
    from gevent.threadpool import ThreadPool

    return ThreadPool(MAX_GEVENT_THREADS, hub, idle_task_timeout=60)
