"""Checks on how the endpoints are served."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Warning
from django.db import connections, router
from django.urls import Resolver404, resolve

from mcp_tools.http.routes import all_views, registry_of
from mcp_tools.models import ToolCall


def check_hidden_endpoints(**kwargs: Any) -> list[CheckMessage]:
    return [
        Warning(
            f"Requests for the endpoint at /{route} go to {earlier}, which is routed first.",
            "Move the endpoint's patterns ahead of that one in urlpatterns.",
            id="mcp_tools.W009",
        )
        for route, earlier in _hidden_endpoints()
    ]


def _hidden_endpoints() -> Iterator[tuple[str, str]]:
    for view, route in all_views():
        if registry_of(view) and "<" not in route:
            with suppress(Resolver404):  # Its prefix is a regular expression.
                match = resolve(f"/{route}")
                if not registry_of(match.func):
                    yield route, f"the pattern {match.route!r}"


def check_connections(**kwargs: Any) -> list[CheckMessage]:
    return _persistent_connections() if _is_known_to_use_asgi() else []


def check_deployed_connections(**kwargs: Any) -> list[CheckMessage]:
    """A project that runs on uvicorn need not say so in any setting."""
    return [] if _is_known_to_use_asgi() else _persistent_connections()


def check_sqlite(**kwargs: Any) -> list[CheckMessage]:
    """Our own writes take the lock first. The site's need the same, now that agents write too."""
    alias = router.db_for_write(ToolCall)
    database = connections[alias]
    if database.vendor != "sqlite" or database.is_in_memory_db():  # type: ignore[attr-defined]
        return []
    mode = database.settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
    if mode.upper() != "DEFERRED":
        return []
    return [
        Warning(
            f"DATABASES[{alias!r}] is SQLite with deferred transactions. While an agent calls a "
            'tool, a save in the admin can fail at once with "database is locked".',
            'Add "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 20} to it, so that such a '
            "save waits its turn.",
            id="mcp_tools.W017",
        )
    ]


def _is_known_to_use_asgi() -> bool:
    return bool(getattr(settings, "ASGI_APPLICATION", None)) or apps.is_installed("daphne")


def _persistent_connections() -> list[CheckMessage]:
    return [
        Warning(
            f"DATABASES[{alias!r}] has CONN_MAX_AGE. Under ASGI each request has a new thread, so "
            "such connections are never used again, and pile up until the database refuses more.",
            "Set it to 0, and use a pool. If the site only runs under WSGI, silence this check.",
            id="mcp_tools.W014",
        )
        for alias, database in settings.DATABASES.items()
        if database.get("CONN_MAX_AGE", 0) != 0
    ]
