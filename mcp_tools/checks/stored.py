"""Checks on background work and approval, whose mistakes would show only as calls that wait."""

from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_permission_codename
from django.core.checks import CheckMessage, Error, Warning

from mcp_tools.conf import get_settings
from mcp_tools.declarations.tools import Tool
from mcp_tools.http.routes import registries
from mcp_tools.stored import queue


def check_queue(**kwargs: Any) -> list[CheckMessage]:
    options = get_settings().TASK_OPTIONS
    # A site may have TASKS for work of its own, and store no calls at all.
    if not (options or any(tool.background or tool.approval for tool in _tools())):
        return []
    alias = options.get("backend", "default")
    if options and alias not in getattr(settings, "TASKS", {}):
        return _cannot_queue(
            f"TASKS has no backend named {alias!r}.",
            "Add it to TASKS, or correct MCP_TOOLS['TASK_OPTIONS'].",
        )
    if not queue.has_backend():
        return []
    try:
        framework = queue.framework()
    except ImportError as error:
        hint = "Install the tasks extra, which Django 5.2 needs for a backend in TASKS."
        return _cannot_queue(f"The task framework cannot be imported: {error}", hint)
    from mcp_tools.stored import worker  # Not at start-up, as it imports the whole pipeline.

    try:
        framework.task(**options)(worker.run)
    except Exception as error:  # Each backend has its own.
        return _cannot_queue(str(error), f"Correct TASKS[{alias!r}] or MCP_TOOLS['TASK_OPTIONS'].")
    return []


def check_approvals(**kwargs: Any) -> list[CheckMessage]:
    """Only a warning, as a permission may also be a row made by hand, or a backend's own."""
    named = [tool for tool in _tools() if isinstance(tool.approval, str)]
    known = _permissions() if named else set()
    return [
        Warning(
            f"The tool {tool.name!r} needs approval by someone with {tool.approval!r}, which no "
            "model declares. Perhaps only superusers can approve it.",
            "Correct approval=, or add the permission to a model's Meta.permissions.",
            tool.handler.location,
            "mcp_tools.W030",
        )
        for tool in named
        if tool.approval not in known
    ]


def _cannot_queue(reason: str, hint: str) -> list[CheckMessage]:
    return [Error(f"Stored calls cannot be queued. {reason}", hint, id="mcp_tools.E011")]


def _tools() -> list[Tool]:
    return [tool for registry in registries().values() for tool in registry.tools.values()]


def _permissions() -> set[str]:
    known: set[str] = set()
    for model in apps.get_models():
        meta = model._meta
        codenames = [get_permission_codename(action, meta) for action in meta.default_permissions]
        codenames += [codename for codename, _name in meta.permissions]
        known.update(f"{meta.app_label}.{codename}" for codename in codenames)
    return known
