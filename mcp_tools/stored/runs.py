"""What storing a call and running it later share: both happen inside the site's middleware.

So a validator and a handler find the same tenant, whichever way the call came in.
"""

from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest

from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.calls.state import CallState
from mcp_tools.protocol import JSON
from mcp_tools.site.handler import Errand
from mcp_tools.site.refusals import check_signed_in, refusal


class RunInSite(ToolRun):
    def __init__(self, state: CallState, entry: Entry, arguments: JSON) -> None:
        super().__init__(state, entry, arguments)
        self.is_async = False  # The middleware has this thread, so a coroutine is waited for.

    def run(self) -> JSON:
        caller, original = self.caller, self.caller.request

        def work(request: HttpRequest) -> JSON:
            try:
                check_signed_in(request, original.user)
            except PermissionDenied as error:
                return self.fail(error)
            caller.request = self.context.request = request
            try:
                return ToolRun.run(self)
            finally:
                caller.request = self.context.request = original

        errand = Errand(original, work, is_failure=_is_failure)
        errand.request.sign_in(original.user, caller.auth)
        response = errand.send()
        if not errand.outcome.done():
            return self.fail(refusal(response))
        result: JSON = errand.outcome.result()
        return result


def _is_failure(result: Any) -> bool:
    return bool(result.get("isError"))
