"""Sends a request through the site's real middleware, in this process and on this thread."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import PermissionDenied
from django.core.handlers.base import BaseHandler
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.urls import ResolverMatch, get_urlconf, set_urlconf
from django.utils import timezone, translation

from mcp_tools.exceptions import InvalidArguments, ToolError
from mcp_tools.site.requests import SiteRequest, keep_out_of_cache
from mcp_tools.threads.coroutines import wait_for

T = TypeVar("T")
Around = Callable[..., HttpResponseBase]

_STATUSES: dict[type, int] = {PermissionDenied: 403, Http404: 404}


class Errand:
    """A piece of our own work, which takes the place of a request's view."""

    def __init__(
        self,
        original: HttpRequest,
        work: Callable[[HttpRequest], Any],
        is_failure: Callable[[Any], bool] = lambda result: False,
    ) -> None:
        self._work, self._is_failure = work, is_failure
        self.outcome: Future[Any] = Future()
        self.request = SiteRequest(original)
        # To middleware it has the URL's own name and variables.
        self.match = ResolverMatch(_run_errand, (), {})
        if original.resolver_match is not None:
            vars(self.match).update(vars(original.resolver_match), func=_run_errand)

    def send(self) -> HttpResponseBase:
        """The work has no outcome if the middleware answered by itself."""
        vars(self.request)["mcp_errand"] = self
        try:
            return send(self.request)
        finally:
            del vars(self.request)["mcp_errand"]

    def run(self, request: HttpRequest) -> HttpResponse:
        # An exception is ours to handle, and one that asks a question would skip the middleware's
        # way out. So all that it sees of a failure is the status.
        try:
            self.outcome.set_result(self._work(request))
        except BaseException as error:
            self.outcome.set_exception(error)
        failed = self.outcome.exception() or self._is_failure(self.outcome.result())
        return _bare_response(400 if failed else 200)


def errand_of(request: HttpRequest) -> Errand | None:
    return getattr(request, "mcp_errand", None)


class _EveryDatabase:
    def __contains__(self, alias: str) -> bool:
        return True


def exempt(view: T) -> T:
    """Tell Django that a view of ours has checks and transactions of its own."""
    marks = {"csrf_exempt": True, "login_required": False, "_non_atomic_requests": _EveryDatabase()}
    vars(view).update(marks)
    return view


def send(request: SiteRequest) -> HttpResponseBase:
    """The site's response. No redirect is followed."""
    urlconf = get_urlconf()
    try:
        # Middleware chooses these for its request, and often leaves them to the next to replace.
        with (
            translation.override(translation.get_language()),
            timezone.override(timezone.get_current_timezone()),
        ):
            return _handler().get_response(request)
    finally:
        set_urlconf(urlconf)


def visit(request: SiteRequest, around: Around) -> HttpResponseBase:
    """As send(), but where the URL's view would be called, around(view, request, ...) is.

    Middleware still sees the real view. If it answers by itself, `around` is never called.
    """
    vars(request)["mcp_around"] = around
    try:
        return send(request)
    finally:
        del vars(request)["mcp_around"]


def contain(error: BaseException, request: HttpRequest) -> tuple[HttpResponseBase, bool]:
    """What to show the middleware for a view's exception, and whether that settles it.

    Only a 4xx from a process_exception() does. Otherwise the error is the caller's to raise once
    the request has ended, so that it is logged once and rolls the call back.
    """
    if not isinstance(error, Exception) or isinstance(error, ToolError | InvalidArguments):
        return _bare_response(400), False
    response = _handler().process_exception_by_middleware(error, request)
    if response is not None and 400 <= response.status_code < 500:
        return response, True
    return _bare_response(_STATUSES.get(type(error), 500)), False


def as_sync(view: Callable[..., Any]) -> Callable[..., Any]:
    if not iscoroutinefunction(view):
        return view
    return lambda *args, **kwargs: wait_for(view(*args, **kwargs))


def describe(response: HttpResponseBase) -> str:
    """What the site answered, for a message."""
    status = f"{response.status_code} {response.reason_phrase}"
    if response.has_header("Location"):
        return f"{status}, a redirect to {response['Location']}"
    return status


def _bare_response(status: int) -> HttpResponse:
    response = HttpResponse(status=status)
    response._has_been_logged = True  # type: ignore[attr-defined]
    return response


@exempt
def _run_errand(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
    errand = errand_of(request)
    assert errand is not None
    return errand.run(request)


class _Handler(BaseHandler):
    def resolve_request(self, request: Any) -> ResolverMatch:
        if (errand := errand_of(request)) is None:
            return super().resolve_request(request)
        if hasattr(request, "urlconf"):
            set_urlconf(request.urlconf)
        request.resolver_match = errand.match
        return errand.match

    def make_view_atomic(self, view: Any) -> Any:
        # The one hook between process_view() and the view. A tool has its own transaction.
        def call(request: HttpRequest, /, *args: Any, **kwargs: Any) -> Any:
            if (around := getattr(request, "mcp_around", None)) is None:
                return as_sync(view)(request, *args, **kwargs)
            try:
                return around(as_sync(view), request, *args, **kwargs)
            finally:
                keep_out_of_cache(request)

        return call


@cache
def _handler() -> _Handler:
    handler = _Handler()
    handler.load_middleware()
    return handler


@receiver(setting_changed)
def _reload(**kwargs: Any) -> None:
    _handler.cache_clear()  # Middleware reads its settings when it is made.
