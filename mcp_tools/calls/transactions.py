"""A tool's transaction, which may span databases, and what can truly be said of how it ended."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, router, transaction

from mcp_tools.calls import failures
from mcp_tools.calls.state import CallState
from mcp_tools.models import SpentState, ToolCall, sqlite

NO_EFFECT = "It changed nothing."
_CHECK = "so check before calling it again."
_POSTGRES_ABORTED = 3  # libpq's PQTRANS_INERROR.

Hook = Callable[[], None]

logger = logging.getLogger("mcp_tools")

_rollback_hooks: ContextVar[list[Hook] | None] = ContextVar("rollback_hooks", default=None)


class _RollBack(Exception):
    pass


def databases(with_audit: bool) -> list[str]:
    """Those that a tool's transaction covers, in the order in which they commit."""
    every = configured()
    if DEFAULT_DB_ALIAS in every:
        aliases = [alias for alias in every if connections.settings[alias]["ATOMIC_REQUESTS"]]
        aliases.append(DEFAULT_DB_ALIAS)
    else:
        aliases = list(every)
    aliases.append(router.db_for_write(SpentState))
    if with_audit:  # Last, so that no row claims a write that failed.
        aliases.append(router.db_for_write(ToolCall))
    return [alias for index, alias in enumerate(aliases) if alias not in aliases[index + 1 :]]


def effect_of_rollback(aliases: list[str]) -> str:
    if not aliases:
        return f"It may have made changes, {_CHECK}"
    if others := [alias for alias in configured() if alias not in aliases]:
        return f"It may have made changes to {_named(others)}, though to no other, {_CHECK}"
    return NO_EFFECT


@contextmanager
def atomic(aliases: list[str], state: CallState, subject: str) -> Iterator[None]:
    """Raises CommitFailed if an error at the commit leaves some writes in place, or in doubt."""
    own = [alias for alias in aliases if not connections[alias].in_atomic_block]
    committed: list[str] = []
    hooks: list[Hook] = []
    is_committing, token = False, _rollback_hooks.set(hooks)
    try:
        with _nested(aliases, lambda: state.cancelled, own, committed):
            yield
            if len(own) > 1:
                _check_constraints(own)
            is_committing = True
    except BaseException as error:
        _run_all(hooks)
        if not isinstance(error, Exception):
            raise
        if own and committed == own:
            # An on_commit() hook failed. The write stands, and an error would invite a second.
            failures.crash(error, subject)
        elif own and is_committing and failures.is_outage(error):
            raise failures.CommitFailed(f"Its changes may have been saved, {_CHECK}") from error
        elif committed:
            effect = f"Any changes to {_named(committed)} were saved, and no others, {_CHECK}"
            raise failures.CommitFailed(effect) from error
        else:
            raise
    finally:
        _rollback_hooks.reset(token)
    for hook in hooks:  # A transaction further out may yet roll this one back.
        on_rollback(hook)


def on_rollback(hook: Hook) -> None:
    """Tidy up outside the database if the tool's transaction fails. Django has only on_commit().

    A failure can leave some databases committed, so the hook must look at what is there.
    """
    if (hooks := _rollback_hooks.get()) is not None:
        hooks.append(hook)


@contextmanager
def rolled_back(aliases: list[str], state: CallState, subject: str) -> Iterator[None]:
    with suppress(_RollBack), atomic(aliases, state, subject):
        yield
        raise _RollBack


def check_intact() -> None:
    """A transaction in which an error was swallowed rolls back at its commit, with no word."""
    for connection in connections.all(initialized_only=True):
        if connection.in_atomic_block and _is_doomed(connection):
            raise transaction.TransactionManagementError(
                f"The tool returned, but its transaction on {connection.alias!r} can only roll "
                "back. Wrap a query whose error you catch in transaction.atomic()."
            )


@contextmanager
def _nested(
    aliases: list[str], give_up: Callable[[], bool], own: list[str], committed: list[str]
) -> Iterator[None]:
    if not aliases:
        yield
        return
    first, *others = aliases
    with ExitStack() as rest:
        rest.enter_context(_nested(others, give_up, own, committed))
        with sqlite.atomic(first, give_up):
            if first in own:
                # Ahead of the project's hooks, which must not run until every database commits.
                transaction.on_commit(lambda: committed.append(first), first)
                transaction.on_commit(rest.close, first)
            yield


def _run_all(hooks: list[Hook]) -> None:
    while hooks:
        try:
            hooks.pop(0)()
        except Exception:
            logger.exception("Could not tidy up after a call that rolled back.")


def _check_constraints(aliases: list[str]) -> None:
    """Deferred ones are the usual cause of a failed commit, so find out before the first."""
    for alias in aliases[1:]:
        if connections[alias].vendor == "postgresql":  # Elsewhere it would read every table.
            connections[alias].check_constraints()


def _is_doomed(connection: Any) -> bool:
    if connection.needs_rollback or sqlite.has_rolled_back(connection):
        return True
    is_postgres = connection.vendor == "postgresql"
    return is_postgres and bool(connection.connection.info.transaction_status == _POSTGRES_ABORTED)


@cache
def configured() -> list[str]:
    """Every alias but an empty "default": {}, which a project with routers may have."""
    settings = connections.settings.items()
    return [alias for alias, each in settings if each["ENGINE"] != "django.db.backends.dummy"]


def _named(aliases: list[str]) -> str:
    return f"the database {' or '.join(map(repr, aliases))}"
