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


def allows_a_tool(token: AccessToken, snapshot: catalog.Catalog) -> bool:
    """For a list of tokens. It asks no permission, which may run the site's code as that user."""
    return any(
        entry.enabled and not gate.token_refusal(entry.label, entry.read_only)
        for gate, entry in _entries(token, snapshot)
    )


def warning_for(token: AccessToken) -> str:
    """For whoever issues or edits it, or "" if it can call what it is meant to."""
    if not token.user.is_active:
        return _("This token can call no tool, because its user is inactive.")
    if token.tools:
        return _warning_for_chosen_tools(token)
    if any(not gate.refusal(entry) for gate, entry in _entries(token, catalog.current())):
        return ""
    return _(
        "This token can call no tool. Each is switched off, or needs more than the token or its "
        "user may do."
    )


def _warning_for_chosen_tools(token: AccessToken) -> str:
    known = {entry.label: gate.refusal(entry) for gate, entry in _entries(token, catalog.current())}
    chosen = {label: known.get(label, "There is no such tool.") for label in token.tools}
    reasons = [f"{label}: {reason}" for label, reason in chosen.items() if reason]
    if not reasons:
        return ""
    if len(reasons) == len(chosen):
        return " ".join([_("This token can call no tool."), *reasons])
    return " ".join([_("This token cannot call some of its tools."), *reasons])


def _entries(token: AccessToken, snapshot: catalog.Catalog) -> Iterator[tuple[Gate, catalog.Entry]]:
    for registry in registries().values():
        request = make_request(token.user, token, endpoint_path(registry))
        gate = Gate(Caller(registry, snapshot, request, LATEST, Client()))
        for entry in snapshot.entries(registry):
            yield gate, entry
