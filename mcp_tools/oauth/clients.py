"""What a client may say about itself, and which of the scopes that it asks for are offered.

A client describes itself once for many servers. So what it offers beside something that we support
is left out, as RFC 7591 allows, and is no reason to refuse it.
"""

from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from django.core.exceptions import ValidationError
from oauth2_provider.models import get_application_model
from oauth2_provider.scopes import get_scopes_backend
from oauth2_provider.settings import oauth2_settings
from oauth2_provider.validators import AllowedURIValidator

from mcp_tools.calls import limits
from mcp_tools.calls.callers import address_of
from mcp_tools.conf import READ_SCOPE, WRITE_SCOPE, get_settings

GRANT_TYPES = ["authorization_code", "refresh_token"]
LOOPBACK_HOSTS = {"localhost", "127.0.0.1", "::1"}


def is_self_registered(application: Any) -> bool:
    return bool(application.registration_source != application.RegistrationSource.MANUAL)


def throttle_registration(request: Any) -> None:
    if rate := get_settings().OAUTH_REGISTRATION_THROTTLE:
        limits.throttle(rate, address_of(request), "client registration")


def is_well_formed(uri: str) -> bool:
    """The toolkit crashes on a URI whose host or port cannot be parsed."""
    try:
        return urlsplit(uri).port != 0
    except ValueError:
        return False


def is_safe_redirect(uri: str) -> bool:
    """Plain HTTP would show the code to the network, unless it stays on the user's machine."""
    parts = urlsplit(uri)
    return parts.scheme != "http" or parts.hostname in LOOPBACK_HOSTS


def is_usable_redirect(uri: Any) -> bool:
    # The toolkit stores the list with spaces between, so a space would make two URIs of one.
    if not (isinstance(uri, str) and uri.isprintable() and " " not in uri):
        return False
    schemes = {scheme.lower() for scheme in oauth2_settings.ALLOWED_REDIRECT_URI_SCHEMES}
    try:
        AllowedURIValidator(schemes, "redirect", allow_path=True, allow_query=True)(uri)
    except (ValidationError, ValueError):
        return False
    return is_well_formed(uri) and is_safe_redirect(uri)


def may_redirect(application: Any, uri: str) -> bool:
    """Whether a browser can be sent to one of the client's own redirect URIs."""
    if not is_well_formed(uri) or urlsplit(uri).scheme not in application.get_allowed_schemes():
        return False
    return is_safe_redirect(uri) or not is_self_registered(application)


def longest_name() -> int:
    return int(get_application_model()._meta.get_field("name").max_length)


def shared_method(metadata: dict[str, Any], ours: list[str]) -> Any:
    """How the client will authenticate: as it prefers, or else in another way that it lists."""
    preferred = metadata.get("token_endpoint_auth_method")
    listed = metadata.get("token_endpoint_auth_methods_supported")
    if preferred in ours or not isinstance(listed, list):
        return preferred
    return next((method for method in ours if method in listed), preferred)


MCP_SCOPES = frozenset({READ_SCOPE, WRITE_SCOPE})


def is_for_mcp_only(scopes: Iterable[str]) -> bool:
    wanted = set(scopes)
    return bool(wanted) and wanted <= MCP_SCOPES


def read_only(scope: str) -> str:
    """The same scopes, with the read scope in place of the write scope."""
    names = (READ_SCOPE if name == WRITE_SCOPE else name for name in scope.split())
    return " ".join(dict.fromkeys(names))


def split(scopes: list[str]) -> list[str]:
    """Each name once. Some clients put commas between them."""
    return list(dict.fromkeys(" ".join(scopes).replace(",", " ").split()))


def on_offer(asked: list[str], client: Any, request: Any) -> list[str]:
    """Clients add scopes out of habit, such as offline_access. RFC 6749 lets us ignore those."""
    if is_self_registered(client):
        return [scope for scope in split(asked) if scope in MCP_SCOPES]
    available = get_scopes_backend().get_available_scopes(application=client, request=request)
    if MCP_SCOPES.isdisjoint(asked):  # It wants the site's other APIs, so a mistake is refused.
        return [
            scope for scope in asked if scope in available or scope not in ("", "offline_access")
        ]
    return [scope for scope in asked if scope in available]
