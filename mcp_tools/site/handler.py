"""Sends a request through the site's real middleware, in this process and on this thread."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from django.core.handlers.base import BaseHandler
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import ResolverMatch, get_urlconf, set_urlconf

from mcp_tools.site.requests import SiteRequest

T = TypeVar("T")


class Errand(SiteRequest):
    """A request whose view is a piece of our own work."""

    def __init__(
        self,
        original: HttpRequest,
        work: Callable[[HttpRequest], Any],
        is_failure: Callable[[Any], bool] = lambda result: False,
    ) -> None:
        super().__init__(original)
        self._work, self._is_failure, self.outcome = work, is_failure, Future[Any]()
        self.aim_at(_run_errand, original.resolver_match)

    def aim_at(self, view: Callable[..., Any], match: ResolverMatch | None) -> None:
        """To middleware it has the URL's own name and variables. `view` must call run()."""
        self.target = ResolverMatch(view, (), {})
        if match is not None:
            vars(self.target).update(vars(match), func=view)

    def run(self) -> HttpResponse:
        # An exception is ours to handle, and one that asks a question would skip the middleware's
        # way out. So all that it sees of a failure is the status.
        try:
            self.outcome.set_result(self._work(self))
        except BaseException as error:
            self.outcome.set_exception(error)
        failed = self.outcome.exception() or self._is_failure(self.outcome.result())
        response = HttpResponse(status=400 if failed else 200)
        response._has_been_logged = True  # type: ignore[attr-defined]
        return response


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
        return _handler().get_response(request)
    finally:
        set_urlconf(urlconf)


def describe(response: HttpResponseBase) -> str:
    """What the site answered, for a message."""
    status = f"{response.status_code} {response.reason_phrase}"
    if response.has_header("Location"):
        return f"{status}, a redirect to {response['Location']}"
    return status


@exempt
def _run_errand(request: Errand, *args: Any, **kwargs: Any) -> HttpResponse:
    return request.run()


class _Handler(BaseHandler):
    def resolve_request(self, request: Any) -> ResolverMatch:
        if request.target is None:
            return super().resolve_request(request)
        if hasattr(request, "urlconf"):
            set_urlconf(request.urlconf)
        match: ResolverMatch = request.target
        request.resolver_match = match
        return match


@cache
def _handler() -> _Handler:
    handler = _Handler()
    handler.load_middleware()
    return handler


@receiver(setting_changed)
def _reload(**kwargs: Any) -> None:
    _handler.cache_clear()  # Middleware reads its settings when it is made.
