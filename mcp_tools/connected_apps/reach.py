"""Whether a token's limits, its user's rights and the tools' switches leave it anything to call."""

from django.utils.translation import gettext as _

from mcp_tools.calls import catalog
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.http.routes import endpoint_path, registries
from mcp_tools.models import AccessToken
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.revisions import LATEST
from mcp_tools.site.requests import make_request


def warning_for(token: AccessToken) -> str:
    """For whoever issues or edits it, or "" if it can call what it is meant to."""
    if not token.user.is_active:
        return _("This token can call no tool, because its user is inactive.")
    refusals = dict.fromkeys(token.tools, "There is no such tool.")
    for registry in registries().values():
        request = make_request(token.user, token, endpoint_path(registry))
        caller = Caller(registry, catalog.load(), request, LATEST, Client())
        gate = Gate(caller)
        for entry in caller.catalog.entries(registry):
            if entry.label in refusals:
                refusals[entry.label] = gate.refusal(entry)
            elif not token.tools and not gate.refusal(entry):
                return ""
    reasons = [f"{label}: {reason}" for label, reason in refusals.items() if reason]
    if len(reasons) == len(refusals):
        summary = _("This token can call no tool.")
    else:
        summary = _("This token cannot call some of its tools.") if reasons else ""
    if not token.tools:
        reasons = [_("Each is switched off, or needs more than the token or its user may do.")]
    return " ".join([summary, *reasons])
