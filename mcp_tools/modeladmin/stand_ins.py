"""Calling an admin's methods where there is no real user, and no query may be made."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from django.contrib.auth import get_user_model
from django.db import connections
from django.http import HttpRequest
from django.utils.functional import SimpleLazyObject

T = TypeVar("T")

_PROBED_BY_THE_ORM = ("resolve_expression", "as_sql", "filterable", "get_source_expressions")


def stand_in_request() -> Any:
    """A superuser's request. Whatever middleware would have put on it, or on the user, is None."""
    request = _Request()
    request.method = "GET"
    request.user = _User(_superuser)  # type: ignore[assignment]
    return request


def without_queries(work: Callable[[], T]) -> T | None:
    """None if it needs the database, or fails for want of a real user."""
    try:
        with refusing_queries():
            return work()
    except Exception:
        return None


class _Request(HttpRequest):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return {} if name == "session" else None


class _User(SimpleLazyObject):  # type: ignore[type-arg]
    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name in _PROBED_BY_THE_ORM:
                raise
            return None


def _superuser() -> Any:
    user: Any = get_user_model()()
    if user.pk is None:  # A queryset refuses to filter by a user with no key.
        user.pk = 0
    vars(user).update(is_active=True, is_staff=True, is_superuser=True)
    user.has_perm = user.has_perms = user.has_module_perms = lambda *args, **kwargs: True
    return user


@contextmanager
def refusing_queries() -> Iterator[None]:
    def refuse(*args: Any) -> None:
        raise RuntimeError("No query is made to describe this.")

    with ExitStack() as stack:
        for connection in connections.all():
            stack.enter_context(connection.execute_wrapper(refuse))
        yield
