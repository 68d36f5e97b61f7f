"""Runs the configured DRF authenticators, and words the challenge when they refuse."""

from functools import cache
from typing import Any

from django.contrib.auth.models import AnonymousUser
from django.http import HttpRequest
from django.urls import NoReverseMatch, reverse
from django.utils.module_loading import import_string
from rest_framework.exceptions import APIException
from rest_framework.parsers import JSONParser
from rest_framework.request import Request

from mcp_tools.auth import bearer_token
from mcp_tools.conf import (
    METADATA_URL_NAME,
    OAUTH_AUTHENTICATION,
    TOKEN_AUTHENTICATION,
    get_settings,
)
from mcp_tools.protocol.errors import InsufficientScope, InvalidRequest, MCPError, Unauthenticated
from mcp_tools.site.requests import set_user

# These look at nothing but the Authorization header.
_HEADER_ONLY = {
    TOKEN_AUTHENTICATION,
    OAUTH_AUTHENTICATION,
    "rest_framework.authentication.BasicAuthentication",
    "rest_framework.authentication.TokenAuthentication",
}
_load = cache(import_string)


def authenticate(request: HttpRequest) -> None:
    """Set request.user and request.auth. Raises InvalidRequest."""
    settings = get_settings()
    if request.META.get("QUERY_STRING") and "access_token" in request.GET:
        raise Unauthenticated("Send the token in the Authorization header, not in the URL.")
    wrapped = Request(request, parsers=[JSONParser()], authenticators=_authenticators())
    try:
        user, auth = wrapped.user, wrapped.auth
    except APIException as error:
        status = 401 if error.status_code == 401 else 403
        raise (Unauthenticated if status == 401 else InvalidRequest)(
            str(error.detail), status=status
        ) from None
    finally:
        wrapped.parser_context = {}  # It refers to itself, so it would wait for the collector.
    if user is None or not user.is_authenticated:
        # A bad token is refused even where no token is needed, so that its owner finds out.
        if bearer_token(request) is not None:
            raise Unauthenticated("The token is not valid.")
        if not settings.ALLOW_ANONYMOUS:
            raise Unauthenticated("Authentication is required. Send 'Authorization: Bearer TOKEN'.")
        user, auth = AnonymousUser(), None
    elif not getattr(user, "is_active", True):
        raise Unauthenticated("The user is inactive.")
    # Django's middleware may have put a cookie's user here, who has passed no CSRF check.
    set_user(request, user, auth)


def may_use_cookies() -> bool:
    return not _HEADER_ONLY.issuperset(get_settings().AUTHENTICATION_CLASSES)


def challenge(request: HttpRequest, error: MCPError) -> str:
    """The WWW-Authenticate header for a 401, or for a 403 that more scope would mend."""
    settings = get_settings()
    if not settings.uses_oauth:
        offers = (each.authenticate_header(Request(request)) for each in _authenticators())
        return next(filter(None, offers), 'Bearer realm="mcp"')
    if isinstance(error, InsufficientScope):
        fields = {"error": "insufficient_scope", "scope": " ".join(error.scopes)}
    else:
        fields = {"error": "invalid_token"} if bearer_token(request) is not None else {}
        fields["scope"] = " ".join(settings.OAUTH_INITIAL_SCOPES)
    try:
        path = reverse(METADATA_URL_NAME, args=[request.path_info.lstrip("/")])
        fields["resource_metadata"] = request.build_absolute_uri(path)
    except NoReverseMatch:  # A system check reports this.
        pass
    return "Bearer " + ", ".join(f'{name}="{value}"' for name, value in fields.items())


def _authenticators() -> list[Any]:
    return [_load(path)() for path in get_settings().AUTHENTICATION_CLASSES]
