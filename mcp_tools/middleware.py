"""What a project needs for MCP_TOOLS["CALL_MIDDLEWARE"]."""

from collections.abc import Callable

from django.http import HttpRequest
from mcp_types import CallToolResult

from mcp_tools.calls.middleware import Call
from mcp_tools.site.handler import Errand
from mcp_tools.site.refusals import check_signed_in, refusal

__all__ = ["Call", "run_in_site"]

CallNext = Callable[[Call], CallToolResult]


def run_in_site(call_next: CallNext) -> CallNext:
    """Runs each tool inside the site's MIDDLEWARE, which sees the caller as signed in."""

    def middleware(call: Call) -> CallToolResult:
        if call.has_own_request:
            return call_next(call)
        context, original = call.context, call.context.request

        def work(request: HttpRequest) -> CallToolResult:
            check_signed_in(request, context.user)
            context.request = request
            try:
                return call_next(call)
            finally:
                context.request = original

        errand = Errand(original, work, is_failure=_is_failure)
        errand.request.sign_in(context.user, context.auth)
        response = errand.send()
        if not errand.outcome.done():
            raise refusal(response)
        result: CallToolResult = errand.outcome.result()
        if response.status_code >= 400 and not _is_failure(result):  # Say, its change log failed.
            raise refusal(response, "once the tool had run")
        return result

    return middleware


def _is_failure(result: object) -> bool:
    return not isinstance(result, CallToolResult) or result.is_error
