"""The context of a page that a view has already rendered, as render() does.

Such a response keeps only its HTML. Django sends template_rendered only in tests, and shows a
context processor only the request. So the template backend's render() is wrapped, from the first
call of an admin tool. For any other request, the wrapper reads one variable.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from django.template.backends.django import Template

_contexts: ContextVar[list[dict[str, Any]] | None] = ContextVar("contexts", default=None)


@contextmanager
def rendered_contexts() -> Iterator[list[dict[str, Any]]]:
    """In the order in which they end, so a page comes after the widgets in it."""
    _wrap_render()
    contexts: list[dict[str, Any]] = []
    token = _contexts.set(contexts)
    try:
        yield contexts
    finally:
        _contexts.reset(token)


@cache
def _wrap_render() -> None:
    original = Template.render

    @wraps(original)
    def render(self: Any, context: Any = None, request: Any = None) -> Any:
        text = original(self, context, request)
        if (contexts := _contexts.get()) is not None:
            contexts.append(context or {})
        return text

    Template.render = render  # type: ignore[method-assign]
