"""What browsers need of the sign-in pages: CORS, a popup's headers, and CSRF in plain words."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.middleware.csrf import CsrfViewMiddleware
from django.shortcuts import render
from django.urls import URLPattern, URLResolver
from django.utils.decorators import decorator_from_middleware
from django.views.decorators.csrf import csrf_exempt

from mcp_tools.http import rules


def for_allowed_origins(view: Callable[..., Any]) -> Callable[..., Any]:
    """A web page that may call the endpoints must also be able to sign in to them."""

    @wraps(view)
    def wrapper(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        headers = rules.cors_headers(request)
        if headers and request.method == "OPTIONS":
            return HttpResponse(status=204, headers=headers | rules.preflight_headers(request))
        response = view(request, *args, **kwargs)
        for name, value in headers.items():
            response.setdefault(name, value)
        return response

    return wrapper


Pages = TypeVar("Pages", bound=Callable[..., Any] | tuple[Any, str | None, str | None])

_HEADER = "Cross-Origin-Opener-Policy"


def keep_opener(view: Pages) -> Pages:
    """For each page of the sign-in: a view, or an include() of them. A client that opened it in a
    popup must hear back from it, and Django's default policy cuts that tie for good.
    """
    if not isinstance(view, tuple):
        return cast(Pages, _decorated(view))
    urlconf, app_name, namespace = view
    patterns: Any = getattr(urlconf, "urlpatterns", urlconf)
    return cast(Pages, ([_copy(each) for each in patterns], app_name, namespace))


def _copy(route: URLPattern | URLResolver) -> URLPattern | URLResolver:
    if isinstance(route, URLPattern):
        return URLPattern(route.pattern, _decorated(route.callback), route.default_args, route.name)
    patterns = [_copy(each) for each in route.url_patterns]
    return URLResolver(
        route.pattern, patterns, route.default_kwargs, route.app_name, route.namespace
    )


def _decorated(view: Callable[..., Any]) -> Callable[..., Any]:
    def plain(*args: Any, **kwargs: Any) -> Any:
        response = view(*args, **kwargs)
        response[_HEADER] = "unsafe-none"
        return response

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        response = await view(*args, **kwargs)
        response[_HEADER] = "unsafe-none"
        return response

    wrapper = wraps(view)(awaiting if iscoroutinefunction(view) else plain)
    wrapper.keeps_opener = True  # type: ignore[attr-defined]
    return wrapper


class _Explaining(CsrfViewMiddleware):
    def process_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if super().process_view(request, *args, **kwargs) is None:
            return None
        return render(request, "mcp_tools/out_of_date.html", status=403)


def csrf_protect_in_words(view: Callable[..., HttpResponseBase]) -> Callable[..., HttpResponseBase]:
    """Django's check, with a page that says what to do. Each login changes the CSRF token."""
    # Exempt only from the site's middleware, which would refuse first, with its own page.
    return csrf_exempt(decorator_from_middleware(_Explaining)(view))
