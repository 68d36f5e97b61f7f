"""The toolkit's validator, with limits on strangers and allowances for real clients."""

from typing import Any

from django.db.models import F
from django.urls import Resolver404, resolve
from oauth2_provider.models import get_access_token_model, get_grant_model, get_refresh_token_model
from oauth2_provider.oauth2_validators import OAuth2Validator
from oauthlib.oauth2.rfc6749.errors import CustomOAuth2Error, InvalidGrantError

from mcp_tools.conf import WRITE_SCOPE, get_settings
from mcp_tools.database import writing
from mcp_tools.database.rows import digest, primary
from mcp_tools.oauth import grants, resources
from mcp_tools.oauth.clients import (
    GRANT_TYPES,
    MCP_SCOPES,
    is_for_mcp_only,
    is_self_registered,
    is_well_formed,
    may_redirect,
    on_offer,
    read_only,
    split,
)

__all__ = ["Validator"]


class _Tokens(OAuth2Validator):  # type: ignore[misc]
    """Issues and revokes tokens, one request at a time for each user."""

    def save_authorization_code(self, *args: Any, **kwargs: Any) -> None:
        with writing(get_grant_model()):
            super().save_authorization_code(*args, **kwargs)

    def invalidate_authorization_code(self, *args: Any, **kwargs: Any) -> None:
        with writing(get_grant_model()):
            super().invalidate_authorization_code(*args, **kwargs)

    def validate_code(
        self, client_id: str, code: str, client: Any, request: Any, *args: Any, **kwargs: Any
    ) -> bool:
        if not code.isprintable():
            return False
        valid = super().validate_code(client_id, code, client, request, *args, **kwargs)
        return bool(valid and request.user.is_active)

    def validate_refresh_token(
        self, refresh_token: str, client: Any, request: Any, *args: Any, **kwargs: Any
    ) -> bool:
        matches = grants.refresh_tokens().filter(token_checksum=digest(refresh_token))
        matches = matches.select_related("user").order_by(F("revoked").desc(nulls_first=True))
        if (row := matches.first()) is None:
            return False
        with grants.locked(row.user_id):
            row = matches.first()
            if row is None or not row.user.is_active:
                return False
            has_resource = row.resource or getattr(request, "resource", "")
            if is_self_registered(client) and not has_resource:
                return False  # The new token would open nothing. Signing in again mends that.
            if row.application_id == client.pk and (successor := grants.successor(row)):
                request.user, request.refresh_token_instance = row.user, row
                request.successor = successor
                return True
            valid = super().validate_refresh_token(refresh_token, client, request, *args, **kwargs)
            if row.revoked and not valid:  # Its reuse may have ended the whole family.
                grants.recheck_streams(row.user_id, row.application_id)
            return bool(valid)

    def get_original_scopes(
        self, refresh_token: str, request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if successor := _successor(request):
            return successor.access_token.scope
        return super().get_original_scopes(refresh_token, request, *args, **kwargs)

    def is_within_original_scope(
        self, request_scopes: list[str], refresh_token: str, request: Any, *args: Any, **kwargs: Any
    ) -> bool:
        # A client repeats what it first asked for, though the user may have granted less.
        granted = self._granted_scopes(refresh_token, request)
        if MCP_SCOPES.isdisjoint(granted):
            return False
        asked = split(request_scopes)
        kept = [scope for scope in granted if scope in asked]
        request.scopes = kept or granted
        return bool(kept) or MCP_SCOPES.isdisjoint(asked)

    def save_bearer_token(self, token: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        with grants.locked(getattr(request.user, "pk", None)):
            if request.grant_type in GRANT_TYPES:
                granted = self._still_granted(request)
                _use_granted_resources(request, granted)
                # The user may have chosen "Read only" since this request's scopes were read.
                if WRITE_SCOPE in request.scopes and not self._may_write(request, granted):
                    token["scope"] = read_only(token["scope"])
            super().save_bearer_token(token, request, *args, **kwargs)

    def revoke_token(
        self, token: str, token_type_hint: Any, request: Any, *args: Any, **kwargs: Any
    ) -> None:
        application_id = getattr(request.client, "pk", None)
        own = grants.refresh_tokens().filter(application=application_id)
        row = (
            own.filter(token_checksum=digest(token)).first()
            or own.filter(access_token__token_checksum=digest(token)).first()
        )
        issued = grants.access_tokens().filter(application=application_id)
        held = row or issued.filter(token_checksum=digest(token)).first()
        with grants.locked(row.user_id if row else None):
            super().revoke_token(token, token_type_hint, request, *args, **kwargs)
            if row:  # Refreshes made in parallel leave pairs that the client did not keep.
                get_refresh_token_model().revoke_family(row.token_family)
        if held:
            grants.recheck_streams(held.user_id, held.application_id)

    def _may_write(self, request: Any, granted: Any) -> bool:
        if request.grant_type == "authorization_code":
            return WRITE_SCOPE in granted.scope.split()
        return WRITE_SCOPE in self._granted_scopes(request.refresh_token, request)

    def _granted_scopes(self, refresh_token: str, request: Any) -> list[str]:
        return split([self.get_original_scopes(refresh_token, request) or ""])

    def _still_granted(self, request: Any) -> Any:
        """The code or refresh token, which may have been used or withdrawn since it was checked."""
        if request.grant_type == "authorization_code":
            codes = primary(get_grant_model()).filter(application=request.client)
            if code := codes.filter(code=request.code).first():
                return code
        elif self.validate_refresh_token(request.refresh_token, request.client, request):
            row = request.refresh_token_instance
            if _successor(request):
                # The toolkit would answer with the first pair again, of which it has only hashes.
                first = primary(get_access_token_model()).filter(source_refresh_token=row)
                first.update(source_refresh_token=None)
            return row
        raise InvalidGrantError(request=request)


class Validator(_Tokens):
    """Clients that staff made keep the toolkit's rules on grants, scopes and redirects."""

    def validate_client_id(self, client_id: str, *args: Any, **kwargs: Any) -> bool:
        return client_id.isprintable() and super().validate_client_id(client_id, *args, **kwargs)

    def authenticate_client(self, request: Any, *args: Any, **kwargs: Any) -> bool:
        # Introspection, and a site's own views, may ask for no more than a client's secret.
        if not super().authenticate_client(request, *args, **kwargs):
            return False
        return not is_self_registered(request.client) or _is_about_own_tokens(request)

    def validate_grant_type(
        self, client_id: str, grant_type: str, client: Any, *args: Any, **kwargs: Any
    ) -> bool:
        # With client_credentials, a stranger would get a token that no user consented to.
        if is_self_registered(client) and grant_type not in GRANT_TYPES:
            return False
        return bool(super().validate_grant_type(client_id, grant_type, client, *args, **kwargs))

    def validate_bearer_token(self, token: str, scopes: Any, request: Any) -> bool:
        # Only the site's other views call this, and a token that is for MCP must not open them.
        if not super().validate_bearer_token(token, scopes, request):
            return False
        if request.client and is_self_registered(request.client):
            return False
        # To the toolkit, an endpoint's URL also stands for every URL below it.
        audience = request.access_token.resource
        if audience and is_for_mcp_only(request.scopes):
            for_endpoints = all(map(resources.has_endpoint_path, audience))
            return not for_endpoints or resources.has_endpoint_path(request.uri)
        return True

    def get_default_scopes(self, client_id: str, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.client and is_self_registered(request.client):
            return [scope for scope in get_settings().OAUTH_INITIAL_SCOPES if scope in MCP_SCOPES]
        return super().get_default_scopes(client_id, request, *args, **kwargs)

    def validate_scopes(
        self, client_id: str, scopes: Any, client: Any, request: Any, *args: Any, **kwargs: Any
    ) -> bool:
        if request.response_type:  # The user is about to be asked, and will see what is left.
            offered = on_offer(scopes, client, request)
            request.scopes = scopes = offered or self.get_default_scopes(client_id, request)
        if is_self_registered(client) and not is_for_mcp_only(scopes):
            return False
        return bool(super().validate_scopes(client_id, scopes, client, request, *args, **kwargs))

    def validate_redirect_uri(
        self, client_id: str, redirect_uri: str, request: Any, *args: Any, **kwargs: Any
    ) -> bool:
        if not may_redirect(request.client, redirect_uri):
            return False
        return bool(
            super().validate_redirect_uri(client_id, redirect_uri, request, *args, **kwargs)
        )

    def get_default_redirect_uri(
        self, client_id: str, request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        uri = super().get_default_redirect_uri(client_id, request, *args, **kwargs)
        return uri if uri and may_redirect(request.client, uri) else None


def _successor(request: Any) -> Any:
    # Not getattr(): oauthlib's request would answer with a parameter of that name.
    return vars(request).get("successor")


def _is_about_own_tokens(request: Any) -> bool:
    from oauth2_provider.views import RevokeTokenView, TokenView  # They import the validator.

    try:  # This is oauthlib's request, whose headers are Django's META.
        view = resolve(request.headers.get("PATH_INFO", "")).func
    except Resolver404:
        return False
    return issubclass(getattr(view, "view_class", object), (TokenView, RevokeTokenView))


def _use_granted_resources(request: Any, granted: Any) -> None:
    """The toolkit compares resources letter by letter, and clients add and drop the last slash."""
    spellings = {resources.normal(url): url for url in granted.resource or ()}
    asked = [url for name, url in request.decoded_body or () if name == "resource" and url]
    if not all(map(is_well_formed, asked)):
        raise CustomOAuth2Error("invalid_target", "The resource is not a URL.", request=request)
    if not asked:
        return
    request.resource = [spellings.get(resources.normal(url), url) for url in asked]
    if not is_for_mcp_only(request.scopes) and all(map(resources.has_endpoint_path, asked)):
        # Its other scopes were allowed for the whole site, and are of no use without it.
        request.resource += filter(resources.is_whole_site, spellings.values())
