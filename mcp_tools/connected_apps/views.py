"""The page on which any signed-in user sees and withdraws what acts as them."""

import json
from operator import attrgetter
from typing import Any

from django.contrib.auth.decorators import login_required
from django.core.exceptions import PermissionDenied
from django.core.signing import BadSignature, TimestampSigner
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.cache import never_cache
from django.views.decorators.clickjacking import xframe_options_deny

from mcp_tools.calls.rounds import end_unanswered
from mcp_tools.conf import get_settings
from mcp_tools.connected_apps import listing
from mcp_tools.connected_apps.tokens import AlreadyIssued, TokenForm, warning_for
from mcp_tools.declarations.registry import registry
from mcp_tools.http.routes import endpoint_path, routed
from mcp_tools.models import ToolCall
from mcp_tools.models.audit import Outcome
from mcp_tools.models.tool_settings import qualified
from mcp_tools.oauth.browsers import csrf_protect_in_words

RECENT_CALLS = 25


@method_decorator(
    [non_atomic_requests, never_cache, xframe_options_deny, login_required, csrf_protect_in_words],
    "dispatch",
)
class ConnectedAppsView(View):
    def get(self, request: HttpRequest) -> HttpResponse:
        try:
            withdrawn = self._signer().unsign_object(request.GET.get("withdrawn", ""), max_age=60)
        except BadSignature:
            withdrawn = ""
        return self._page(withdrawn=withdrawn)

    def post(self, request: HttpRequest) -> HttpResponse:
        if "withdraw" not in request.POST:
            return self._issue(TokenForm(request.POST))
        app = listing.find(request.user, request.POST["withdraw"])
        if app is None:
            return self._page(status=404, was_missing=True)
        app.withdraw()
        return HttpResponseRedirect(f"?withdrawn={self._signer().sign_object(str(app.name))}")

    def _signer(self) -> TimestampSigner:
        """For the notice, so that no link can make the page say that an app is gone."""
        return TimestampSigner(salt=f"mcp_tools.withdrawn.{self.request.user.pk}")

    def _issue(self, form: TokenForm) -> HttpResponse:
        if not get_settings().SELF_SERVICE_TOKENS:
            raise PermissionDenied("This site does not let users issue their own tokens.")
        if not form.is_valid():
            return self._page(status=400, form=form)
        try:
            token, secret = form.issue(self.request.user)
        except AlreadyIssued as earlier:
            return self._page(status=409, already_issued=earlier.token)
        urls = [self.request.build_absolute_uri(endpoint_path(each)) for each in routed()]
        # Shown directly. After a redirect it would have had to be kept in a cookie or a session.
        return self._page(issued=token, secret=secret, endpoints=urls, warning=warning_for(token))

    def _page(self, status: int = 200, **context: Any) -> HttpResponse:
        user, settings = self.request.user, get_settings()
        context = {
            "site_name": registry.name,
            "username": user.get_username(),
            "apps": listing.apps_of([user]),
            "calls": _recent_calls(user),
            "audit": settings.AUDIT,
            "form": TokenForm() if settings.SELF_SERVICE_TOKENS else None,
            **context,
        }
        return TemplateResponse(
            self.request, "mcp_tools/connected_apps.html", context, status=status
        )


def _recent_calls(user: Any) -> list[dict[str, Any]]:
    """Without each row's detail, which is written for staff and may describe a crash."""
    end_unanswered(RECENT_CALLS)
    # By key, which the index on the user gives in order. By time, all their rows would be sorted.
    calls = ToolCall.objects.filter(user=user).exclude(outcome=Outcome.REHEARSED)
    latest = calls.order_by("-pk")[:RECENT_CALLS]
    return [
        {
            "started_at": call.started_at,
            "app": call.token_name or call.client,
            "tool": qualified(call.registry, call.tool),
            "arguments": call.arguments
            and json.dumps(call.arguments, indent=2, ensure_ascii=False),
            "outcome": call.get_outcome_display(),
        }
        for call in sorted(latest, key=attrgetter("started_at"), reverse=True)
    ]
