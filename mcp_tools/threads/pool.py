"""One bounded pool of persistent threads, in which handlers can never take them all.

A job that runs a handler needs a seat, and there are fewer seats than threads. So authentication,
lists and cancellations never wait behind slow tools, and only a known caller waits for a seat.
"""

import operator
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from asgiref.sync import sync_to_async
from django.db import close_old_connections, reset_queries

from mcp_tools import tenants
from mcp_tools.conf import get_settings

T = TypeVar("T")

SPARE_THREADS = 4
SHARED_NAME = "mcp-worker"


class Job(NamedTuple):
    future: Future[Any]
    work: Callable[[], Any]
    is_seated: bool = False

    def run(self, before_result: Callable[[], None] = lambda: None) -> None:
        publish = None
        if self.future.set_running_or_notify_cancel():
            try:
                publish = partial(self.future.set_result, self.work())
            except BaseException as error:
                publish = partial(self.future.set_exception, error)
        before_result()
        if publish:
            publish()


class Pool(Executor):
    """Unlike ThreadPoolExecutor, it never holds up the process's exit."""

    def __init__(self, name: str, size: int, seats: int = 0) -> None:
        self._name, self._size, self._free_seats = name, size, seats
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._waiting: deque[Job] = deque()
        self._seated: set[int] = set()  # The ids of the threads that have a seat.
        self._lock = threading.Lock()
        self._threads = self._load = 0

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self.start(partial(_with_connections, partial(fn, *args, **kwargs)))

    def start(self, work: Callable[[], T], *, seated: bool = False) -> Future[T]:
        """Unlike submit(), this leaves the thread's database connections to `work`."""
        job = Job(Future(), tenants.bound(work), seated)
        with self._lock:
            if seated:
                self._waiting.append(job)
                self._fill_seat()
            else:
                self._start(job)
        return job.future

    def take_seat(self) -> bool:
        """Give the job on this thread a seat, if one is free, and so spare it a second hop."""
        thread = threading.get_ident()
        with self._lock:
            if self._free_seats and thread not in self._seated:
                self._free_seats -= 1
                self._seated.add(thread)
            return thread in self._seated

    def has_room(self, queue: int) -> bool:
        return bool(self._free_seats) or len(self._waiting) < queue

    def _fill_seat(self) -> None:
        if self._free_seats:
            self._free_seats -= 1
            self._start(self._waiting.popleft())

    def _start(self, job: Job) -> None:
        self._load += 1
        if self._threads < min(self._load, self._size):
            self._threads += 1
            name = f"{self._name}-{self._threads}"
            threading.Thread(target=self._work, name=name, daemon=True).start()
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            job = self._jobs.get()
            if job.is_seated:
                self._seated.add(threading.get_ident())
            job.run(before_result=self._vacate)
            del job  # Or an idle thread would keep its request.

    def _vacate(self) -> None:
        with self._lock:
            self._load -= 1
            if (thread := threading.get_ident()) in self._seated:
                self._seated.remove(thread)
                self._free_seats += 1
                if self._waiting:
                    self._fill_seat()


class _Door(Executor):
    """Pool.start() on the shared pool, as an executor."""

    def __init__(self, *, seated: bool) -> None:
        self._seated = seated

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return shared().start(partial(fn, *args, **kwargs), seated=self._seated)


class Lease(Executor):
    """One seated thread, taken at first use and kept until released.

    Django's async ORM needs the same thread for each query of a call, and most calls need none.
    It waits for a seat however long the queue is: a handler that has begun cannot be refused.
    """

    def __init__(
        self, around: Callable[[Callable[[], None]], None], when_idle: Callable[[], None]
    ) -> None:
        """`around` runs each use of a thread, and looks after its database connections."""
        self._around, self._when_idle = around, when_idle
        self._jobs: SimpleQueue[Job | None] | None = None
        self._unfinished: list[Future[Any]] = []
        self._is_released = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        job = Job(Future(), partial(fn, *args, **kwargs))
        if self._is_released:  # A task that the handler left running.
            return shared().start(partial(_with_connections, job.work), seated=True)
        if self._jobs is None:
            self._jobs = SimpleQueue()
            shared().start(partial(self._around, partial(_run_all, self._jobs)), seated=True)
        self._unfinished = [*(each for each in self._unfinished if not each.done()), job.future]
        self._jobs.put(job)
        return job.future

    def release(self) -> None:
        """Work that was given up on runs on, and `when_idle` is called only after it."""
        if self._is_released:
            return
        if all(each.done() for each in self._unfinished):
            self._when_idle()
        else:
            self.submit(self._when_idle)
        self._is_released = True
        if self._jobs is not None:
            self._jobs.put(None)


def _run_all(jobs: "SimpleQueue[Job | None]") -> None:
    for job in iter(jobs.get, None):
        job.run()


@cache
def shared() -> Pool:
    seats = get_settings().THREADS
    return Pool(SHARED_NAME, seats + SPARE_THREADS, seats)


def is_pool_thread() -> bool:
    return threading.current_thread().name.startswith(SHARED_NAME)


def on_pool(work: Callable[[], T]) -> Awaitable[T]:
    outcome: Awaitable[T] = bridge(seated=False)(_with_connections, work)
    return outcome


@cache
def bridge(*, seated: bool) -> Any:
    """An async operator.call() on the shared pool. The work must look after its connections."""
    door: Any = _Door(seated=seated)
    return sync_to_async(operator.call, thread_sensitive=False, executor=door)


def _with_connections(work: Callable[[], T]) -> T:
    """Treat the thread's database connections as a request would."""
    reset_queries()
    close_old_connections()
    try:
        return work()
    finally:
        close_old_connections()
