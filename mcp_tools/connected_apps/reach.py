"""Whether a token's limits, its user's rights and the tools' switches leave it anything to call."""

from collections.abc import Iterator

from django.utils.translation import gettext as _

from mcp_tools.calls import catalog
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.http.routes import endpoint_path, registries
from mcp_tools.models import AccessToken
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.revisions import LATEST
from mcp_tools.site.requests import make_request


def can_call_a_tool(token: AccessToken, snapshot: catalog.Catalog) -> bool:
    return any(not reason for _label, reason in _refusals(token, snapshot))


def warning_for(token: AccessToken) -> str:
    """For whoever issues or edits it, or "" if it can call what it is meant to."""
    if not token.user.is_active:
        return _("This token can call no tool, because its user is inactive.")
    if token.tools:
        return _warning_for_chosen_tools(token)
    if can_call_a_tool(token, catalog.current()):
        return ""
    return _(
        "This token can call no tool. Each is switched off, or needs more than the token or its "
        "user may do."
    )


def _warning_for_chosen_tools(token: AccessToken) -> str:
    known = dict(_refusals(token, catalog.current()))
    chosen = {label: known.get(label, "There is no such tool.") for label in token.tools}
    reasons = [f"{label}: {reason}" for label, reason in chosen.items() if reason]
    if not reasons:
        return ""
    if len(reasons) == len(chosen):
        return " ".join([_("This token can call no tool."), *reasons])
    return " ".join([_("This token cannot call some of its tools."), *reasons])


def _refusals(token: AccessToken, snapshot: catalog.Catalog) -> Iterator[tuple[str, str]]:
    """Each tool's label, and why the token may not call it, or "" if it may."""
    for registry in registries().values():
        request = make_request(token.user, token, endpoint_path(registry))
        gate = Gate(Caller(registry, snapshot, request, LATEST, Client()))
        # Tools with no permission come first, as checking one may take queries.
        entries = snapshot.entries(registry)
        for entry in sorted(entries, key=lambda entry: entry.tool.permission is not None):
            yield entry.label, gate.refusal(entry)
