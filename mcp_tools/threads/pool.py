"""Bounded pools of persistent threads, which treat database connections as a request would."""

import atexit
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, TypeVar

from django.db import close_old_connections, reset_queries

from mcp_tools.conf import get_settings
from mcp_tools.protocol.errors import Unavailable

T = TypeVar("T")
Job = tuple[Future[Any], Callable[[], Any]]

CONTROL_THREADS = 4
CONTROL_QUEUE = 20_000
BACKLOG_GRACE = 3  # Seconds that an exiting process waits for its audit rows to be written.


class Pool(Executor):
    """Unlike ThreadPoolExecutor it refuses work when full, and never holds up the exit."""

    def __init__(self, name: str, size: int, queue: int) -> None:
        self._name, self._size, self._capacity = name, size, size + queue
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._load = 0

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with self._lock:
            if self._load >= self._capacity:
                raise Unavailable("The server is busy. Retry in a second.")
            self._load += 1
            if self._threads < min(self._load, self._size):
                self._threads += 1
                name = f"{self._name}-{self._threads}"
                threading.Thread(target=self._work, name=name, daemon=True).start()
        future: Future[T] = Future()
        self._jobs.put((future, partial(fn, *args, **kwargs)))
        return future

    def _work(self) -> None:
        while True:
            _run(self._jobs.get(), self._as_request)
            with self._lock:
                self._load -= 1

    @staticmethod
    def _as_request(work: Callable[[], T]) -> T:
        reset_queries()
        close_old_connections()
        try:
            return work()
        finally:
            close_old_connections()


class Lease(Executor):
    """One thread of a pool, taken at first use and kept until released.

    Django's async ORM needs the same thread for each query of a call, and most calls need none.
    """

    def __init__(self, pool: Callable[[], Pool]) -> None:
        self._pool = pool
        self._jobs: SimpleQueue[Job | None] | None = None
        self._released = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if self._released:  # A task that the handler left running.
            return self._pool().submit(fn, *args, **kwargs)
        if self._jobs is None:
            jobs: SimpleQueue[Job | None] = SimpleQueue()
            self._pool().submit(self._serve, jobs)
            self._jobs = jobs
        future: Future[T] = Future()
        self._jobs.put((future, partial(fn, *args, **kwargs)))
        return future

    def release(self) -> None:
        self._released = True
        if self._jobs is not None:
            self._jobs.put(None)

    @staticmethod
    def _serve(jobs: "SimpleQueue[Job | None]") -> None:
        for job in iter(jobs.get, None):
            _run(job, lambda work: work())


def _run(job: Job, call: Callable[[Callable[[], Any]], Any]) -> None:
    future, work = job
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call(work))
        except BaseException as error:
            future.set_exception(error)


@cache
def handlers() -> Pool:
    """For the project's code, which may take as long as it likes."""
    return Pool("mcp-handler", get_settings().THREADS, get_settings().MAX_QUEUED_CALLS)


@cache
def control() -> Pool:
    """For the server's own brief work, so that a cancellation never waits behind slow tools."""
    return Pool("mcp-control", CONTROL_THREADS, CONTROL_QUEUE)


@cache
def backlog() -> Pool:
    """For audit rows that are waiting for SQLite's write lock."""
    pool = Pool("mcp-backlog", 1, sys.maxsize)
    atexit.register(lambda: wait([pool.submit(lambda: None)], BACKLOG_GRACE))
    return pool
