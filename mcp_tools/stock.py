"""Telling whether the site's code has a say, or only that of Django or a library."""

import sys
from operator import attrgetter
from typing import Any, NoReturn


def is_stock(kind: type, base: type, *names: str) -> bool:
    """Whether a class has these attributes from the base, just as they are there."""

    def found(owner: type, name: str) -> Any:
        return next((vars(each)[name] for each in owner.__mro__ if name in vars(each)), None)

    return issubclass(kind, base) and all(found(kind, n) is found(base, n) for n in names)


def module_of(function: Any) -> str:
    """The module that has a function or a method, or "" if none does.

    A decorator gives its own code the `__module__` of what it wraps, so that alone proves nothing.
    """
    function = getattr(function, "__func__", function)
    name = getattr(function, "__module__", None) or ""
    if not hasattr(function, "__wrapped__"):
        return name
    try:
        return name if attrgetter(function.__qualname__)(sys.modules[name]) is function else ""
    except (AttributeError, KeyError):
        return ""


class Unknown:
    """Stands for any value. If the site's code never looks at it, its answer holds for them all."""

    def __init__(self, looks: list[object], **known: Any) -> None:
        object.__getattribute__(self, "__dict__").update(known, _looks=looks)

    def __getattr__(self, *anything: Any) -> NoReturn:
        # Noted as well as raised, since the code may catch the error.
        object.__getattribute__(self, "_looks").append(anything)
        raise LookupError("This stands for any value.")

    __getitem__ = __contains__ = __iter__ = __len__ = __bool__ = __index__ = __getattr__
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __str__ = __getattr__


class UnknownRow(Unknown):
    """It is known to be there, but even to ask for its class is to look at it."""

    def __getattribute__(self, name: str) -> NoReturn:
        raise AttributeError(name)  # So that __getattr__() notes it.

    __repr__ = Unknown.__getattr__

    def __bool__(self) -> bool:  # type: ignore[override]
        return True
