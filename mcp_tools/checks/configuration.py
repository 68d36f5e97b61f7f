"""Checks on settings, on routes and on how the endpoints are served and deployed."""

import difflib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.db import connections, router
from django.urls import Resolver404, resolve
from django.utils.module_loading import import_string

from mcp_tools import tenants
from mcp_tools.conf import Settings, get_settings
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.registry import DEFAULT_KEY, discovered
from mcp_tools.declarations.tools import Tool
from mcp_tools.http.routes import all_views, registries, registry_of, routed
from mcp_tools.models import ToolCall
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.revisions import LATEST
from mcp_tools.site.requests import make_request


def check_settings(**kwargs: Any) -> list[CheckMessage]:
    return [*_unknown_settings(), *_exclusions(), *_imports(), *_tracing()]


def _unknown_settings() -> Iterator[CheckMessage]:
    for name in getattr(settings, "MCP_TOOLS", {}).keys() - Settings.model_fields.keys():
        close = difflib.get_close_matches(str(name).upper(), Settings.model_fields, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "Remove it. See docs/settings.md."
        yield Warning(f"MCP_TOOLS has the unknown setting {name!r}.", hint, id="mcp_tools.W001")


def _exclusions() -> Iterator[CheckMessage]:
    ours, installed = get_settings(), list(apps.get_app_configs())
    app_names = {name for app in installed for name in (app.name, app.label)}
    labels = {app.label.lower() for app in installed}
    labels |= {model._meta.label_lower for model in apps.get_models()}
    unknown = {
        "EXCLUDE_APPS": [name for name in ours.EXCLUDE_APPS if name not in app_names],
        "CHANGES_EXCLUDE": [name for name in ours.CHANGES_EXCLUDE if name.lower() not in labels],
    }
    for setting, names in unknown.items():
        for name in names:
            yield Warning(
                f"{name!r} in MCP_TOOLS[{setting!r}] matches nothing, so it leaves nothing out.",
                "Give an installed app's label or, in CHANGES_EXCLUDE, 'app_label.Model'.",
                id="mcp_tools.W018",
            )


def _imports() -> Iterator[CheckMessage]:
    for setting, kind, id in (
        ("AUTHENTICATION_CLASSES", "authenticator", "mcp_tools.E001"),
        ("CALL_MIDDLEWARE", "call middleware", "mcp_tools.E009"),
    ):
        for path in getattr(get_settings(), setting):
            try:
                import_string(path)
            except ImportError as error:
                message = f"The {kind} {path!r} cannot be imported: {error}"
                yield Error(message, f"Correct it in MCP_TOOLS[{setting!r}].", id=id)


def _tracing() -> Iterator[CheckMessage]:
    if get_settings().TRACING and find_spec("opentelemetry") is None:
        hint = "Install the otel extra, or turn MCP_TOOLS['TRACING'] off."
        yield Error("Tracing needs OpenTelemetry.", hint, id="mcp_tools.E010")


def check_tenants(**kwargs: Any) -> list[CheckMessage]:
    if problem := tenants.layout_problem():
        return [Error(problem, "Until then, every MCP request is refused.", id="mcp_tools.E020")]
    return []


def check_bus(**kwargs: Any) -> list[CheckMessage]:
    if get_settings().BUS != "channels":
        return []
    backend = getattr(settings, "CHANNEL_LAYERS", {}).get("default", {}).get("BACKEND")
    hint = "Set CHANNEL_LAYERS to channels_redis (the redis extra), or BUS to 'database'."
    if backend is None:
        return [Error("The bus needs a default channel layer.", hint, id="mcp_tools.E002")]
    if backend.endswith("InMemoryChannelLayer"):
        message = "InMemoryChannelLayer cannot carry the bus: it reaches no other worker."
        return [Error(message, hint, id="mcp_tools.E003")]
    return []


def check_routes(**kwargs: Any) -> list[CheckMessage]:
    return [*_unrouted_registries(), *_namesakes()]


def _unrouted_registries() -> Iterator[CheckMessage]:
    served = routed()
    for registry in registries().values():
        if registry in served:
            continue
        if registry.key != DEFAULT_KEY:
            pattern = "*mcp_tools.urls.endpoint('route', registry=...)"
        elif served and not registry.tools:
            continue  # A project may route further registries only.
        else:
            pattern = "path('', include('mcp_tools.urls'))"
        yield Warning(
            f"No endpoint serves the {registry.key!r} registry.",
            f"Add {pattern} to urlpatterns.",
            id="mcp_tools.W002",
        )


def _namesakes() -> Iterator[CheckMessage]:
    for key, count in Counter(each.key for each in {*discovered, *routed()}).items():
        if count > 1:
            yield Error(
                f"Two registries are named {key!r}, so they would share settings and sessions.",
                "Rename one of them.",
                id="mcp_tools.E004",
            )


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


_LOCAL_CACHES = ("locmem.LocMemCache", "dummy.DummyCache")


def check_deployment(**kwargs: Any) -> list[CheckMessage]:
    return list(_problems())


def _problems() -> Iterator[CheckMessage]:
    ours = get_settings()
    tools = [tool for registry in routed() for tool in registry.tools.values()]
    exposed = [tool.name for tool in tools if not tool.read_only and _admits_anyone(tool)]
    if ours.ALLOW_ANONYMOUS and exposed:
        yield Warning(
            f"Anyone can call these tools, which may write: {', '.join(sorted(exposed))}.",
            "Give each a permission= or Hint.READ_ONLY, or turn ALLOW_ANONYMOUS off.",
            id="mcp_tools.W010",
        )
    if ours.EXPOSE_ERRORS:
        yield Warning(
            "Clients are sent the text of unexpected exceptions, which can hold secrets.",
            "Set MCP_TOOLS['EXPOSE_ERRORS'] to False. It defaults to DEBUG.",
            id="mcp_tools.W011",
        )
    throttled = ours.THROTTLE or (ours.uses_oauth and ours.OAUTH_REGISTRATION_THROTTLE)
    if throttled and settings.CACHES["default"]["BACKEND"].endswith(_LOCAL_CACHES):
        yield Warning(
            "THROTTLE and the limit on OAuth registrations are counted in a cache that workers do "
            "not share, so each worker allows the whole rate.",
            "Point CACHES['default'] at Redis or Memcached.",
            id="mcp_tools.W012",
        )


def _admits_anyone(tool: Tool) -> bool:
    try:
        return tool.access.allows(Context(make_request(None), LATEST.name, Client()))
    except Exception:  # The catalog, too, takes a permission that raises as a refusal.
        return False
