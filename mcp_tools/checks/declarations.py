"""Checks on tools that would confuse a model or a client, or whose calls would wait for ever."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_permission_codename
from django.core.checks import CheckMessage, Error, Warning
from django.template import TemplateDoesNotExist, TemplateSyntaxError
from django.utils.translation import gettext as _
from pydantic_core import to_json

from mcp_tools.conf import get_settings
from mcp_tools.declarations import skills, ui
from mcp_tools.declarations.registry import DEFAULT_KEY, Registry
from mcp_tools.declarations.tools import Tool
from mcp_tools.exceptions import DeclarationError
from mcp_tools.http.routes import registries
from mcp_tools.protocol import JSON
from mcp_tools.protocol.revisions import LATEST, REVISIONS
from mcp_tools.protocol.schemas import branches, types_of
from mcp_tools.stored import queue

MAX_NAME, MAX_DESCRIPTION = 64, 2_048


def check_tools(**kwargs: Any) -> list[CheckMessage]:
    known = registries().values()
    problems: list[CheckMessage] = []
    for registry in known:
        for tool in registry.tools.values():
            problems += _check(tool)
            for problem in getattr(tool.handler, "check", tuple)():
                if problem not in problems:  # The tools of one declaration share its faults.
                    problems.append(problem)
        for location, reason in registry.left_out.items():
            message = "It was left out of the MCP tools."
            problems.append(Warning(message, reason, location, "mcp_tools.W015"))
    if not any(e.tools or e.resources or e.prompts or skills.skills_of(e) for e in known):
        hint = "Write a function with @mcp_tools.tool in the tools.py of an installed app."
        problems.append(Warning("No MCP tools were found.", hint, id="mcp_tools.W003"))
    return problems


def _check(tool: Tool) -> Iterator[CheckMessage]:
    def warn(id: str, message: str, hint: str) -> Warning:
        return Warning(message, hint, tool.handler.location, id)

    if not (tool.is_unlisted or re.fullmatch(rf"[A-Za-z0-9_-]{{1,{MAX_NAME}}}", tool.name)):
        yield warn(
            "mcp_tools.W005",
            f"Some clients refuse or cut the tool name {tool.name!r}.",
            f"Use at most {MAX_NAME} ASCII letters, digits, underscores and hyphens, and no dots.",
        )
    if tool.ui:
        try:
            ui.template_of(tool)
        except (TemplateDoesNotExist, TemplateSyntaxError) as error:
            message = f"The view of the tool {tool.name!r} cannot be loaded."
            hint = f"Its ui= must name a valid template. {type(error).__name__}: {error}"
            yield Error(message, hint, tool.handler.location, "mcp_tools.E030")
    if tool.handler.is_plainly_sound():  # Checks run before most commands, so they must be quick.
        return
    try:
        tool.prepare()
    except DeclarationError as error:
        message = f"The tool {tool.name!r} cannot be described."
        yield Error(message, str(error), tool.handler.location, "mcp_tools.E005")
        return
    description = tool.definition().get("description", "")
    if not description:
        yield warn(
            "mcp_tools.W004",
            f"The tool {tool.name!r} has no description.",
            "Give it a docstring. The model chooses tools by name and description alone.",
        )
    if tool.handler.contract.hides_arguments and not tool.read_only:
        yield warn(
            "mcp_tools.W008",
            f"The tool {tool.name!r} takes arguments that the model is told nothing about.",
            "Give the action a serializer_class or @extend_schema(request=...).",
        )
    if len(description) > MAX_DESCRIPTION:
        yield warn(
            "mcp_tools.W006",
            f"The description of {tool.name!r} has {len(description):,} characters.",
            f"Some clients cut it at {MAX_DESCRIPTION:,}. Move detail to the parameters.",
        )
    # With min_revision, hiding the tool is what its author asked for.
    if not tool.is_offered_on(REVISIONS[tool.min_revision]):
        yield warn(
            "mcp_tools.W007",
            f"The tool {tool.name!r} has a recursive schema, so older revisions do not get it.",
            f"Flatten the schema, or say that you mean it with min_revision={LATEST.name!r}.",
        )


MAX_TOOLS, MAX_TOKENS = 100, 25_000


def check_listings(**kwargs: Any) -> list[CheckMessage]:
    """This runs before most commands, so it describes no tool that is not described already."""
    return [
        each for server in registries().values() for each in _check_length(server, with_lazy=False)
    ]


def check_deployed_listings(**kwargs: Any) -> list[CheckMessage]:
    unwarned = [each for each in registries().values() if not _check_length(each, with_lazy=False)]
    return [each for server in unwarned for each in _check_length(server, with_lazy=True)]


def _check_length(registry: Registry, *, with_lazy: bool) -> list[CheckMessage]:
    if registry.listing == "search":
        return []
    tools = [tool for tool in registry.tools.values() if tool.enabled and not tool.is_unlisted]
    if len(tools) > MAX_TOOLS:
        return [_warning(registry, f"has {len(tools):,} tools")]
    tokens = 0
    for tool in tools:
        if with_lazy or not tool.handler.is_lazy:
            with suppress(DeclarationError):  # Another check reports it.
                tokens += estimate_tokens(tool.definition())
        if tokens > MAX_TOKENS:
            return [_warning(registry, f"takes over {MAX_TOKENS:,} tokens")]
    return []


def _warning(registry: Registry, size: str) -> Warning:
    is_default = registry.key == DEFAULT_KEY
    fix = "Set MCP_TOOLS['LISTING'] = 'search'" if is_default else "Give it listing='search'"
    return Warning(
        f"The list of tools {size}, which many clients put into every conversation.",
        f"{fix}, so that the model looks up the tools that it needs.",
        registry,
        "mcp_tools.W016",
    )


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
        hint = "Install the backend and, on Django 5.2, the tasks extra."
        return _cannot_queue(f"The backend cannot be imported: {error}", hint)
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


def check_skills(**kwargs: Any) -> list[CheckMessage]:
    found = skills.discover()
    problems: list[CheckMessage] = [
        Warning("This skill was left out.", fix, str(path), "mcp_tools.W040")
        for path, fix in found.faults.items()
    ]
    known = _permissions() if found.skills else set()
    for skill in found.skills:
        location = skill.handler.location
        if skill.registry_key not in registries():
            hint = f"There is no registry {skill.registry_key!r}. Choose from: "
            hint += f"{', '.join(registries())}."
            problems.append(Warning("This skill was left out.", hint, location, "mcp_tools.W040"))
        for codename in skill.access.rules:
            if codename not in known:
                message = f"This skill is for users with {codename!r}, which no model declares."
                hint = "Correct its permission, or add that to a model's Meta.permissions."
                problems.append(Warning(message, hint, location, "mcp_tools.W041"))
    return problems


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


# Advice on a definition, which the admin and the command show.


BYTES_PER_TOKEN = 4  # A common rule of thumb for English and JSON.

_VAGUE_WORDS = {
    "action",
    "call",
    "data",
    "db",
    "do",
    "exec",
    "execute",
    "get",
    "handle",
    "helper",
    "info",
    "item",
    "it",
    "main",
    "manage",
    "process",
    "query",
    "request",
    "run",
    "stuff",
    "task",
    "thing",
    "tool",
    "util",
}


def estimate_tokens(definition: JSON) -> int:
    """Roughly what the definition adds to the model's context, in every conversation."""
    return math.ceil(len(to_json(definition, fallback=str)) / BYTES_PER_TOKEN)


def advise(definition: JSON) -> Iterator[str]:
    name, schema = definition["name"], definition["inputSchema"]
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    if len(words) < 2 or _VAGUE_WORDS.issuperset(word.lower() for word in words):
        yield _("The name “%s” is vague. Use a verb and what it acts on: find_orders.") % name
    if not definition.get("description"):
        yield _("There is no description. Say what the tool does, and when to use it.")
    if not any(key.endswith("Hint") for key in definition.get("annotations", ())):
        yield _("There are no hints, so clients assume that the tool is destructive.")
    for parameter, node in schema.get("properties", {}).items():
        if not (isinstance(node, dict) and node.get("description")):
            yield _("The parameter “%s” has no description. Say what to put in it.") % parameter
        if any(map(_is_untyped, branches(node, schema))):
            yield _("The parameter “%s” is untyped inside. Say what it holds.") % parameter


def _is_untyped(schema: JSON) -> bool:
    types = types_of(schema)
    if "array" in types and not (schema.get("items") or schema.get("prefixItems")):
        return True
    values = schema.get("additionalProperties", "type" not in schema)
    return "object" in types and not schema.get("properties") and values in (True, {})
