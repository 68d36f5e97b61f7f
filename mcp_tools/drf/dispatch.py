"""Putting a call through its view: by way of the site's middleware, if the view is routed."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from django.core.exceptions import PermissionDenied
from django.db import connections
from django.urls import Resolver404, resolve

from mcp_tools.calls.transactions import check_intact
from mcp_tools.declarations.context import Context
from mcp_tools.drf.actions import Action
from mcp_tools.drf.adoption import Adoption
from mcp_tools.drf.credentials import credential, note_wrong_credential
from mcp_tools.drf.requests import Payload, match_for, request_for
from mcp_tools.drf.watching import WatchedQuery
from mcp_tools.exceptions import ToolError
from mcp_tools.models import sqlite
from mcp_tools.site.handler import as_sync, contain, visit
from mcp_tools.site.refusals import check_signed_in, refusal


def dispatch(action: Action, context: Context, payload: Payload) -> Any:
    """The view's response, rendered. Raises what the view raised."""
    auth = credential(action.auth, context)
    request = request_for(action, context, payload, auth)
    payload.base_url = request.build_absolute_uri().partition("?")[0]
    try:
        if action.is_routed:
            _check_url(action, request, payload)
            return _Visit(action, context, payload).make(request)
        request.resolver_match = match = match_for(action, payload)
        view = as_sync(action.view_function)
        return _run(lambda: _rendered(view(request, **match.kwargs)), request, context, payload)
    except Exception as error:
        note_wrong_credential(error, auth)
        raise


class _Visit:
    """One request for an action's URL."""

    def __init__(self, action: Action, context: Context, payload: Payload) -> None:
        self._action, self._context, self._payload = action, context, payload
        self._status: int | None = None  # What the view answered, if the request got that far.
        self._error: BaseException | None = None

    def make(self, request: Any) -> Any:
        response = visit(request, self._around)
        if self._error:
            raise self._error
        if self._status is None:
            if not self._may_be_cached(response):
                raise refusal(response)
            self._payload.reads = None
        elif self._status >= 400:
            if response.status_code < 400:  # A fallback page must not pass for a success.
                raise refusal(response, f"for the view's {self._status}")
        elif response.status_code >= 300 and response.status_code != self._status:
            raise refusal(response, "once the view had run")
        return response

    def _around(self, view: Any, request: Any, /, *args: Any, **kwargs: Any) -> Any:
        action, context = self._action, self._context
        adoption = Adoption(request, action.viewset, action.view_class)
        try:
            check_signed_in(request, context.user)
            if not action.is_served_by(request.resolver_match.func):  # By request.urlconf, say.
                raise PermissionDenied("The site's middleware sent the request to another view.")
            response = _run(lambda: view(request, *args, **kwargs), request, context, self._payload)
        except BaseException as error:
            response, is_handled = contain(error, request)
            self._error, self._status = None if is_handled else error, response.status_code
            return response
        if adoption.has_happened:
            self._status = response.status_code
        return response

    def _may_be_cached(self, response: Any) -> bool:
        """A cache may stand in for a read, unless the tool shows other fields than REST does."""
        is_plain_read = self._action.method == "get" and not self._action.serializer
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
        request.GET = WatchedQuery.of(request.GET, payload.reads)
    # DRF marks these for rollback on any error.
    aliases = [alias for alias, each in connections.settings.items() if each["ATOMIC_REQUESTS"]]
    give_up = None if request.method == "GET" else lambda: context.cancelled
    with ExitStack() as stack:
        for alias in aliases:
            stack.enter_context(sqlite.atomic(alias, give_up))
        response = view()
        if aliases and response.status_code < 400:
            check_intact()
        return response


def _rendered(response: Any) -> Any:
    return response.render() if hasattr(response, "render") else response
