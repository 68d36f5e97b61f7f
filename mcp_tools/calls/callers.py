"""Who is calling: their user, credential and client, now and as stored for later."""

import copy
import io
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from typing import Any, TypeVar

from django.apps import apps
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import ObjectDoesNotExist, PermissionDenied
from django.core.handlers.wsgi import WSGIRequest
from django.db import router
from django.db.models import Model
from django.http import Http404, HttpRequest
from django.utils import timezone
from rest_framework.settings import api_settings
from rest_framework.throttling import BaseThrottle

from mcp_tools import tenants
from mcp_tools.calls import catalog
from mcp_tools.calls.catalog import Catalog
from mcp_tools.conf import READ_SCOPE, WRITE_SCOPE, get_settings
from mcp_tools.database.rows import primary
from mcp_tools.declarations.context import Context, Link
from mcp_tools.declarations.registry import Registry
from mcp_tools.exceptions import ToolError
from mcp_tools.models import AccessToken, Session
from mcp_tools.models.tokens import CLIENT_KEY
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import Client, has_ui
from mcp_tools.protocol.errors import InsufficientScope
from mcp_tools.protocol.revisions import REVISIONS, Revision
from mcp_tools.site.middleware import needs_site_pass
from mcp_tools.site.passes import SitePass
from mcp_tools.site.requests import SiteRequest, set_user
from mcp_tools.text import storable

T = TypeVar("T")


@dataclass(slots=True)
class Caller:
    """Who sent a request, to which server, and what their connection can do."""

    registry: Registry
    catalog: Catalog
    request: HttpRequest  # With `user` and `auth` set.
    revision: Revision
    client: Client
    session: Session | None = None
    log_level: str | None = None
    can_stream: bool = True
    is_local: bool = False  # Its client runs on this computer.
    is_restored: bool = False  # Its request is a copy, which no middleware has seen.
    checked_at: datetime = field(default_factory=timezone.now)
    site_request: HttpRequest | None = field(init=False, default=None)  # While in the site pass.
    # The tables that its query has read, each with the tools that its rows may have come from.
    tables_read: dict[str, list[str]] = field(init=False, default_factory=dict)
    auth: Any = field(init=False)
    token: AccessToken | None = field(init=False)
    scopes: list[str] | None = field(init=False)  # None if its credential has no such limit.
    identity: str = field(init=False)  # Whom limits are counted against.

    def __post_init__(self) -> None:
        user, self.auth = self.request.user, getattr(self.request, "auth", None)
        self.token = self.auth if isinstance(self.auth, AccessToken) else None
        has_scopes = self.auth is not None and get_settings().uses_oauth
        self.scopes = _scopes_of(self.auth) if has_scopes else None
        self.identity = f"user-{user.pk}" if user.is_authenticated else address_of(self.request)
        if tenant := tenants.current():
            self.identity += f"@{tenant}"

    @property
    def user_id(self) -> Any:
        """None unless the user is a row."""
        user = self.request.user
        return user.pk if isinstance(user, Model) else None

    @property
    def username(self) -> str:
        """As it is stored. It is empty for an anonymous caller."""
        user = self.request.user
        return storable(str(user.get_username()), 255) if user.is_authenticated else ""

    @property
    def token_name(self) -> str:
        """As it is stored. For an OAuth token, it is the name of the application."""
        return storable(str(self.token or getattr(self.auth, "application", None) or ""), 255)

    @property
    def has_ui(self) -> bool:
        return has_ui(self.revision, self.client)

    def context(self, link: Link | None = None) -> Context:
        context = Context(self.request, self.revision.name, self.client, link)
        context.request = self.site_request or self.request
        return context

    def in_site(self, work: Callable[[], T], *, always: bool = False) -> T:
        """Run `work` in a site pass if the site needs one, and this is not inside one already."""
        if self.site_request is not None or not (always or needs_site_pass()):
            return work()

        def arrive(site_pass: SitePass[T]) -> T:
            self.site_request = site_pass.request
            try:
                return work()
            finally:
                self.site_request = None

        request = SiteRequest(self.request)
        request.sign_in(self.request.user, self.auth)
        return SitePass(request, arrive).run()

    def enter_tenant(self) -> None:
        """A site whose tenants share their users may choose the tenant by who is signed in."""
        if not tenants.is_undecided():
            return
        request = SiteRequest(self.request)
        request.sign_in(self.request.user, self.auth)
        site_pass = SitePass(request, lambda each: tenants.shares_tables() and tenants.active())
        site_pass.tenant_may_change = True
        with suppress(PermissionDenied, Http404):  # The call will be refused in the same way.
            if tenant := site_pass.run():
                tenants.enter(tenant)
                self.__post_init__()

    def rechecked(self) -> "Caller | None":
        """The caller as the database has them now, or None if their user or credential is gone.

        A credential that has merely expired, or been refreshed, since it was checked still stands.
        """
        request: Any = copy.copy(self.request)
        try:
            request.user = _reloaded(request.user)
            request.auth = _reloaded(successor_of(self.auth, self.checked_at) or self.auth)
        except ObjectDoesNotExist:
            return None
        user = request.user
        is_inactive = user.is_authenticated and not getattr(user, "is_active", True)
        if is_inactive or (self.token and request.auth.revoked_at):
            return None
        return replace(self, request=request, catalog=catalog.load(), checked_at=timezone.now())

    def has_scope(self, *, write: bool) -> bool:
        scopes = self.scopes
        return scopes is None or WRITE_SCOPE in scopes or (READ_SCOPE in scopes and not write)

    def require_scope(self, *, write: bool = False) -> None:
        if not self.has_scope(write=write):
            raise InsufficientScope([READ_SCOPE, WRITE_SCOPE] if write else [READ_SCOPE])


def address_of(request: Any) -> str:
    # Without NUM_PROXIES, DRF would believe whatever X-Forwarded-For the client made up.
    if api_settings.NUM_PROXIES is None:
        return str(request.META.get("REMOTE_ADDR"))
    return str(BaseThrottle().get_ident(request))


def _reloaded(row: Any) -> Any:
    """A fresh copy, which keeps whatever an authenticator or middleware put on the original."""
    if not isinstance(row, Model) or row._state.adding:
        return row
    row = copy.copy(row)
    for cache in ("_perm_cache", "_user_perm_cache", "_group_perm_cache"):
        vars(row).pop(cache, None)
    row.refresh_from_db(using=router.db_for_write(type(row), instance=row))
    return row


def claims_of(auth: Any) -> Mapping[str, Any] | None:
    """None unless the credential is a JWT."""
    claims = getattr(auth, "payload", auth)  # Simple JWT wraps its claims.
    return claims if isinstance(claims, Mapping) else None


def _scopes_of(auth: Any) -> list[str] | None:
    """The scopes of an OAuth token or a set of JWT claims. Other credentials have no such limit."""
    if (claims := claims_of(auth)) is not None:
        if not get_settings().AUTHORIZATION_SERVERS:  # The project's own JWTs, beside the toolkit.
            return None
        scope = claims.get("scope") or claims.get("scp") or ""
    else:
        scope = getattr(auth, "scope", None)
    return scope.split() if isinstance(scope, str) else scope


def client_key(application_id: Any) -> str:
    return f"{CLIENT_KEY}{application_id or 'unknown'}"


def key_of(auth: Any) -> str:
    """The key of a request's `auth`, or "" if it is nothing that can be withdrawn here."""
    if is_oauth_token(auth):
        return client_key(auth.application_id)
    return str(getattr(auth, "credential_key", ""))


def is_oauth_token(auth: Any) -> bool:
    """Told by its shape, since the toolkit is optional and its models can be swapped."""
    return hasattr(type(auth), "source_refresh_token")


def successor_of(auth: Any, since: datetime) -> Any:
    """The OAuth token that has taken this one's place, if any: a refresh deletes the old one."""
    if not is_oauth_token(auth):
        return None
    tokens = primary(type(auth))
    if family := getattr(auth, "token_family", None):
        return tokens.filter(refresh_token__token_family=family).first()
    # Another authenticator than ours has not noted the family.
    refreshed = tokens.filter(source_refresh_token__isnull=False, created__gte=since)
    return refreshed.filter(user=auth.user_id, application=auth.application_id).first()


# A caller as plain data, and back again. No secret that would sign in as them is copied.

# With the headers, these are what middleware picks a tenant or a language by.
_KEPT = {"PATH_INFO", "QUERY_STRING", "REMOTE_ADDR", "SCRIPT_NAME", "SERVER_NAME", "SERVER_PORT"}
_SIGN_INS = {"HTTP_AUTHORIZATION", "HTTP_COOKIE", "HTTP_MCP_SESSION_ID", "HTTP_PROXY_AUTHORIZATION"}


def dump(caller: Caller, **more: Any) -> str:
    """Raises ToolError for a caller who could not be checked again later."""
    user = caller.request.user
    environ = {
        name: value
        for name, value in SiteRequest(caller.request).META.items()
        if name in _KEPT or (name.startswith("HTTP_") and name not in _SIGN_INS)
    }
    data = {
        "user": _reference(user) if user.is_authenticated else None,
        "auth": _dump_auth(caller.auth),
        "environ": {**environ, "wsgi.url_scheme": caller.request.scheme},
        "revision": caller.revision.name,
        "client": asdict(caller.client),
        "checked_at": caller.checked_at.isoformat(),
        "is_local": caller.is_local,
        **more,
    }
    return json.dumps(data, default=str)


def load(text: str, registry: Registry) -> Caller | None:
    """The caller as the database has them now, or None if their user or credential is gone."""
    data = json.loads(text)
    request = WSGIRequest({**data["environ"], "REQUEST_METHOD": "POST", "wsgi.input": io.BytesIO()})
    user = _stand_in(data["user"]) if data["user"] else AnonymousUser()
    auth = _stand_in(data["auth"]["row"]) if "row" in data["auth"] else data["auth"]["value"]
    set_user(request, user, auth)
    revision, client = REVISIONS[data["revision"]], Client(**data["client"])
    checked_at = datetime.fromisoformat(data["checked_at"])
    then = Caller(registry, catalog.current(), request, revision, client, checked_at=checked_at)
    then.is_local, then.is_restored = data.get("is_local", False), True
    now = then.rechecked()
    # An OAuth token is refreshed when it expires. One of ours is meant to stop working.
    return None if now and now.token and now.token.is_expired else now


def _dump_auth(auth: Any) -> JSON:
    if (claims := claims_of(auth)) is not None:
        return {"value": dict(claims)}
    return {"value": None} if auth is None else {"row": _reference(auth)}


def _reference(row: Any) -> JSON:
    if not isinstance(row, Model) or row._state.adding:
        raise ToolError(
            "This call has to wait, and a user or credential that is not in the site's database "
            "cannot be checked again later. Sign in another way."
        )
    # These find the OAuth token that a refresh puts in this one's place.
    names = ["pk", "user_id", "application_id", "token_family"] if is_oauth_token(row) else ["pk"]
    return {"model": row._meta.label, "values": {name: getattr(row, name, None) for name in names}}


def _stand_in(reference: JSON) -> Model:
    """Just enough of a row for Caller.rechecked() to read the rest."""
    row: Model = apps.get_model(reference["model"])()
    for name, value in reference["values"].items():
        setattr(row, name, value)
    row._state.adding = False
    return row
