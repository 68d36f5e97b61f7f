"""Making a call's request, putting it through the view, and reading the response as a client."""

import copy
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qs, quote, urlsplit

from django.core.exceptions import PermissionDenied
from django.db import connections
from django.http import Http404, HttpRequest, QueryDict
from django.urls import NoReverseMatch, Resolver404, ResolverMatch, get_script_prefix, resolve
from pydantic_core import from_json, to_json
from rest_framework.exceptions import APIException

from mcp_tools.calls.effects import Effects
from mcp_tools.changes.read_only import Guard
from mcp_tools.conf import get_settings
from mcp_tools.database import atomic
from mcp_tools.database.transactions import check_intact
from mcp_tools.declarations.context import Context
from mcp_tools.drf.actions import Action
from mcp_tools.drf.authentication import Adoption, credential, note_wrong_credential
from mcp_tools.exceptions import ToolError
from mcp_tools.files import ReturnedFile, chunks_of, error_text
from mcp_tools.protocol import JSON
from mcp_tools.schemas.results import data_result, text_result, too_many_rows
from mcp_tools.site.passes import SitePass, answer_to, as_sync, bare_response, refusal
from mcp_tools.site.requests import SiteRequest, Target, force_authentication
from mcp_tools.sources.querydicts import Reads, WatchedDict

_CACHED = ("headers", "accepted_types", "accepted_types_by_precedence", "_post", "_files")


@dataclass
class Payload:
    """A tool's arguments, sorted into the parts of a request."""

    url: dict[str, Any] = field(default_factory=dict)
    query: QueryDict = field(default_factory=lambda: QueryDict(mutable=True))
    body: Any = None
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


Send = Callable[[Context, Payload], Any]  # As dispatch(), for one action.

_STATUSES: dict[type, int] = {PermissionDenied: 403, Http404: 404}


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
            _check_url(action, request, payload)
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
        try:
            site_pass.response = _run(site_pass.view, request, context, payload)
        except ToolError:
            raise
        except Exception as error:
            site_pass.response = answer_to(error, request)
            if site_pass.response is None:
                site_pass.response = bare_response(_STATUSES.get(type(error), 500))
                raise
            return True
        return adoption.has_happened

    site_pass = SitePass(request, work)
    site_pass.send()
    if site_pass.outcome.done() and site_pass.outcome.result():
        site_pass.result()
    elif _may_be_cached(action, site_pass.reply):
        payload.reads = None
    else:
        raise refusal(site_pass.reply)
    return site_pass.reply


def _may_be_cached(action: Action, response: Any) -> bool:
    """A cache may stand in for a read, unless the tool shows other fields than REST does."""
    is_plain_read = action.method == "get" and not action.serializer
    is_data = response.has_header("Age") or "json" in response.get("Content-Type", "")
    return is_plain_read and response.status_code == 200 and is_data


def _check_url(action: Action, request: Any, payload: Payload) -> None:
    """An id such as "export" would otherwise run another action, under this tool's name."""
    with suppress(Resolver404):
        match = resolve(request.path_info)
        sent = {k: v for k, v in payload.url.items() if isinstance(v, str)}
        if action.is_served_by(match.func) and sent.items() <= match.kwargs.items():
            return
    given = ", ".join(f"{name}={value!r}" for name, value in payload.url.items())
    problem = f"The site does not route /{action.route.template} to this tool's view"
    raise ToolError(f"{problem} for {given}." if given else f"{problem}.")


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


ArgumentsFor = Callable[[dict[str, list[str]]], JSON]


class Refusal(APIException):
    def __init__(self, status: int, detail: Any) -> None:
        self.status_code, self.detail = status, detail


def result_of(response: Any, request: HttpRequest, url: str, arguments_for: ArgumentsFor) -> JSON:
    media_type = response.get("Content-Type", "").partition(";")[0].strip()
    if _is_file(response, media_type):
        return {"content": [ReturnedFile(response, request).block()]}
    content = _content_of(response)
    is_json = content and media_type.endswith(("/json", "+json"))
    data = from_json(content) if is_json else None
    if response.status_code >= 400:
        raise Refusal(response.status_code, data if is_json else error_text(response))
    if response.has_header("Location") and response.status_code >= 300:
        return text_result(f"See {response['Location']}")
    if not content or response.status_code == 204:
        return text_result("Done.")
    if is_json:
        if isinstance(data, list) and len(data) > get_settings().MAX_ROWS:
            raise too_many_rows()
        return data_result(_relink(data, url, arguments_for))
    return text_result(content.decode(response.charset))


def _is_file(response: Any, media_type: str) -> bool:
    """Whether it is a download, or else something that cannot be read as text."""
    if response.status_code >= 300 or not (response.streaming or response.content):
        return False
    is_text = media_type.startswith("text/") or media_type.endswith(
        ("/json", "+json", "/xml", "+xml")
    )
    return response.has_header("Content-Disposition") or not is_text


def _content_of(response: Any) -> bytes:
    if not response.streaming and not response.has_header("Content-Encoding"):
        return bytes(response.content)
    return b"".join(chunks_of(response, 4 * get_settings().MAX_TEXT_LENGTH))


def _relink(data: Any, url: str, arguments_for: ArgumentsFor, key: str = "") -> Any:
    """A model cannot follow a URL, so each link to a page becomes the arguments for it."""
    if isinstance(data, dict):
        return {key: _relink(value, url, arguments_for, key) for key, value in data.items()}
    is_page = key.startswith(("next", "prev", "first", "last"))
    if is_page and isinstance(data, str) and data.partition("?")[0] == url:
        return arguments_for(parse_qs(urlsplit(data).query))
    return data
