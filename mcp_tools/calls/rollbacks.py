"""Tidying up outside the database after a tool's transaction fails. Django has only on_commit()."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("mcp_tools")

_hooks: ContextVar[list[Callable[[], None]] | None] = ContextVar("rollback_hooks", default=None)


def on_rollback(hook: Callable[[], None]) -> None:
    """A failure can leave some databases committed, so the hook must look at what is there."""
    if (hooks := _hooks.get()) is not None:
        hooks.append(hook)


@contextmanager
def running_hooks() -> Iterator[None]:
    """Goes around a transaction. If that succeeds, one further out may yet roll it back."""
    hooks: list[Callable[[], None]] = []
    token = _hooks.set(hooks)
    try:
        yield
    except BaseException:
        for hook in hooks:
            try:
                hook()
            except Exception:
                logger.exception("Could not tidy up after a call that rolled back.")
        raise
    finally:
        _hooks.reset(token)
    for hook in hooks:
        on_rollback(hook)
