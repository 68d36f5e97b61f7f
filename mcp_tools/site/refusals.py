"""The error for a call that the site's middleware did not let through."""

from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponseBase

from mcp_tools.files.results import error_text
from mcp_tools.site.handler import describe

_REFUSED = "The site's middleware refused the call."


def refusal(response: HttpResponseBase, when: str = "") -> Exception:
    answer = f"It answered {describe(response)} {when}".rstrip() + "."
    if response.status_code == 500:  # Django has logged the cause.
        return RuntimeError(f"The site's middleware failed. {answer}")
    words = error_text(response) if response.status_code >= 400 else response.reason_phrase
    if words != response.reason_phrase:
        answer = f"{answer} {words}"
    kind = Http404 if response.status_code == 404 else PermissionDenied
    return kind(f"{_REFUSED} {answer}")


def check_signed_in(request: HttpRequest, user: Any) -> None:
    if user.is_authenticated and not request.user.is_authenticated:
        raise PermissionDenied(f"{_REFUSED} It signed the caller out.")
