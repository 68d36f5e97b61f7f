"""Client ID Metadata Documents, held to the same rules as registrations."""

from types import SimpleNamespace
from typing import Any

from oauth2_provider.cimd import SafeMetadataFetcher

from mcp_tools.calls.limits import Limited
from mcp_tools.oauth.validators import GRANT_TYPES, throttle_registration


class Throttle:
    """The toolkit asks this before it fetches a document that it has not seen."""

    def has_permission(self, request: Any, client_id: str) -> bool:
        try:  # This is oauthlib's request, whose headers are Django's META.
            throttle_registration(SimpleNamespace(META=request.headers, headers=request.headers))
        except Limited:
            return False
        return True


class Fetcher(SafeMetadataFetcher):  # type: ignore[misc]
    def fetch(self, client_id: str) -> tuple[dict[str, Any], int]:
        document, max_age = super().fetch(client_id)
        # A document serves many servers, so it may list grants for which the toolkit refuses it.
        grants = document.get("grant_types")
        if isinstance(grants, list) and "authorization_code" in grants:
            document = {**document, "grant_types": GRANT_TYPES}
        return document, max_age
