"""Callers who want the same kind of work at the same time have it done once, for all of them."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from mcp_tools.threads import pool

T = TypeVar("T")
R = TypeVar("R")

PATIENCE = 0.25  # Seconds that a batch waits for the one before it.


class Batcher(Generic[T, R]):
    """Does one batch of work at a time. Items that arrive meanwhile make up the next.

    So a caller who is alone never waits, and no item gets a result from before it arrived.
    """

    def __init__(self, work: Callable[[list[T]], Sequence[R]]) -> None:
        """`work` gives one result for each item, in order. Its error is raised for them all."""
        self._work = work
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._begin_batch()

    def run(self, item: T) -> R:
        """The first thread to join a batch does the work."""
        results, position = self._join(item)
        if position == 0:
            self._do_batch()
        return results.result()[position]

    async def run_async(self, item: T) -> R:
        """Needs one thread of the pool for the batch, not one for each item."""
        results, position = self._join(item)
        if position == 0:
            try:
                pool.shared().submit(self._do_batch)
            except RuntimeError as error:  # No thread could start. Later items must not join this.
                self._end_batch()
                results.set_exception(error)
        return (await asyncio.wrap_future(results))[position]

    def _begin_batch(self) -> None:
        self._items: list[T] = []
        self._results: Future[Sequence[R]] = Future()
        self._results.set_running_or_notify_cancel()  # So that no one waiter can cancel it.

    def _end_batch(self) -> tuple[list[T], Future[Sequence[R]]]:
        with self._lock:
            batch = self._items, self._results
            self._begin_batch()
        return batch

    def _join(self, item: T) -> tuple[Future[Sequence[R]], int]:
        with self._lock:
            self._items.append(item)
            return self._results, len(self._items) - 1

    def _do_batch(self) -> None:
        has_turn = self._turn.acquire(timeout=PATIENCE)
        items, results = self._end_batch()
        try:
            results.set_result(self._work(items))
        except BaseException as error:
            results.set_exception(error)
        if has_turn:
            self._turn.release()
