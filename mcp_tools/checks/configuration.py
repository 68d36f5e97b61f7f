"""Checks on settings and routes."""

import difflib
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.utils.module_loading import import_string

from mcp_tools import tenants
from mcp_tools.conf import Settings, get_settings
from mcp_tools.declarations.registry import DEFAULT_KEY, discovered
from mcp_tools.http.routes import registries, routed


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
