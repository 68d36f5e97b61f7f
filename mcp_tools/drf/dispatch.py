"""Making a call's request, and putting it through the view."""

import copy
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote

from django.core.exceptions import PermissionDenied
from django.db import connections
from django.http import QueryDict
from django.urls import NoReverseMatch, ResolverMatch, get_script_prefix
from pydantic_core import to_json

from mcp_tools.calls.effects import Effects
from mcp_tools.changes.read_only import Guard
from mcp_tools.database import atomic
from mcp_tools.database.transactions import check_intact
from mcp_tools.declarations.context import Context
from mcp_tools.drf.actions import Action
from mcp_tools.drf.authentication import Adoption, note_wrong_credential
from mcp_tools.openapi.arguments import Parts
from mcp_tools.openapi.responses import call_view, credential, keep_apart_in_caches, send
from mcp_tools.protocol import JSON
from mcp_tools.site.passes import SitePass, as_sync
from mcp_tools.site.requests import SiteRequest, Target, force_authentication
from mcp_tools.sources.querydicts import Reads, WatchedDict

_CACHED = ("headers", "accepted_types", "accepted_types_by_precedence", "_post", "_files")


@dataclass
class Payload(Parts):
    """With what else a view has to be told about a call."""

    schema: JSON = field(default_factory=dict)  # Of the body.
    sent: JSON = field(default_factory=dict)  # A change's fields, exactly as they came.
    kept: list[str] = field(default_factory=list)  # Left out of the body, to stay as they are.
    # What is empty in the body, by its path, where a form has no spelling for that.
    empties: dict[Any, Any] = field(default_factory=dict)
    has_files: bool = False
    needs_form: bool = False
    renamed_paging: dict[str, str] = field(default_factory=dict)  # Attributes for the paginator.
    reads: Reads | None = None  # If given, it is told which keys of the query the view reads.
    base_url: str = ""  # Filled in on dispatch: the request's URL, less its query.
    instead: Callable[[Any], None] | None = None  # Given the view, in place of its handler.
    shown: list[Any] = field(default_factory=list)  # Any rows that `instead` has serialized.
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
    keep_apart_in_caches(request, context.user)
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


Send = Callable[[Context, Payload], Any]  # As dispatch(), for one action.


_exchanges: ContextVar[list[tuple[Action, Payload, Any]] | None] = ContextVar("sent", default=None)


@contextmanager
def exchanges() -> Iterator[list[tuple[Action, Payload, Any]]]:
    """Gives what is dispatched in here, each with its response."""
    sent: list[tuple[Action, Payload, Any]] = []
    token = _exchanges.set(sent)
    try:
        yield sent
    finally:
        _exchanges.reset(token)


def dispatch(action: Action, context: Context, payload: Payload) -> Any:
    """The view's response, rendered. Raises what the view raised."""
    response = _dispatch(action, context, payload)
    if (sent := _exchanges.get()) is not None:
        sent.append((action, payload, response))
    return response


def _dispatch(action: Action, context: Context, payload: Payload) -> Any:
    auth = credential(action.auth, context)
    request = request_for(action, context, payload, auth)
    payload.base_url = request.build_absolute_uri().partition("?")[0]
    try:
        if action.is_routed:
            action.route.check(request.path_info, payload.url, action.is_served_by)
            return _visit(action, context, payload, request)
        request.resolver_match = match = match_for(action, payload)
        kind = action.class_without_handlers if payload.instead else action.view_class
        Adoption(request, action.viewset, kind, action.authenticators)
        view = as_sync(action.as_view(kind) if payload.instead else action.view_function)
        return _run(lambda: _rendered(view(request, **match.kwargs)), request, context, payload)
    except Exception as error:
        note_wrong_credential(error, auth)
        raise


@contextmanager
def keeping_nothing() -> Iterator[None]:
    """For a view's code that runs only to answer a question of ours."""
    guard, effects = Guard(lambda: False, is_async=False), Effects()
    effects.hold()
    try:
        with effects.collecting(), guard.watching():
            yield
    finally:
        guard.end(has_failed=True)
        effects.drop()


def _visit(action: Action, context: Context, payload: Payload, request: Any) -> Any:
    def work(site_pass: SitePass[bool]) -> bool:
        """Says whether the view answered, and not a decorator of its URL."""
        request = site_pass.request
        kind = action.class_without_handlers if payload.instead else action.view_class
        adoption = Adoption(request, action.viewset, kind, action.authenticators)
        if not action.is_served_by(request.resolver_match.func):  # By request.urlconf, say.
            raise PermissionDenied("The site's middleware sent the request to another view.")
        view = partial(_run, site_pass.view, request, context, payload)
        return not call_view(site_pass, view) or adoption.has_happened

    site_pass = SitePass(request, work)
    # A cache may stand in for a read, unless the tool shows other fields than REST does.
    if not send(site_pass, takes_cached=action.method == "get" and not action.serializer):
        payload.reads = None
    return site_pass.reply


def _run(view: Callable[[], Any], request: Any, context: Context, payload: Payload) -> Any:
    if payload.reads:  # Only now, as middleware may go through the whole query.
        request.GET = WatchedDict.of(request.GET, payload.reads)
    # DRF marks these for rollback on any error.
    aliases = [alias for alias, each in connections.settings.items() if each["ATOMIC_REQUESTS"]]
    give_up = None if request.method == "GET" else lambda: context.cancelled
    with ExitStack() as stack:
        for alias in aliases:
            stack.enter_context(atomic(alias, give_up))
        response = view()
        if aliases and response.status_code < 400:
            check_intact()
        return response


def _rendered(response: Any) -> Any:
    return response.render() if hasattr(response, "render") else response
