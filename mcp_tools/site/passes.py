"""The site pass: some work of ours, run inside the site's real middleware, on this thread.

The work takes the place of a request's view. The middleware sees only a response: an exception is
kept from it and raised afterwards, since one that asks a question would skip its way out.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, Generic, TypeVar

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import MiddlewareNotUsed, PermissionDenied
from django.core.handlers.base import BaseHandler
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.urls import ResolverMatch, get_urlconf, set_urlconf
from django.utils import timezone, translation

from mcp_tools import tenants
from mcp_tools.changes import read_only
from mcp_tools.files import error_text
from mcp_tools.site.requests import SiteRequest, keep_out_of_cache
from mcp_tools.threads.coroutines import wait_for

T = TypeVar("T")

_REFUSED = "The site's middleware refused the call."
# Or a site-wide cache would serve a bare response to a browser.
_NEVER_CACHED = {"Cache-Control": "max-age=0, no-cache, no-store, must-revalidate, private"}


class SitePass(Generic[T]):
    """`work` is given the pass. It may call `view`, and set the `response` that middleware sees."""

    request: Any  # Once the work has begun, as the middleware handed it on.
    view: Callable[[], Any]  # The URL's own, with its arguments.
    response: HttpResponseBase | None = None  # By default a bare 200, or 400 for an exception.
    reply: HttpResponseBase  # What came out of the middleware.
    tenant_may_change = False
    is_outermost = False  # It stands for Django's own handling of the request to an endpoint.
    skipped: frozenset[str] = frozenset()  # Entries of MIDDLEWARE to leave out.

    def __init__(
        self, request: SiteRequest, work: "Callable[[SitePass[Any]], T]", *, in_view: bool = False
    ) -> None:
        """With `in_view` the URL's view is called, decorators and all, and must call arrive()."""
        self.request, self._work, self.in_view = request, work, in_view
        self._user, self._tenant = request.signed_in, tenants.active()
        self.outcome: Future[T] = Future()  # Never done if the middleware answers by itself.

    def run(self) -> T:
        """What the work returns or raises, unless the middleware refuses."""
        self.send()
        return self.result()

    def send(self) -> None:
        """No redirect is followed."""
        request, urlconf = self.request, get_urlconf()
        request.mcp_pass = self
        try:
            # Middleware chooses these for its request, and often leaves them for the next one.
            with (
                translation.override(translation.get_language()),
                timezone.override(timezone.get_current_timezone()),
                tenants.activated(self._tenant),
                read_only.paused() as self._resumed,
            ):
                self.reply = _handler(self.skipped).get_response(request)
        finally:
            del request.mcp_pass
            set_urlconf(urlconf)

    def result(self) -> T:
        if not self.outcome.done():
            raise refusal(self.reply)
        value, status = self.outcome.result(), self.reply.status_code
        if self._status >= 400:
            if status < 400:  # A fallback page must not pass for a success.
                raise refusal(self.reply, f"for the view's {self._status}")
        elif status >= 300 and status != self._status:  # Say, its change log failed.
            raise refusal(self.reply, "once the tool had run")
        return value

    def arrive(self, request: HttpRequest) -> HttpResponseBase:
        self.request = request
        try:
            if self._user and self._user.is_authenticated and not request.user.is_authenticated:
                raise PermissionDenied(f"{_REFUSED} It signed the caller out.")
            if self._user and self._tenant and not self.tenant_may_change:
                self._check_tenant()
            with self._resumed():
                value = self._work(self)
        except BaseException as error:
            self.outcome.set_exception(error)
            if self.response is None or (self.response.status_code < 400 and not self.is_outermost):
                self.response = bare_response(400)
        else:
            self.outcome.set_result(value)
        keep_out_of_cache(request)
        response = bare_response(200) if self.response is None else self.response
        self._status = response.status_code
        return response

    def _check_tenant(self) -> None:
        """In another schema, the caller's id may be someone else's."""
        if (own := self._tenant.schema_name) != tenants.current():
            raise PermissionDenied(f"{_REFUSED} It chose another tenant than {own!r}.")


def pass_of(request: HttpRequest) -> SitePass[Any] | None:
    return getattr(request, "mcp_pass", None)


def refusal(response: HttpResponseBase, when: str = "") -> Exception:
    """The error for a call that the site did not let through."""
    answer = f"It answered {describe(response)} {when}".rstrip() + "."
    if response.status_code == 500:  # Django has logged the cause.
        return RuntimeError(f"The site's middleware failed. {answer}")
    words = error_text(response) if response.status_code >= 400 else response.reason_phrase
    if words != response.reason_phrase:
        answer = f"{answer} {words}"
    kind = Http404 if response.status_code == 404 else PermissionDenied
    return kind(f"{_REFUSED} {answer}")


def answer_to(error: Exception, request: HttpRequest) -> HttpResponseBase | None:
    """What the middleware's process_exception() makes of a view's error, if that is a 4xx."""
    response = _handler(frozenset()).process_exception_by_middleware(error, request)
    return response if response is not None and 400 <= response.status_code < 500 else None


def rendered(response: Any, request: HttpRequest) -> Any:
    """A view's response once its template has run. Django would leave that until after the work."""
    if not callable(getattr(response, "render", None)):
        return response
    handler: Any = _handler(frozenset())
    for hook in handler._template_response_middleware:
        response = hook(request, response)
    response = response.render()
    # As a plain response, or those hooks would run again.
    plain = HttpResponse(response.content, status=response.status_code, charset=response.charset)
    plain.headers, plain.cookies = response.headers, response.cookies
    return plain


def describe(response: HttpResponseBase) -> str:
    """What the site answered, for a message."""
    status = f"{response.status_code} {response.reason_phrase}"
    if response.has_header("Location"):
        return f"{status}, a redirect to {response['Location']}"
    return status


def bare_response(status: int) -> HttpResponse:
    response = HttpResponse(status=status, headers=_NEVER_CACHED)
    response._has_been_logged = True  # type: ignore[attr-defined]
    return response


def as_sync(view: Callable[..., Any]) -> Callable[..., Any]:
    if not iscoroutinefunction(view):
        return view
    return lambda *args, **kwargs: wait_for(view(*args, **kwargs))


class _EveryDatabase:
    def __contains__(self, alias: str) -> bool:
        return True


def exempt(view: T) -> T:
    """Tell Django that a view of ours has checks and transactions of its own."""
    marks = {"csrf_exempt": True, "login_required": False, "_non_atomic_requests": _EveryDatabase()}
    vars(view).update(marks)
    return view


@exempt
def _tool(request: HttpRequest, *args: Any, **kwargs: Any) -> None:
    """What process_view() is shown where the work stands for no view of the site's."""


class _Handler(BaseHandler):
    def __init__(self, skipped: frozenset[str]) -> None:
        self._skipped = {f"middleware {path}" for path in skipped}
        self.load_middleware()

    def adapt_method_mode(self, *args: Any, **kwargs: Any) -> Any:
        # The one hook that load_middleware() calls for each entry.
        if kwargs.get("name") in self._skipped:
            raise MiddlewareNotUsed
        return super().adapt_method_mode(*args, **kwargs)

    def resolve_request(self, request: Any) -> ResolverMatch:
        if request.repeats is None:
            return super().resolve_request(request)
        is_rerouted = hasattr(request, "urlconf") or request.path_info != request.repeats.path_info
        if is_rerouted and request.mcp_pass.is_outermost:  # The endpoint may not be there at all.
            request.mcp_pass.in_view = True
            return super().resolve_request(request)
        if hasattr(request, "urlconf"):
            set_urlconf(request.urlconf)
        # It has the URL's own name and variables, if it has a URL at all.
        request.resolver_match = match = ResolverMatch(_tool, (), {})
        if (original := request.repeats.resolver_match) is not None:
            func = original.func if request.mcp_pass.in_view else _tool
            vars(match).update(vars(original), func=func)
        return match

    def make_view_atomic(self, view: Any) -> Any:
        # The one hook between process_view() and the view. A tool has its own transaction.
        def call(request: Any, /, *args: Any, **kwargs: Any) -> Any:
            site_pass = request.mcp_pass
            site_pass.view = partial(as_sync(view), request, *args, **kwargs)
            return site_pass.view() if site_pass.in_view else site_pass.arrive(request)

        return call


@cache
def _handler(skipped: frozenset[str]) -> _Handler:
    return _Handler(skipped)


@receiver(setting_changed)
def _reload(**kwargs: Any) -> None:
    _handler.cache_clear()  # Middleware reads its settings when it is made.
