"""Where a request's blocking code runs. Each way into the server brings its own host."""

from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from asgiref.sync import SyncToAsync, ThreadSensitiveContext, sync_to_async
from django.http import HttpRequest

from mcp_tools.threads import pool as threads

T = TypeVar("T")


class Host:
    """Runs everything on the thread that the request came in on."""

    # Whether nothing can be sent until the request's thread is at rest.
    holds_response = False

    def __init__(self, request: HttpRequest) -> None:
        self.request = request

    async def run(self, func: Callable[[], T], *, slow: bool = False) -> T:
        """`slow` marks work that runs a handler."""
        return await sync_to_async(func)()

    def lend_thread(self) -> AbstractContextManager[Any]:
        """Inside this, sync_to_async() has a thread that no other request shares."""
        return nullcontext()

    async def rest(self) -> None:
        """A long wait begins, and from here on the request's code runs only through again()."""

    async def again(self, work: Callable[["Host"], Awaitable[T]], *, slow: bool = False) -> T:
        """Do more work after a wait, as though the request had just arrived."""
        return await work(self)


class PoolHost(Host):
    async def run(self, func: Callable[[], T], *, slow: bool = False) -> T:
        return await on_pool(func, threads.handlers() if slow else threads.control())

    def lend_thread(self) -> AbstractContextManager[Any]:
        return LeasedThread(threads.handlers)


async def on_pool(func: Callable[[], T], pool: threads.Pool | None = None) -> T:
    executor: Any = pool or threads.control()
    return await sync_to_async(func, thread_sensitive=False, executor=executor)()


class LeasedThread:
    """Inside this, sync_to_async() runs on one thread of the pool, taken only if needed.

    asgiref's own way, a ThreadSensitiveContext for each call, costs a tenth of a quick call. So
    all calls share one, whose executor looks up the current lease.
    """

    __slots__ = ("_lease", "_tokens")

    def __init__(self, pool: Callable[[], threads.Pool]) -> None:
        self._lease = threads.Lease(pool)

    def __enter__(self) -> None:
        self._tokens = _lease.set(self._lease), SyncToAsync.thread_sensitive_context.set(_shared)

    def __exit__(self, *error: object) -> None:
        self._lease.release()
        _lease.reset(self._tokens[0])
        SyncToAsync.thread_sensitive_context.reset(self._tokens[1])


class _CurrentLease(Executor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return _lease.get().submit(fn, *args, **kwargs)


_lease: ContextVar[threads.Lease] = ContextVar("lease")
_shared = ThreadSensitiveContext()
SyncToAsync.context_to_thread_executor[_shared] = _CurrentLease()
