"""Where a request's blocking code runs. Each way into the server brings its own host."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any, TypeVar

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.http import HttpRequest

from mcp_tools.server import threads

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

    def lend_thread(self) -> AbstractAsyncContextManager[Any]:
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

    def lend_thread(self) -> AbstractAsyncContextManager[Any]:
        return leased_thread(threads.handlers)


async def on_pool(func: Callable[[], T], pool: Any = None) -> T:
    return await sync_to_async(func, thread_sensitive=False, executor=pool or threads.control())()


@asynccontextmanager
async def leased_thread(pool: Callable[[], threads.Pool]) -> AsyncIterator[None]:
    lease = threads.Lease(pool)
    try:
        async with ThreadSensitiveContext(executor=lease):
            yield
    finally:
        lease.release()
