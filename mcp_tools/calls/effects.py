"""What a call does outside the database, and which no rollback could take back.

Where the work of code that did not fail may yet be discarded, its mail and its deletions from
storage are held until the commit. Django has no hook for either, so this is the one module that
wraps its mail backends and storages. It does so when something is first held. For any other
request, a wrapper only reads a context variable.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from django.core.files.storage import Storage
from django.core.mail.backends.base import BaseEmailBackend
from django.utils.log import AdminEmailHandler

Hook = Callable[[], object]

logger = logging.getLogger("mcp_tools")

_current: ContextVar["Effects | None"] = ContextVar("effects", default=None)


class Effects:
    """Those of one unit of work."""

    def __init__(self) -> None:
        self.is_holding = self.has_ended = False
        self.mail: list[Any] = []  # The messages that are held.
        self.deletions: dict[tuple[type, str], Hook] = {}
        self.if_kept: list[Hook] = []
        self.if_discarded: list[Hook] = []
        self.afterwards: list[Hook] = []
        self._outer = _current.get()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        with _as_current(self):
            yield

    def hold(self) -> None:
        _wrap_django()
        self.is_holding = True

    def release(self) -> bool:
        """Says whether all went well. It never raises, since the work is committed by now."""
        self.is_holding, self.has_ended = False, True
        if self._outer:  # Which may yet be discarded.
            self._outer.if_discarded += self.if_discarded
        self._end()
        with _as_current(self._outer):
            return _run_all([*self.if_kept, *self.deletions.values()])

    def drop(self) -> None:
        self.is_holding, self.has_ended = False, True
        with _as_current(None):
            _run_all(self.if_discarded)
        self._end()

    def _end(self) -> None:
        hooks, self.afterwards = self.afterwards, []
        if self._outer and not self._outer.has_ended:
            self._outer.afterwards += hooks
        else:
            with _as_current(None):
                _run_all(hooks)


def hold() -> None:
    """Hold the running call's mail and deletions from here on."""
    if effects := _current.get():
        effects.hold()


def unheld() -> AbstractContextManager[None]:
    """For our own use of storage, which is none of the call's effects."""
    return _as_current(None)


def afterwards(hook: Hook) -> None:
    """Run it once the running call's transaction has ended, whether it was kept or not."""
    if (effects := _current.get()) and not effects.has_ended:
        effects.afterwards.append(hook)
    else:
        hook()


def on_discard(hook: Hook) -> None:
    """Tidy up if the running call is discarded. Django has only on_commit().

    A failure can leave some databases committed, so the hook must look at what is there.
    """
    if effects := _current.get():
        effects.if_discarded.append(hook)


def when_kept(hook: Hook) -> None:
    """As on_commit(), for async code, which cannot reach the connection. It must not block."""
    if (effects := _current.get()) and not effects.has_ended:
        effects.if_kept.append(hook)
    else:
        hook()


@contextmanager
def _as_current(effects: Effects | None) -> Iterator[None]:
    token = _current.set(effects)
    try:
        yield
    finally:
        _current.reset(token)


def _run_all(hooks: list[Hook]) -> bool:
    is_well = True
    for hook in hooks:
        try:
            hook()
        except Exception:
            logger.exception("Could not finish a call's work outside the database.")
            is_well = False
    return is_well


def _send_messages(effects: Effects, send: Any, backend: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_reporting_an_error():
        return send(backend, *args, **kwargs)
    (messages,) = [*args, *kwargs.values()]
    copies = [_copy_of(message) for message in messages]
    effects.mail += copies
    effects.if_kept.append(partial(backend.send_messages, copies))
    return len(copies)


def _delete(effects: Effects, delete: Any, storage: Any, /, name: str, **kwargs: Any) -> None:
    effects.deletions[type(storage), str(name)] = partial(storage.delete, name, **kwargs)


def _save(effects: Effects, save: Any, storage: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _as_current(None):  # A storage that overwrites may delete to make room.
        name = save(storage, *args, **kwargs)
    effects.deletions.pop((type(storage), str(name)), None)  # The name is a new file's now.
    return name


def _copy_of(message: Any) -> Any:
    """Code may change a message and send it again."""
    other = copy.copy(message)
    vars(other).update({k: v.copy() for k, v in vars(other).items() if isinstance(v, list | dict)})
    return other


def _is_reporting_an_error() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_code is not AdminEmailHandler.emit.__code__:
        frame = frame.f_back
    return frame is not None


@cache
def _wrap_django() -> None:
    _wrap_family(BaseEmailBackend, {"send_messages": _send_messages})
    _wrap_family(Storage, {"delete": _delete, "save": _save})


def _wrap_family(base: Any, stand_ins: dict[str, Callable[..., Any]]) -> None:
    """Each class that derives from `base`, now or later, and from whichever mixin."""

    def wrap(kind: Any) -> None:
        for name, stand_in in stand_ins.items():
            if not hasattr(method := getattr(kind, name), "mcp_holds"):
                setattr(kind, name, _holding(method, stand_in))
        for subclass in kind.__subclasses__():
            wrap(subclass)

    def init_subclass(kind: type, /, **kwargs: Any) -> None:
        super(base, kind).__init_subclass__(**kwargs)
        wrap(kind)

    base.__init_subclass__ = classmethod(init_subclass)
    wrap(base)


def _holding(method: Any, stand_in: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        effects = _current.get()
        if effects is None or not effects.is_holding:
            return method(*args, **kwargs)
        return stand_in(effects, method, *args, **kwargs)

    vars(wrapper)["mcp_holds"] = True
    return wrapper
