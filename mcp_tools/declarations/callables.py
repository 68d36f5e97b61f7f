"""What can be read from a callable, through any partials, decorators and __call__ methods."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any


def source_of(func: Any) -> Any:
    """The plain function at the bottom."""
    *_, source = _layers(func)
    return source


def signature_of(func: Any) -> inspect.Signature:
    """The parameters that are left once the partials have filled theirs."""
    if not any(isinstance(layer, partial) for layer in _layers(func)):
        return inspect.signature(func)
    # inspect follows __wrapped__, which update_wrapper() points past the partial.
    if not isinstance(func, partial):
        return getattr(func, "__signature__", None) or signature_of(_inner(func))

    def stand_in() -> None: ...

    stand_in.__signature__ = signature_of(func.func)  # type: ignore[attr-defined]
    signature = inspect.signature(partial(stand_in, *func.args, **func.keywords))
    left = [each for name, each in signature.parameters.items() if name not in func.keywords]
    return signature.replace(parameters=left)


def frozen_names(func: Any) -> set[str]:
    """The arguments that partials have filled, and that a caller must not send through **kwargs."""
    names: set[str] = set()
    for layer in _layers(func):
        if isinstance(layer, partial):
            names |= layer.keywords.keys()
            names |= signature_of(layer.func).parameters.keys() - signature_of(layer).parameters
    return names


def docstring_of(func: Any) -> str | None:
    """The outermost one. That of an object's __call__ is preferred to that of its class."""
    layers = list(_layers(func))
    own = [each for each in layers if inspect.isroutine(each) or "__doc__" in _attributes(each)]
    docstrings = (each.__doc__ for each in (*own, *layers))
    return next((text for text in docstrings if text and text != partial.__doc__), None)


def yields(func: Callable[..., Any]) -> bool:
    """Whether a call is sure to give a generator. A decorator may well make a list of one."""
    while isinstance(func, partial):
        func = func.func
    called = func if inspect.isroutine(func) else type(func).__call__
    return inspect.isgeneratorfunction(called) or inspect.isasyncgenfunction(called)


def _layers(func: Any) -> Iterator[Any]:
    while func is not None:
        yield func
        func = _inner(func)


def _inner(func: Any) -> Any:
    if isinstance(func, partial):
        return func.func
    if hasattr(func, "__wrapped__"):
        return func.__wrapped__
    return None if hasattr(func, "__qualname__") else type(func).__call__


def _attributes(layer: Any) -> dict[str, Any]:
    return getattr(layer, "__dict__", {})
