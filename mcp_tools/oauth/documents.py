"""Client ID Metadata Documents, held to the same rules as registrations."""

from types import SimpleNamespace
from typing import Any

from oauth2_provider.cimd import SafeMetadataFetcher

from mcp_tools.calls.limits import Limited
from mcp_tools.oauth import clients, names
from mcp_tools.protocol.errors import Unavailable


class Throttle:
    """The toolkit asks this before it fetches a document that it has not seen."""

    def has_permission(self, request: Any, client_id: str) -> bool:
        # This is oauthlib's request, whose headers are Django's META.
        sender = SimpleNamespace(META=request.headers, headers=request.headers)
        try:
            clients.throttle_registration(sender)
        except (Limited, Unavailable):
            return False
        return True


class Fetcher(SafeMetadataFetcher):  # type: ignore[misc]
    """Leaves out what we do not support. The toolkit refuses a value of the wrong type."""

    def fetch(self, client_id: str) -> tuple[dict[str, Any], int]:
        fetched, max_age = super().fetch(client_id)
        document = {name: value for name, value in fetched.items() if value is not None}
        if method := clients.shared_method(document, ["none"]):
            document["token_endpoint_auth_method"] = method
        grants = document.get("grant_types")
        if isinstance(grants, list) and "authorization_code" in grants:
            document["grant_types"] = clients.GRANT_TYPES
        if isinstance(uris := document.get("redirect_uris"), list):
            document["redirect_uris"] = [uri for uri in uris if clients.is_usable_redirect(uri)]
        if isinstance(name := document.get("client_name"), str):
            document["client_name"] = _mended(name)
        return document, max_age


def _mended(name: str) -> str:
    """A bad name is repaired, not refused: the user who is signing in could not correct it."""
    name = "".join(
        "\N{REPLACEMENT CHARACTER}" if names.is_unfit(each) else each
        for each in names.visible(name)
    )
    limit = clients.longest_name()
    return name if len(name) <= limit else f"{name[: limit - 1]}…"
