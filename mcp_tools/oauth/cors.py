from collections.abc import Callable
from functools import wraps
from typing import Any

from django.http import HttpRequest, HttpResponse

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
