"""CSRF protection for pages that people leave open while they sign in elsewhere."""

from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from django.middleware.csrf import CsrfViewMiddleware
from django.shortcuts import render
from django.utils.decorators import decorator_from_middleware
from django.views.decorators.csrf import csrf_exempt


class _Explaining(CsrfViewMiddleware):
    def process_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if super().process_view(request, *args, **kwargs) is None:
            return None
        return render(request, "mcp_tools/out_of_date.html", status=403)


def csrf_protect_in_words(view: Callable[..., HttpResponseBase]) -> Callable[..., HttpResponseBase]:
    """Django's check, with a page that says what to do. Each login changes the CSRF token."""
    # Exempt only from the site's middleware, which would refuse first, with its own page.
    return csrf_exempt(decorator_from_middleware(_Explaining)(view))
