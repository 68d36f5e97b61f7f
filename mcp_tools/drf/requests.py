"""The request that a tool makes of its view."""

import copy
import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from django.http import QueryDict
from django.urls import NoReverseMatch, ResolverMatch, get_script_prefix
from pydantic_core import to_json

from mcp_tools.declarations.context import Context
from mcp_tools.drf.actions import Action
from mcp_tools.site.requests import SiteRequest, Target, force_authentication
from mcp_tools.sources.querydicts import Reads

_CACHED = ("headers", "accepted_types", "accepted_types_by_precedence", "_post", "_files")


@dataclass
class Payload:
    """A tool's arguments, sorted into the parts of a request."""

    url: dict[str, Any] = field(default_factory=dict)
    query: QueryDict = field(default_factory=lambda: QueryDict(mutable=True))
    body: Any = None
    has_files: bool = False
    needs_form: bool = False
    renamed_paging: dict[str, str] = field(default_factory=dict)  # Attributes for the paginator.
    reads: Reads | None = None  # If given, it is told which keys of the query the view reads.
    base_url: str = ""  # Filled in on dispatch: the request's URL, less its query.
    instead: Callable[[Any], None] | None = None  # Given the view, in place of its handler.
    # For a registered model: which of the related rows that were sent the caller's tools reach.
    reached: dict[Any, set[Any] | None] = field(default_factory=dict)


def request_for(
    action: Action, context: Context, payload: Payload, auth: Any, like: Any = None
) -> Any:
    """A routed action's is new, and has yet to pass through the middleware, unless `like` has."""
    kwargs = {**action.fixed_kwargs, **payload.url}
    target = Target(
        action.method,
        get_script_prefix() + _path(action, kwargs).removeprefix("/"),
        payload.query.urlencode(),
        b"" if payload.body is None else to_json(payload.body, fallback=str),
        content_type="application/json",
        accept="application/json, */*",
    )
    request: Any
    if action.is_routed and like is None:
        request = SiteRequest(context.request, target)
        request.sign_in(context.user, auth)
        # Parsed already, as Django's limits on fields and size were met by the MCP request.
        request.GET, request._body = payload.query.copy(), target.body
        request.GET._mutable = False
    else:
        request = _copy_of(like or context.request, target, payload.query)
        force_authentication(request, context.user, auth)
    # A caller without this header must not share a cache that varies on it with the others.
    request.META.setdefault("HTTP_AUTHORIZATION", f"MCP {context.user.pk}")
    request.mcp_context, request.mcp_payload = context, payload
    return request


def match_for(action: Action, payload: Payload) -> ResolverMatch:
    """For a request that the URLconf does not resolve."""
    namespaces: list[str | None] = list(action.route.namespaces)
    kwargs = {**action.fixed_kwargs, **payload.url}
    return ResolverMatch(
        action.view_function, (), kwargs, action.route.name, namespaces, namespaces
    )


def _copy_of(original: Any, target: Target, query: QueryDict) -> Any:
    """A copy of the MCP request, so that it keeps whatever middleware put on it."""
    request = copy.copy(original)
    for cached in _CACHED:
        vars(request).pop(cached, None)
    request.method, request.path = target.method.upper(), target.path
    request.path_info = "/" + target.path.removeprefix(get_script_prefix())
    request.GET, request._body, request._stream = query, target.body, io.BytesIO(target.body)
    request.content_type, request.content_params = target.content_type, {}
    request.META = target.environ_from(original.META)
    return request


def _path(action: Action, kwargs: dict[str, Any]) -> str:
    route = action.route
    if route.view and kwargs.keys() >= route.variables.keys() - route.optional:
        with suppress(NoReverseMatch):
            return route.path({name: kwargs[name] for name in route.variables if name in kwargs})
    # Distinct for each action and object, because cache_page() goes by the path.
    parts = (action.location, *(quote(str(value), safe="") for value in kwargs.values()))
    return f"/{'/'.join(parts)}/"
