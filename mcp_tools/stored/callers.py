"""A caller as plain data, and back again. No secret that would sign in as them is copied."""

import io
import json
from collections.abc import Mapping
from dataclasses import asdict
from datetime import datetime
from typing import Any

from django.apps import apps
from django.contrib.auth.models import AnonymousUser
from django.core.handlers.wsgi import WSGIRequest
from django.db.models import Model

from mcp_tools.calls import catalog
from mcp_tools.calls.callers import Caller, is_oauth_token
from mcp_tools.declarations.registry import Registry
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.revisions import REVISIONS
from mcp_tools.site.requests import SiteRequest, set_user

# With the headers, these are what middleware picks a tenant or a language by.
_KEPT = {"PATH_INFO", "QUERY_STRING", "REMOTE_ADDR", "SCRIPT_NAME", "SERVER_NAME", "SERVER_PORT"}
_SIGN_INS = {"HTTP_AUTHORIZATION", "HTTP_COOKIE", "HTTP_MCP_SESSION_ID", "HTTP_PROXY_AUTHORIZATION"}


def dump(caller: Caller) -> str:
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
    now = then.rechecked()
    # An OAuth token is refreshed when it expires. One of ours is meant to stop working.
    return None if now and now.token and now.token.is_expired else now


def _dump_auth(auth: Any) -> JSON:
    claims = getattr(auth, "payload", auth)  # Simple JWT wraps its claims.
    if isinstance(claims, Mapping):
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
