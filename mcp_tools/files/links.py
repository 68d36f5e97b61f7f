"""The link to a stored file. http/downloads.py has the view behind it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from django.conf import settings
from django.http import HttpRequest
from django.urls import NoReverseMatch, Resolver404, get_resolver, reverse
from django.utils.encoding import escape_uri_path

from mcp_tools.files.storage import Ticket

URL_NAME = "mcp_tools_file"
SEGMENT = "files"

# The view provides this, and no link is made unless the site routes that view.
make_grant: Callable[[Any, Any], str]

_source: ContextVar[tuple[Any, Any]] = ContextVar("source")


@contextmanager
def returned_by(declaration: Any, caller: Any) -> Iterator[None]:
    """A link that is made in here works for as long as that caller may use that tool or prompt."""
    token = _source.set((declaration, caller))
    try:
        yield
    finally:
        _source.reset(token)


def grant() -> str:
    """What the view needs, to check the running call's access again."""
    return make_grant(*_source.get())  # noqa: F821


def link_to(ticket: Ticket, request: HttpRequest) -> str | None:
    """Under the endpoint that was called, or else under any. None if the site routes none."""
    urlconf = getattr(request, "urlconf", None) or getattr(settings, "ROOT_URLCONF", None)
    if urlconf is None:
        return None
    resolver, tail = get_resolver(urlconf), f"/{SEGMENT}/{ticket.token}"
    with suppress(Resolver404):
        if resolver.resolve(request.path_info.rstrip("/") + tail).url_name == URL_NAME:
            return request.build_absolute_uri(escape_uri_path(request.path.rstrip("/")) + tail)
    for name in _names(resolver):
        with suppress(NoReverseMatch):
            return request.build_absolute_uri(
                reverse(name, urlconf, kwargs={"token": ticket.token})
            )
    return None


def _names(resolver: Any, prefix: str = "") -> Iterator[str]:
    """The route's name in each namespace."""
    yield prefix + URL_NAME
    for namespace, (_, inner) in resolver.namespace_dict.items():
        yield from _names(inner, f"{prefix}{namespace}:")
