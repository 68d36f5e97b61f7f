"""One action of a viewset, and how to put a request through it as the MCP caller.

The viewset's class is never touched. What differs for MCP lives in a subclass of our own.
"""

import copy
import io
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

from django.core.files.uploadedfile import UploadedFile
from django.db import connections
from django.db.models import QuerySet
from django.http import QueryDict
from django.urls import NoReverseMatch, ResolverMatch, get_script_prefix, reverse
from django.utils.datastructures import MultiValueDict
from pydantic_core import to_json
from rest_framework.generics import GenericAPIView
from rest_framework.parsers import JSONParser
from rest_framework.versioning import URLPathVersioning

from mcp_tools.calls.transactions import check_intact
from mcp_tools.conf import get_settings
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.instances import too_many_rows
from mcp_tools.drf.permissions import is_refused_outright
from mcp_tools.drf.routes import Route, routes_of
from mcp_tools.drf.stand_ins import stand_in_users
from mcp_tools.drf.strictness import refuse_skipped
from mcp_tools.drf.watching import Reads, WatchedQuery
from mcp_tools.models import sqlite
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.revisions import LATEST
from mcp_tools.site.requests import make_request

# Each one's HTTP method, and whether it takes one object.
STANDARD_ACTIONS = {
    "list": ("get", False),
    "retrieve": ("get", True),
    "create": ("post", False),
    "update": ("put", True),
    "partial_update": ("patch", True),
    "destroy": ("delete", True),
}

_sound: set[tuple[Any, ...]] = set()


@dataclass
class Payload:
    """A tool's arguments, sorted into the parts of a request."""

    url: dict[str, Any] = field(default_factory=dict)
    query: QueryDict = field(default_factory=lambda: QueryDict(mutable=True))
    body: Any = None
    has_files: bool = False
    renamed_paging: dict[str, str] = field(default_factory=dict)  # Attributes for the paginator.
    reads: Reads | None = None  # If given, it is told which keys of the query the view reads.
    base_url: str = ""  # Filled in on dispatch: the request's URL, less its query.


@dataclass(eq=False)
class Action:
    viewset: Any
    basename: str
    name: str
    method: str
    detail: bool
    own_initkwargs: dict[str, Any]
    url_path: str = ""
    serializer: Any = None
    parameters: tuple[Any, ...] = ()
    url_kwargs: tuple[str, ...] | None = None
    version: str | None = None

    @property
    def location(self) -> str:
        return f"{self.viewset.__module__}.{self.viewset.__qualname__}.{self.name}"

    @property
    def lookup(self) -> tuple[str, str]:
        """The field that finds one object, and the URL variable that holds its value."""
        name = self.own_initkwargs.get("lookup_field", getattr(self.viewset, "lookup_field", "pk"))
        return name, getattr(self.viewset, "lookup_url_kwarg", None) or name

    @cached_property
    def route(self) -> Route:
        routes = routes_of(self.viewset, self.name, self.method)
        # Under NamespaceVersioning, a route's namespace is its version.
        routes.sort(key=lambda route: self.version not in route.namespaces)
        own = re.findall(r"<(?:\w+:)?(\w+)>", self.url_path)
        names = [*(self.url_kwargs or ()), *[self.lookup[1]] * self.detail, *own]
        fitting = [route for route in routes if route.variables.keys() >= set(names)]
        # A route by hand may call its lookup something else. One with none is an alias, as "me/".
        others = [route for route in routes if route.variables and self.url_kwargs is None]
        return next(iter(fitting or others), Route(dict.fromkeys(names, str)))

    @property
    def variables(self) -> list[str]:
        """The URL variables that the caller gives."""
        return [name for name in self.route.variables if name not in self.fixed_kwargs]

    def convert(self, variable: str, text: str) -> Any:
        """As the URLconf would. Raises ValueError."""
        pattern = getattr(self.viewset, "lookup_value_regex", None)
        if variable == self.lookup[1] and pattern and not re.fullmatch(pattern, text):
            raise ValueError(text)
        return self.route.variables[variable](text)

    @cached_property
    def fixed_kwargs(self) -> dict[str, Any]:
        """The URL variables that are not the caller's to choose."""
        scheme, fixed = self.viewset.versioning_class, dict(self.route.defaults)
        if scheme and issubclass(scheme, URLPathVersioning):
            version = self.version or scheme.default_version
            if version and scheme.version_param in self.route.variables:
                fixed[scheme.version_param] = version
        return fixed

    @cached_property
    def view_function(self) -> Callable[..., Any]:
        attributes = {"__module__": self.viewset.__module__, "__doc__": self.viewset.__doc__}
        subclass: Any = type(self.viewset.__name__, (_ForMCP, self.viewset), attributes)
        subclass.mcp_action = self
        initkwargs = {"basename": self.basename, "detail": self.detail}
        initkwargs |= self.own_initkwargs | self.route.initkwargs
        view: Callable[..., Any] = subclass.as_view({self.method: self.name}, **initkwargs)
        return view

    def dispatch(self, context: Context, payload: Payload) -> Any:
        request = self._request(context, payload)
        payload.base_url = request.build_absolute_uri().partition("?")[0]
        # DRF marks these for rollback on any error.
        aliases = [alias for alias, each in connections.settings.items() if each["ATOMIC_REQUESTS"]]
        give_up = None if self.method == "get" else lambda: context.cancelled
        with ExitStack() as stack:
            for alias in aliases:
                stack.enter_context(sqlite.atomic(alias, give_up))
            response = self.view_function(request, **request.resolver_match.kwargs)
            if aliases and response.status_code < 400:
                check_intact()
            return response.render() if hasattr(response, "render") else response

    def make_view(self, context: Context) -> Any:
        """An instance as it is when dispatch() begins."""
        function: Any = self.view_function
        view, request = function.cls(**function.initkwargs), self._request(context, Payload())
        view.action_map, view.format_kwarg = {self.method: self.name}, None
        view.args, view.kwargs = (), request.resolver_match.kwargs
        view.request = wrapped = view.initialize_request(request, **view.kwargs)
        negotiated = view.perform_content_negotiation(wrapped, force=True)
        wrapped.accepted_renderer, wrapped.accepted_media_type = negotiated
        wrapped.version, wrapped.versioning_scheme = view.determine_version(wrapped, **view.kwargs)
        return view

    def make_described_view(self) -> Any:
        for user in stand_in_users():
            view = self.make_view(Context(make_request(user), LATEST.name, Client()))
            view.swagger_fake_view = True  # How a viewset knows that it is only being described.
            with suppress(Exception):
                _ = hasattr(view, "get_serializer") and view.get_serializer().fields
                view.has_serializer = True
                break
        return view

    def may_use(self, context: Context) -> bool:
        return not is_refused_outright(self.make_view, context, self.variables)

    may_use.description = "the viewset's permission classes"  # type: ignore[attr-defined]

    def is_plainly_sound(self) -> bool:
        """A quick look for the system checks. Only if it fails do they describe the action."""
        if self.name not in STANDARD_ACTIONS or not issubclass(self.viewset, GenericAPIView):
            return False
        chooses = self.viewset.get_serializer_class is not GenericAPIView.get_serializer_class
        # Actions with the same serializer stand or fall together, so one look serves them all.
        kin = (self.viewset, self.version, self.serializer, chooses and self.name)
        try:
            if kin not in _sound and hasattr(self.make_described_view(), "has_serializer"):
                _sound.add(kin)
            if self.name == "list" and self.viewset.queryset is None:  # Filters need the model.
                _ = self.make_described_view().get_serializer_class().Meta.model
        except Exception:
            return False
        return kin in _sound

    def _request(self, context: Context, payload: Payload) -> Any:
        """A copy of the MCP request, so that it keeps whatever middleware put on it."""
        request: Any = copy.copy(context.request)
        for cached in (
            "headers",
            "accepted_types",
            "accepted_types_by_precedence",
            "_post",
            "_files",
        ):
            vars(request).pop(cached, None)
        body = b"" if payload.body is None else to_json(payload.body, fallback=str)
        kwargs = {**self.fixed_kwargs, **payload.url}
        request.method, request.path = self.method.upper(), self._path(kwargs)
        request.path_info = "/" + request.path.removeprefix(get_script_prefix())
        request.GET, request._body, request._stream = payload.query, body, io.BytesIO(body)
        if payload.reads:
            request.GET = WatchedQuery.of(payload.query, payload.reads)
        request.content_type, request.content_params = "application/json", {}
        request.META = {
            **{k: v for k, v in request.META.items() if not k.startswith("HTTP_IF_")},
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path_info,
            "QUERY_STRING": payload.query.urlencode(),
            "CONTENT_TYPE": request.content_type,
            "CONTENT_LENGTH": str(len(body)),
            "HTTP_ACCEPT": "application/json, */*",
            "HTTP_ACCEPT_ENCODING": "identity",
        }
        # A caller without this header must not share a cache that varies on it with the others.
        request.META.setdefault("HTTP_AUTHORIZATION", f"MCP {context.user.pk}")
        namespaces: list[str | None] = list(self.route.namespaces)
        request.resolver_match = ResolverMatch(
            self.view_function, (), kwargs, self.route.name, namespaces, namespaces
        )
        request._force_auth_user, request._force_auth_token = context.user, context.auth
        request.mcp_context, request.mcp_payload = context, payload
        return request

    def _path(self, kwargs: dict[str, Any]) -> str:
        if self.route.name and kwargs.keys() >= self.route.variables.keys():
            with suppress(NoReverseMatch):
                name = ":".join((*self.route.namespaces, self.route.name))
                return unquote(reverse(name, kwargs=kwargs))
        # Distinct for each action and object, because cache_page() goes by the path.
        parts = (self.location, *(quote(str(value), safe="") for value in kwargs.values()))
        return f"{get_script_prefix()}{'/'.join(parts)}/"


# Goes in front of the project's viewset. A docstring here would become its description.
class _ForMCP:
    mcp_action: Action

    def initialize_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        wrapped = super().initialize_request(request, *args, **kwargs)  # type: ignore[misc]
        payload = request.mcp_payload
        takes_json = any(isinstance(parser, JSONParser) for parser in wrapped.parsers)
        if isinstance(payload.body, dict) and (payload.has_files or not takes_json):
            # JSON cannot carry a file, nor multipart a null, so the body arrives already parsed.
            lists = {k: v if isinstance(v, list) else [v] for k, v in payload.body.items()}
            files = {k: v for k, v in lists.items() if v and isinstance(v[0], UploadedFile)}
            form = QueryDict(mutable=True)
            form.update(MultiValueDict(lists))
            wrapped._data = wrapped._full_data = payload.body if takes_json else form
            wrapped._files = MultiValueDict(files)
            if not takes_json:
                request.META["CONTENT_TYPE"] = "multipart/form-data"
        return wrapped

    def initial(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)  # type: ignore[misc]
        for attribute, name in request.mcp_payload.renamed_paging.items():
            setattr(self.paginator, attribute, name)

    def determine_version(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if self.mcp_action.version and self.versioning_class:
            return self.mcp_action.version, self.versioning_class()
        return super().determine_version(request, *args, **kwargs)  # type: ignore[misc]

    def get_serializer_class(self) -> Any:
        return self.mcp_action.serializer or super().get_serializer_class()  # type: ignore[misc]

    def filter_queryset(self, queryset: Any) -> Any:
        queryset = super().filter_queryset(queryset)  # type: ignore[misc]
        refuse_skipped(self, queryset)
        return queryset

    def paginate_queryset(self, queryset: Any) -> Any:
        page, limit = super().paginate_queryset(queryset), get_settings().MAX_ROWS  # type: ignore[misc]
        # Refused here, before the serializer loads every row.
        if page is None and isinstance(queryset, QuerySet) and queryset[limit:].exists():
            raise too_many_rows()
        if page is not None and len(page) > limit:
            raise too_many_rows()
        return page
