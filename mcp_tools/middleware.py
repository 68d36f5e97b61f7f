"""What a project needs for MCP_TOOLS["CALL_MIDDLEWARE"]."""

from collections.abc import Callable

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from mcp_types import CallToolResult

from mcp_tools.calls.middleware import Call
from mcp_tools.site.handler import Errand, describe

__all__ = ["Call", "run_in_site"]

CallNext = Callable[[Call], CallToolResult]


def run_in_site(call_next: CallNext) -> CallNext:
    """Runs each tool inside the site's MIDDLEWARE, which sees the caller as signed in."""

    def middleware(call: Call) -> CallToolResult:
        context, original = call.context, call.context.request

        def work(request: HttpRequest) -> CallToolResult:
            if context.user.is_authenticated and not request.user.is_authenticated:
                raise _refusal(403, "It signed the caller out.")
            context.request = request
            try:
                return call_next(call)
            finally:
                context.request = original

        errand = Errand(original, work, is_failure=_is_failure)
        errand.request.sign_in(context.user, context.auth)
        response = errand.send()
        if not errand.outcome.done():
            raise _refusal(response.status_code, f"It answered {describe(response)}.")
        result: CallToolResult = errand.outcome.result()
        if response.status_code >= 400 and not _is_failure(result):  # Say, its change log failed.
            detail = f"It answered {describe(response)} once the tool had run."
            raise _refusal(response.status_code, detail)
        return result

    return middleware


def _is_failure(result: object) -> bool:
    return not isinstance(result, CallToolResult) or result.is_error


def _refusal(status: int, detail: str) -> Exception:
    if status >= 500:
        return RuntimeError(f"The site's middleware failed. {detail}")
    return PermissionDenied(f"The site's middleware refused the call. {detail}")
