"""Why a sign-in stopped, in words for the person who sees it."""

from typing import Any

from django.utils.translation import gettext_lazy as _
from oauthlib.oauth2.rfc6749 import errors

UNKNOWN_CLIENT = _(
    "This site does not know the application, or no longer does: registrations that go unused are "
    "removed. In the application, clear this server's saved sign-in, or remove the server and add "
    "it again. It will then register afresh."
)
UNUSABLE_DOCUMENT = _(
    "The application's description could not be fetched from its publisher, or asks for something "
    "that this site does not support. Try again in a few minutes. If that fails, tell its "
    "publisher."
)
DAMAGED_FORM = _("The form that was sent is incomplete, or one of its values is too long.")
NO_SIGN_UP = _("The application asked to create an account, which cannot be done from here.")

_BY_KIND = {
    errors.MissingClientIdError: _("The link that brought you here names no application."),
    errors.InvalidClientIdError: UNKNOWN_CLIENT,
    errors.MissingRedirectURIError: _("The application did not say where to send you back to."),
    errors.InvalidRedirectURIError: _(
        "The address that the application wants you sent back to is not a valid one."
    ),
    errors.MismatchingRedirectURIError: _(
        "The application wants you sent back to an address that it has not registered, or that "
        "this site does not allow. Remove the server from the application, and add it again."
    ),
}
_BY_CODE = {
    "access_denied": _("Access was not allowed."),
    "invalid_scope": _("The application asked for a kind of access that this site does not offer."),
    "invalid_target": _(
        "The application asked for access to an address that is not one of this site's MCP "
        "endpoints. Check the server's URL in the application."
    ),
    "login_required": _("The application asked not to show a sign-in page, and one is needed."),
    "unauthorized_client": _("The application is not allowed to sign in this way."),
    "unsupported_response_type": _(
        "The application signs in in a way that this site does not offer."
    ),
}
_OTHERWISE = _("The application's request is incomplete or malformed.")


def for_code(code: str, detail: str = "") -> dict[str, Any]:
    """The template's `error`. The detail is the protocol's own wording, for a developer."""
    return {"error": code, "description": _BY_CODE.get(code, _OTHERWISE), "detail": detail}


def for_error(error: Any, client_id: str) -> dict[str, Any]:
    if isinstance(error, errors.InvalidClientIdError) and client_id.startswith("https://"):
        return {"error": error.error, "description": UNUSABLE_DOCUMENT}
    if type(error) in _BY_KIND:
        return {"error": error.error, "description": _BY_KIND[type(error)]}
    return for_code(error.error, error.description)
