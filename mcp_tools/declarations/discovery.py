"""Import every installed app's tools.py, or tools package, at start-up."""

import pkgutil
from collections.abc import Callable
from importlib import import_module

from django.apps import AppConfig, apps
from django.utils.module_loading import module_has_submodule

from mcp_tools.conf import get_settings

_deferred: list[Callable[[], None]] | None = None


def in_progress() -> bool:
    return _deferred is not None


def when_loaded(step: Callable[[], None]) -> None:
    """Run a step now or, during discovery, once the names its annotations use are all defined."""
    if _deferred is None:
        step()
    else:
        _deferred.append(step)


def discover() -> None:
    global _deferred
    steps: list[Callable[[], None]] = []
    _deferred = steps
    try:
        excluded = set(get_settings().EXCLUDE_APPS)
        for app in apps.get_app_configs():
            if not excluded & {app.name, app.label} and module_has_submodule(app.module, "tools"):
                _import_tools(app)
    finally:
        _deferred = None
    for step in steps:
        step()


def _import_tools(app: AppConfig) -> None:
    try:
        _import_tree(f"{app.name}.tools")
    except Exception as error:
        raise ImportError(
            f"Importing the tools of the app {app.name!r} failed with {type(error).__name__}: "
            f"{error}\nIf {app.name}.tools has nothing to do with MCP, add {app.name!r} to "
            "MCP_TOOLS['EXCLUDE_APPS']."
        ) from error


def _import_tree(name: str) -> None:
    for module in pkgutil.iter_modules(getattr(import_module(name), "__path__", ())):
        if not module.name.startswith(("_", "test_")) and module.name not in ("tests", "conftest"):
            _import_tree(f"{name}.{module.name}")
