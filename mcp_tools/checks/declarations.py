"""Checks on tools that work, but would confuse a model or a client."""

import re
from collections.abc import Iterator
from typing import Any

from django.core.checks import CheckMessage, Error, Warning

from mcp_tools.declarations.tools import Tool
from mcp_tools.exceptions import DeclarationError
from mcp_tools.http.routes import registries
from mcp_tools.protocol.revisions import LATEST, REVISIONS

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
    if not any(each.tools or each.resources or each.prompts for each in known):
        hint = "Write a function with @mcp_tools.tool in the tools.py of an installed app."
        problems.append(Warning("No MCP tools were found.", hint, id="mcp_tools.W003"))
    return problems


def _check(tool: Tool) -> Iterator[CheckMessage]:
    def warn(id: str, message: str, hint: str) -> Warning:
        return Warning(message, hint, tool.handler.location, id)

    if not re.fullmatch(rf"[A-Za-z0-9_-]{{1,{MAX_NAME}}}", tool.name):
        yield warn(
            "mcp_tools.W005",
            f"Some clients refuse or cut the tool name {tool.name!r}.",
            f"Use at most {MAX_NAME} ASCII letters, digits, underscores and hyphens, and no dots.",
        )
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
