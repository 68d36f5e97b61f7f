"""Putting a call through its view: by way of the site's middleware, if the view is routed."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from django.core.exceptions import PermissionDenied
from django.db import connections
from django.http import Http404
from django.urls import Resolver404, resolve

from mcp_tools.database.transactions import check_intact
from mcp_tools.declarations.context import Context
from mcp_tools.drf.actions import Action
from mcp_tools.drf.adoption import Adoption
from mcp_tools.drf.credentials import credential, note_wrong_credential
from mcp_tools.drf.requests import Payload, match_for, request_for
from mcp_tools.drf.watching import WatchedQuery
from mcp_tools.exceptions import ToolError
from mcp_tools.models import sqlite
from mcp_tools.site.passes import SitePass, answer_to, as_sync, bare_response, refusal

_STATUSES: dict[type, int] = {PermissionDenied: 403, Http404: 404}


def dispatch(action: Action, context: Context, payload: Payload) -> Any:
    """The view's response, rendered. Raises what the view raised."""
    auth = credential(action.auth, context)
    request = request_for(action, context, payload, auth)
    payload.base_url = request.build_absolute_uri().partition("?")[0]
    try:
        if action.is_routed:
            _check_url(action, request, payload)
            return _visit(action, context, payload, request)
        request.resolver_match = match = match_for(action, payload)
        view = as_sync(action.view_function)
        return _run(lambda: _rendered(view(request, **match.kwargs)), request, context, payload)
    except Exception as error:
        note_wrong_credential(error, auth)
        raise


def _visit(action: Action, context: Context, payload: Payload, request: Any) -> Any:
    def work(site_pass: SitePass[bool]) -> bool:
        """Says whether the view answered, and not a decorator of its URL."""
        request = site_pass.request
        adoption = Adoption(request, action.viewset, action.view_class)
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
