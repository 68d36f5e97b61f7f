"""What a call does outside the database, and which no rollback could take back.

Where the work of code that did not fail may yet be discarded, its mail is held until the commit,
and so is whatever would delete or overwrite a stored file. A new file is stored at once, since
code may go on to use its path, and is removed at a discard.

Django has no hook for any of this, so this is the one module that wraps its mail backends and
storages. It does so when something is first held. For any other request, a wrapper only reads a
context variable.
"""

import copy
import inspect
import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial, wraps
from io import TextIOWrapper
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any
from weakref import WeakKeyDictionary

from django.core.files import File
from django.core.files.storage import FileSystemStorage, Storage
from django.core.files.temp import NamedTemporaryFile
from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend
from django.utils.log import AdminEmailHandler

from mcp_tools.stock import module_of

MAX_IN_MEMORY = 1_000_000  # Bytes of a held file.

Place = tuple[type, str, str, str]  # Of a stored file, whichever instance of its storage is used.
Hook = Callable[[], object]

logger = logging.getLogger("mcp_tools")

_current: ContextVar["Effects | None"] = ContextVar("effects", default=None)
# Who made each message while mail was held. A thread that is to send it has no such context.
_authors: "WeakKeyDictionary[EmailMessage, Effects]" = WeakKeyDictionary()
_ending = threading.Lock()


@dataclass
class HeldFile:
    """What is to become of a file that is stored."""

    storage: Any
    name: str
    delete: Hook | None = None
    content: Any = None  # What then takes its place, if anything.
    is_opened: bool = False  # It was written through open(), to which a name is never taken.
    start: int = 0  # Where what was appended begins. Others may have appended meanwhile.

    def apply(self) -> None:
        if self.delete:
            self.delete()
        if self.content is None:
            return
        with self.content:
            if self.is_opened:
                self.content.seek(self.start)
                with self.storage.open(self.name, "ab" if self.start else "wb") as file:
                    shutil.copyfileobj(self.content, file)
            else:
                self.storage._save(self.name, self.content)


class Effects:
    """Those of one unit of work."""

    def __init__(self) -> None:
        self.is_holding = self.has_ended = self.drops_mail = False
        self.mail: list[Any] = []  # The messages that are held.
        self.sent = 0  # How many went at once, since it began to count them.
        self.composed = 0  # How many it made, which a thread or a queue may be yet to send.
        self.files: dict[Place, HeldFile] = {}
        self.new_files: dict[Place, Hook] = {}  # How to remove each.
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
        with _ending:
            self.is_holding, self.has_ended = False, True
        if self._outer:  # Which may yet be discarded.
            self._outer.if_discarded += self.if_discarded
            self._outer.new_files |= self.new_files
        self._end()
        with _as_current(self._outer):
            return _run_all([*self.if_kept, *(each.apply for each in self.files.values())])

    def drop(self, *, with_new_files: bool = False) -> None:
        """`with_new_files` is for when no row can be left that refers to one."""
        with _as_current(self if self.files else None):  # No hook may delete what was spared.
            _run_all(self.if_discarded)
        with _ending:
            self.is_holding, self.has_ended, self.drops_mail = False, True, True
        with _as_current(None):
            _run_all(list(self.new_files.values()) if with_new_files else [])
        for held in self.files.values():
            if held.content is not None:
                held.content.close()
        self._end()

    def held(self, storage: Any, name: Any) -> HeldFile | None:
        own = self.files.get(_place(storage, name))
        return own or (self._outer.held(storage, name) if self._outer else None)

    def _end(self) -> None:
        hooks, self.afterwards = self.afterwards, []
        if self._outer and not self._outer.has_ended:
            self._outer.afterwards += hooks
        else:
            with _as_current(None):
                _run_all(hooks)


def hold() -> None:
    """Hold the running call's mail and files from here on."""
    if effects := _current.get():
        effects.hold()


def drop_mail() -> None:
    """The mail that the running read holds is never to be sent, even if it succeeds."""
    if effects := _current.get():
        effects.drops_mail = True


def unheld() -> AbstractContextManager[None]:
    """For our own use of storage, which is none of the call's effects."""
    return _as_current(None)


def afterwards(hook: Hook) -> None:
    """Run it once the running call's transaction has ended, whether it was kept or not."""
    if (effects := _current.get()) and not effects.has_ended:
        effects.afterwards.append(hook)
    else:
        hook()


def mail_count() -> int:
    """How many messages the running call has sent or had held. Counting starts at the first ask."""
    _wrap_django()
    return effects.sent + len(effects.mail) if (effects := _current.get()) else 0


def composed_count() -> int:
    """As mail_count(), for the messages that it has made."""
    _wrap_django()
    return effects.composed if (effects := _current.get()) else 0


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
    if not effects.is_holding:
        count = _really(send, backend, *args, **kwargs)
        effects.sent += count if isinstance(count, int) else 0
        return count
    (messages,) = [*args, *kwargs.values()]
    copies = [_copy_of(message) for message in messages]
    effects.mail += copies
    if not effects.drops_mail:
        effects.if_kept.append(partial(backend.send_messages, copies))
    return len(copies)


def _send_from_afar(send: Any, backend: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Outside any call, as on a thread that a view starts so as not to wait for the mail server."""
    messages: Any = next(iter([*args, *kwargs.values()]), None)
    first = messages[0] if isinstance(messages, list) and messages else None
    if isinstance(first, EmailMessage) and (author := _authors.get(first)):
        with _ending:
            while author.has_ended and not author.drops_mail and author._outer:
                author = author._outer  # Such as a batch, which may yet be discarded.
            if author.drops_mail:
                return len(messages)
            if author.is_holding:
                author.if_kept.append(partial(backend.send_messages, list(map(_copy_of, messages))))
                return len(messages)
    return send(backend, *args, **kwargs)


def _noting_author(init: Any) -> Any:
    @wraps(init)
    def wrapper(message: Any, /, *args: Any, **kwargs: Any) -> None:
        init(message, *args, **kwargs)
        if (effects := _current.get()) and not _is_reporting_an_error():
            effects.composed += 1
            if effects.is_holding:
                _authors[message] = effects

    return wrapper


# While a file is held, the code that asked for that finds the storage as it expects to.


def _delete(effects: Effects, delete: Any, storage: Any, /, name: str, **kwargs: Any) -> None:
    if effects.new_files.pop(place := _place(storage, name), None):
        _really(delete, storage, name, **kwargs)
    else:
        effects.files[place] = HeldFile(storage, name, partial(storage.delete, name, **kwargs))


def _save(effects: Effects, save: Any, storage: Any, /, name: str, content: Any) -> Any:
    """The storage has chosen the name by now. If it is taken, the storage means to overwrite."""
    place, earlier = _place(storage, name), effects.held(storage, name)
    if place not in effects.new_files and (earlier or _really(storage.exists, name)):
        delete = earlier.delete if earlier else None
        effects.files[place] = HeldFile(storage, name, delete, _spooled(content, name))
        return name
    name = _really(save, storage, name, content)
    effects.new_files[_place(storage, name)] = partial(storage.delete, name)
    return name


def _available_name(
    effects: Effects, choose: Any, storage: Any, /, name: str, *args: Any, **kwargs: Any
) -> Any:
    """A well-known recipe for overwriting makes room here, with os.remove(). That is held too."""
    is_own = not module_of(choose).startswith("django.") and isinstance(storage, FileSystemStorage)
    is_old = is_own and _place(storage, name) not in effects.new_files
    if not (is_old and os.path.isfile(path := storage.path(name))):
        return choose(storage, name, *args, **kwargs)
    with open(path, "rb") as file:  # Which can still be read once it is removed.
        chosen = choose(storage, name, *args, **kwargs)
        if not os.path.exists(path):
            _really(FileSystemStorage._save, storage, name, File(file))  # type: ignore[attr-defined]
            storage.delete(name)
    return chosen


def _exists(effects: Effects, exists: Any, storage: Any, /, name: str) -> Any:
    held = effects.held(storage, name)
    return held.content is not None if held else exists(storage, name)


def _size(effects: Effects, size: Any, storage: Any, /, name: str) -> Any:
    held = effects.held(storage, name)
    if held is None or held.content is None:
        return size(storage, name)
    return held.content.seek(0, os.SEEK_END)


def _open(effects: Effects, open: Any, storage: Any, /, name: str, mode: str = "rb") -> Any:
    held = effects.held(storage, name)
    if not {*mode}.isdisjoint("wax+") and _place(storage, name) not in effects.new_files:
        return _open_to_write(effects, open, storage, name, mode)
    if held is None or held.content is None:
        return open(storage, name, mode)
    copied = _spooled(held.content, name)
    return copied if "b" in mode else File(TextIOWrapper(copied.file), name)


def _open_to_write(effects: Effects, open: Any, storage: Any, name: str, mode: str) -> Any:
    """What is written to a file that is there goes to a copy of it."""
    place, earlier = _place(storage, name), effects.held(storage, name)
    exists = storage.exists(name)
    if not (earlier or exists):
        file = _really(open, storage, name, mode)
        effects.new_files[place] = partial(storage.delete, name)
        return file
    if "x" in mode and exists:
        raise FileExistsError(name)
    if "r" in mode and not exists:
        raise FileNotFoundError(name)
    content: Any = File(NamedTemporaryFile())
    if exists and "w" not in mode:
        with storage.open(name, "rb") as source:
            shutil.copyfileobj(source, content)
        content.flush()
    start = 0 if "a" not in mode else earlier.start if earlier else content.tell()
    delete = earlier.delete if earlier else None
    effects.files[place] = HeldFile(storage, name, delete, content, is_opened=True, start=start)
    return File(Path(content.name).open(mode.replace("x", "w")))


def _spooled(content: Any, name: str) -> Any:
    file: Any = File(SpooledTemporaryFile(MAX_IN_MEMORY), name)  # noqa: SIM115
    for chunk in content.chunks():
        file.write(chunk.encode() if isinstance(chunk, str) else chunk)
    file.size, file.content_type = file.tell(), getattr(content, "content_type", None)
    file.seek(0)
    return file


def _place(storage: Any, name: Any) -> Place:
    bucket, folder = (str(getattr(storage, each, "")) for each in ("bucket_name", "location"))
    return type(storage), bucket, folder, str(name)


def _really(method: Any, *args: Any, **kwargs: Any) -> Any:
    with unheld():
        return method(*args, **kwargs)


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
    EmailMessage.__init__ = _noting_author(EmailMessage.__init__)  # type: ignore[method-assign]
    _wrap_family(BaseEmailBackend, {"send_messages": _send_messages})
    _wrap_family(
        Storage,
        {
            "delete": _delete,
            "_save": _save,
            "get_available_name": _available_name,
            "exists": _exists,
            "size": _size,
            "_open": _open,
        },
    )


def _wrap_family(base: Any, stand_ins: dict[str, Callable[..., Any]]) -> None:
    """Each class that derives from `base`, now or later, and from whichever mixin."""

    def wrap(kind: Any) -> None:
        for name, stand_in in stand_ins.items():
            method = getattr(kind, name, None)
            if method and getattr(method, "mcp_holds", None) is not method:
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
        if effects is None and stand_in is _send_messages and _authors:
            return _send_from_afar(method, *args, **kwargs)
        if effects is None or not (effects.is_holding or stand_in is _send_messages):
            return method(*args, **kwargs)
        return stand_in(effects, method, *args, **kwargs)

    vars(wrapper)["mcp_holds"] = wrapper  # Not a flag, which a decorator would copy to its own.
    return wrapper
